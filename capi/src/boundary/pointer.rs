//! Pointers that cross the border, and the objects behind them.
//!
//! Everything here rests on C's side of the contract: a pointer that a program passes, or stores
//! in a structure that it passes, is null or valid as the call's manual page describes.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char};
use std::ops::Deref;

use super::{Failure, Result};

/// A pointer from the program, or one made here for it: null, or valid for the call.
#[repr(transparent)]
pub(crate) struct Ptr<T>(*mut T);

// SAFETY: C programs share these pointers between threads; what they lead to has its own locks.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Ptr<T> {}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> PartialEq for Ptr<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::NULL
    }
}

#[cold]
fn null(name: &str) -> Failure {
    Failure::invalid(format!("{name} is NULL"))
}

impl<T> Ptr<T> {
    pub(crate) const NULL: Self = Self(std::ptr::null_mut());

    /// A pointer found in one of C's structures, or to a local that outlives the result.
    pub(crate) fn new(raw: *mut T) -> Self {
        Self(raw)
    }

    pub(crate) fn raw(self) -> *mut T {
        self.0
    }

    /// The same address, for a structure that starts with the other.
    pub(crate) fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    /// `None` for null.
    pub(crate) fn present(self) -> Option<Self> {
        (!self.0.is_null()).then_some(self)
    }

    /// Refuses null, naming the argument.
    pub(crate) fn required(self, name: &str) -> Result<Self> {
        self.present().ok_or_else(|| null(name))
    }

    /// The argument called `name`.
    pub(crate) fn get<'call>(self, name: &str) -> Result<&'call T> {
        // SAFETY: not null, so valid for the call.
        Ok(unsafe { &*self.required(name)?.0 })
    }

    /// Changes part of the argument called `name`.
    pub(crate) fn update<R>(self, name: &str, change: impl FnOnce(&mut T) -> R) -> Result<R> {
        // SAFETY: not null, so valid, and the manual page says that the call writes there.
        Ok(change(unsafe { &mut *self.required(name)?.0 }))
    }

    /// Fills the output called `name`.
    pub(crate) fn write(self, name: &str, value: T) -> Result<()> {
        self.write_at(name, 0, value)
    }

    /// Fills an output that the program may leave out.
    pub(crate) fn offer(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: as for `update`.
            unsafe { self.0.write_unaligned(value) };
        }
    }

    /// Fills an element of an output array, whose length the program has stated.
    pub(crate) fn write_at(self, name: &str, index: usize, value: T) -> Result<()> {
        Self(self.required(name)?.0.wrapping_add(index)).offer(value);
        Ok(())
    }

    /// Fills an output of `size` bytes, for a program whose headers know fewer or more fields.
    pub(crate) fn write_sized(self, name: &str, value: &T, size: usize) -> Result<()> {
        let bytes = self.required(name)?.0.cast::<u8>();
        // SAFETY: the program has stated that `size` bytes are there; no more are read than `T` has.
        unsafe {
            bytes.write_bytes(0, size);
            bytes.copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
        }
        Ok(())
    }

    /// The array called `name`, which may be null if it is empty.
    pub(crate) fn slice<'call>(self, name: &str, length: usize) -> Result<&'call [T]> {
        // SAFETY: the program has stated the length.
        Ok(unsafe { &*self.array(name, length)? })
    }

    /// The output array called `name`, which may be null if it is empty.
    pub(crate) fn slice_mut<'call>(self, name: &str, length: usize) -> Result<&'call mut [T]> {
        // SAFETY: the program has stated the length, and lends the array to this call alone.
        Ok(unsafe { &mut *self.array(name, length)? })
    }

    fn array(self, name: &str, length: usize) -> Result<*mut [T]> {
        if length > isize::MAX as usize / size_of::<T>() {
            return Err(Failure::invalid(format!("{name} cannot have {length} elements")));
        }
        let start = if length == 0 { std::ptr::dangling_mut() } else { self.required(name)?.0 };
        Ok(std::ptr::slice_from_raw_parts_mut(start, length))
    }

    /// Gives the program a list that ends with null.
    pub(crate) fn list(items: impl IntoIterator<Item = Self>) -> Ptr<Self> {
        let list: Box<[Self]> = items.into_iter().chain([Self::NULL]).collect();
        // The program may overwrite entries, so it is C's allocator that remembers the size.
        // SAFETY: the new block has room for the whole list.
        unsafe {
            let block = libc::malloc(size_of_val(&*list)).cast::<Self>();
            assert!(!block.is_null(), "out of memory");
            block.copy_from(list.as_ptr(), list.len());
            Ptr(block)
        }
    }
}

