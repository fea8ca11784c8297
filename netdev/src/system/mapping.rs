//! Memory shared with other processes or with the kernel.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

/// A shared, writable mapping. Every accessor panics rather than leave it.
///
/// The other side can write at any time. Indexes and flags are therefore atomics, and bytes are
/// borrowed only while the protocol gives them to this side. A peer that breaks the protocol can
/// change borrowed bytes but never their place or length, and it runs as the same user.
pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: The mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Zeroed memory, and the descriptor that shares it. Pages cost nothing until they are touched.
    pub(super) fn create(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file, len)?, file))
    }

    /// Maps what another process created, if `is_valid_len` accepts its length.
    pub(super) fn adopt(file: impl AsFd, is_valid_len: fn(usize) -> bool) -> io::Result<Self> {
        // Without the seal its owner could cut it short, and touching it would raise SIGBUS.
        let is_sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        match usize::try_from(fs::fstat(&file)?.st_size) {
            Ok(len) if is_sealed && is_valid_len(len) => Self::map(file, len),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Maps `len` bytes of something that cannot shrink.
    pub(super) fn map(file: impl AsFd, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, len })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn place<T>(&self, offset: usize, count: usize) -> *mut T {
        assert!(offset <= self.len && count <= (self.len - offset) / size_of::<T>());
        assert!(offset.is_multiple_of(align_of::<T>()));
        self.start.as_ptr().wrapping_add(offset).cast()
    }

    #[inline]
    pub(super) fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: The place is mapped and aligned, and any bits are a valid atomic.
        unsafe { &*self.place(offset, 1) }
    }

    #[inline]
    pub(super) fn long(&self, offset: usize) -> &AtomicU64 {
        &self.longs(offset, 1)[0]
    }

    #[inline]
    pub(super) fn longs(&self, offset: usize, count: usize) -> &[AtomicU64] {
        // SAFETY: The place is mapped and aligned, and any bits are valid atomics.
        unsafe { slice::from_raw_parts(self.place(offset, count), count) }
    }

    #[inline]
    pub(super) fn bytes(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: The place is mapped, and borrowing `self` excludes this process's other views.
        unsafe { slice::from_raw_parts_mut(self.place(offset, len), len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: This is the range that was mapped, and no borrow of it is left.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
