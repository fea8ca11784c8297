//! Copies made by the kernel, which checks the pages: slower, but the same on every processor.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::Fault;

/// Copies the last byte after all others.
///
/// # Safety
///
/// Whatever is mapped in the two ranges must be the caller's to write and to read.
pub(super) unsafe fn copy(to: usize, from: usize, length: usize) -> Result<(), Fault> {
    let body = length.saturating_sub(1);
    for (offset, length) in [(0, body), (body, length - body)] {
        let [local, remote] = [to, from]
            .map(|start| libc::iovec { iov_base: (start + offset) as *mut _, iov_len: length });
        // SAFETY: the kernel touches only the two ranges.
        let copied = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
        if copied != length as isize {
            return Err(Fault);
        }
        fence(Ordering::SeqCst);
    }
    Ok(())
}

/// Stores `new` if the word holds `current`, and returns what it held.
///
/// # Safety
///
/// The word must be aligned and, if it is mapped, the caller's to write.
pub(super) unsafe fn compare_exchange(at: usize, current: u64, new: u64) -> Result<u64, Fault> {
    let or_zero = libc::FUTEX_OP(libc::FUTEX_OP_OR, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let unwatched = 0u32;
    let operation = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel atomically ORs zero into the word, which fails unless it is writable.
    if unsafe { libc::syscall(libc::SYS_futex, &unwatched, operation, 0, 0usize, at, or_zero) } < 0
    {
        return Err(Fault);
    }
    // SAFETY: the word is aligned, the caller's, and was writable just now.
    let word = unsafe { AtomicU64::from_ptr(at as *mut u64) };
    let (Ok(found) | Err(found)) =
        word.compare_exchange(current, new, Ordering::SeqCst, Ordering::SeqCst);
    Ok(found)
}
