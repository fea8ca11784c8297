//! Memory windows.

use std::sync::{Arc, Mutex};

use super::{Device, ProtectionDomain, Region, Slice, debug_as, lock};
use crate::{Access, Bind, MwHandle, Remote, Result, WindowType};

/// A key for part of a region, which [`Request::bind`](super::Request::bind) grants and changes.
#[derive(Clone)]
pub struct Window(Arc<Allocation>);

struct Allocation {
    pd: ProtectionDomain,
    handle: MwHandle,
    window_type: WindowType,
    start: Mutex<Remote>,
    /// The regions that it may be bound to.
    regions: Mutex<Vec<Region>>,
}

debug_as!(Window, handle);

impl ProtectionDomain {
    /// Allocates a window.
    pub fn alloc_window(&self, window_type: WindowType) -> Result<Window> {
        let info = self.verbs().alloc_mw(self.handle(), window_type)?;
        Ok(Window(Arc::new(Allocation {
            pd: self.clone(),
            handle: info.handle,
            window_type,
            start: Mutex::new(Remote { address: 0, rkey: info.rkey }),
            regions: Mutex::default(),
        })))
    }
}

impl Window {
    /// Its name for [`Device::verbs`].
    pub fn handle(&self) -> MwHandle {
        self.0.handle
    }

    /// What a peer needs to reach the byte at `offset` once the latest bind has taken effect.
    pub fn remote(&self, offset: usize) -> Remote {
        let start = *lock(&self.0.start);
        Remote { address: start.address.wrapping_add(offset as u64), ..start }
    }

    pub(super) fn device(&self) -> &Device {
        self.0.pd.device()
    }

    /// Takes the key and address that a bind is about to give it.
    pub(super) fn renew(&self, slice: Option<&Slice>, access: Access) -> Bind {
        let address = slice.map_or(0, |slice| slice.address);
        let mut start = lock(&self.0.start);
        start.rkey = start.rkey.with_next_tag();
        start.address = if access.contains(Access::ZERO_BASED) { 0 } else { address };
        Bind {
            window: self.0.handle,
            window_type: self.0.window_type,
            rkey: start.rkey,
            region: slice.map(|slice| slice.region.handle()),
            address,
            length: slice.map_or(0, |slice| slice.len() as u64),
            access,
        }
    }

    pub(super) fn with_regions(&self, change: impl FnOnce(&mut Vec<Region>)) {
        change(&mut lock(&self.0.regions));
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _ = self.pd.verbs().dealloc_mw(self.handle);
    }
}