impl<T> Ptr<Ptr<T>> {
    /// Frees what [`Ptr::list`] made.
    pub(crate) fn free_list(self) {
        // SAFETY: the list is null or from `malloc`, and the program is done with it.
        unsafe { libc::free(self.0.cast()) };
    }
}

impl Ptr<c_char> {
    /// The string, unless this is null.
    pub(crate) fn text<'call>(self) -> Option<&'call CStr> {
        // SAFETY: C's strings end with a zero.
        self.present().map(|text| unsafe { CStr::from_ptr(text.0) })
    }

    pub(crate) fn constant(text: &'static CStr) -> Self {
        Self(text.as_ptr().cast_mut())
    }
}

/// A structure that the program sees, followed by what only this library does.
#[repr(C)]
pub(crate) struct Object<C, S> {
    visible: UnsafeCell<C>,
    state: S,
}

impl<C, S> Object<C, S> {
    /// Makes an object that lives until [`Ptr::free`], and gives the pointer for the program.
    pub(crate) fn publish<T: Backed<Visible = C, State = S>>(visible: C, state: S) -> Ptr<T> {
        let object = Box::into_raw(Box::new(Self { visible: UnsafeCell::new(visible), state }));
        Ptr(object.wrapping_byte_add(T::OFFSET).cast())
    }

    /// Looks at the visible part, which the program may change between calls.
    pub(crate) fn read<R>(&self, look: impl FnOnce(&C) -> R) -> R {
        // SAFETY: the reference ends here, and no two threads use one field unless both only read.
        look(unsafe { &*self.visible.get() })
    }

    /// Changes the visible part.
    pub(crate) fn update(&self, change: impl FnOnce(&mut C)) {
        // SAFETY: as for `read`.
        change(unsafe { &mut *self.visible.get() });
    }
}

impl<C, S> Deref for Object<C, S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.state
    }
}

/// A C type of which every instance is part of an [`Object`].
pub(crate) trait Backed {
    type Visible: 'static;
    type State: 'static;
    /// What manual pages call an argument of this type.
    const NAME: &str;
    /// Where in the visible part it lies.
    const OFFSET: usize = 0;
}

impl<T: Backed> Ptr<T> {
    fn container(self) -> *mut Object<T::Visible, T::State> {
        self.0.wrapping_byte_sub(T::OFFSET).cast()
    }

    /// The object that this is part of.
    pub(crate) fn object<'call>(self) -> Result<&'call Object<T::Visible, T::State>> {
        // SAFETY: the program got the pointer from `publish` and has not destroyed the object.
        Ok(unsafe { &*self.required(T::NAME)?.container() })
    }

    /// Frees the object.
    ///
    /// # Safety
    ///
    /// The pointer must not be null, and nothing may use the object afterwards.
    pub(crate) unsafe fn free(self) {
        // SAFETY: `publish` made the box, and the caller promises that this is its last use.
        drop(unsafe { Box::from_raw(self.container()) });
    }
}

/// A type that is passed exactly as `Raw` is.
///
/// # Safety
///
/// The two types must have the same calling convention.
pub(crate) unsafe trait SameAbi<Raw>: Copy {
    fn into_raw(self) -> Raw {
        // SAFETY: the trait's promise.
        unsafe { std::mem::transmute_copy(&self) }
    }
}

macro_rules! same_abi {
    ($([$($generics:tt)*] $ours:ty => $raw:ty;)*) => {$(
        // SAFETY: `Ptr` is a transparent pointer, and functions agree if all their types do.
        unsafe impl<$($generics)*> SameAbi<$raw> for $ours {}
    )*};
    (numbers $($number:ty),*) => { same_abi!($([] $number => $number;)*); };
    (functions $(($($ours:ident $raw:ident),*))*) => {
        same_abi!($([R: SameAbi<S>, S, $($ours: SameAbi<$raw>, $raw),*]
            extern "C" fn($($ours),*) -> R => unsafe extern "C" fn($($raw),*) -> S;)*);
    };
}

same_abi!([T] Ptr<T> => *mut T; [T] Ptr<T> => *const T; [T] Ptr<Ptr<T>> => *mut *mut T;);
same_abi!(numbers(), u8, u16, u32, u64, usize, i32);
same_abi!(functions (A A2) (A A2, B B2) (A A2, B B2, C C2) (A A2, B B2, C C2, D D2)
    (A A2, B B2, C C2, D D2, E E2) (A A2, B B2, C C2, D D2, E E2, F F2));

/// A function that takes [`Ptr`]s as an entry of one of C's tables, with the types checked.
/// The underscores stand for its arguments.
macro_rules! slot {
    ($function:ident($($argument:tt),*)) => {
        Some($crate::boundary::SameAbi::into_raw($function as extern "C" fn($($argument),*) -> _))
    };
}
pub(crate) use slot;
