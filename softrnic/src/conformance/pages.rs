//! Pages whose mapping a case controls.

use std::ptr;

use super::check::*;
use crate::{Access, MemoryRange, ProtectionDomain, Region, Result};

/// A whole number of pages on every architecture.
pub(super) const SPAN: usize = 1 << 16;

/// [`SPAN`] bytes of address space. They are never given back, so that a region over them stays
/// sound however long it lives, and so that nothing else is mapped where a case expects a hole.
pub(super) struct Pages(usize);

impl Pages {
    pub(super) fn new(protection: i32) -> Checked<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), SPAN, protection, flags, -1, 0) };
        ensure!(start != libc::MAP_FAILED, "mmap: {}", std::io::Error::last_os_error());
        Ok(Self(start.expose_provenance()))
    }

    pub(super) fn writable() -> Checked<Self> {
        Self::new(libc::PROT_READ | libc::PROT_WRITE)
    }

    pub(super) fn range(&self) -> MemoryRange {
        MemoryRange::new(self.0, SPAN)
    }

    pub(super) fn register(&self, pd: &ProtectionDomain, access: Access) -> Result<Region> {
        // SAFETY: the pages are never used for anything else, and no reference points into them.
        unsafe { pd.register_borrowed(self.range(), access) }
    }

    /// Replaces the pages with new ones that allow `protection`.
    pub(super) fn remap(&self, protection: i32) -> Checked {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the range is this value's own, and no reference points into it.
        let start = unsafe { libc::mmap(self.pointer().cast(), SPAN, protection, flags, -1, 0) };
        ensure!(start != libc::MAP_FAILED, "mmap: {}", std::io::Error::last_os_error());
        Ok(())
    }

    /// A copy of the first bytes. The pages must be readable, or the process ends.
    pub(super) fn start(&self, length: usize) -> Vec<u8> {
        // SAFETY: the offsets are inside the mapping, which is outside any Rust allocation.
        (0..length.min(SPAN)).map(|at| unsafe { self.pointer().add(at).read_volatile() }).collect()
    }

    fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0)
    }
}
