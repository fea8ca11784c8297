//! State that a forked child starts afresh.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};

/// One `T` for each process. A child never touches its parent's, whose locks may be held.
pub(crate) struct PerProcess<T: 'static> {
    current: AtomicPtr<(u32, T)>,
    shared: PhantomData<&'static T>,
}

impl<T: Default> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), shared: PhantomData }
    }

    pub(crate) fn get(&self) -> &'static T {
        let process = std::process::id();
        loop {
            let current = self.current.load(Ordering::Acquire);
            // SAFETY: null, or a box that was stored below and is never freed.
            if let Some((owner, value)) = unsafe { current.as_ref() }
                && *owner == process
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((process, T::default())));
            let stored =
                self.current.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
            if stored.is_err() {
                // SAFETY: another thread was first, so nothing has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
