//! Blocking until an event arrives, as a `read` of the kernel's event descriptors does.
//!
//! Programs cancel threads that wait here, and the C library then unwinds their stacks. So these
//! functions and their callers are `C-unwind`, hold no value with a destructor, and are never
//! called from inside [`guard`](super::guard).

use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;

use super::{Outcome, errno};

unsafe extern "C-unwind" {
    fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
    fn poll(fds: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
    safe fn pause() -> c_int;
}

/// What to wait on for the next event.
#[derive(Clone, Copy)]
pub(crate) enum Wakeup {
    /// A device's event descriptor, which is a stream socket.
    Socket(RawFd),
    /// An epoll descriptor over those of several devices.
    Epoll(RawFd),
    /// Nothing: the channel is destroyed, which does not wake a kernel's reader either.
    Never,
}

/// The result of looking for an event without waiting.
#[derive(Clone, Copy)]
pub(crate) enum Fetched<T> {
    Event(T),
    Nothing(Wakeup),
}

/// Calls `fetch` until it has an event. Fails with `EAGAIN` if the descriptor is non-blocking, and
/// with `EINTR` for a signal whose handler lacks `SA_RESTART`.
pub(crate) fn next_event<T: Copy>(fetch: &dyn Fn() -> Outcome<Fetched<T>>) -> Outcome<T> {
    loop {
        let waited = match fetch().0 {
            Ok(Fetched::Event(event)) => return Outcome(Ok(event)),
            Ok(Fetched::Nothing(Wakeup::Socket(fd))) => wait_on_socket(fd),
            Ok(Fetched::Nothing(Wakeup::Epoll(fd))) => wait_on_epoll(fd),
            Ok(Fetched::Nothing(Wakeup::Never)) => wait_for_ever(),
            Err(errno) => Err(errno),
        };
        if let Err(errno) = waited {
            return Outcome(Err(errno));
        }
    }
}

fn wait_on_socket(fd: RawFd) -> Result<(), c_int> {
    let mut byte = 0u8;
    // SAFETY: the buffer is one byte long.
    match unsafe { recv(fd, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
        1 => Ok(()),
        0 => wait_for_ever(),
        _ => Err(errno()),
    }
}

fn wait_on_epoll(fd: RawFd) -> Result<(), c_int> {
    if Wakeup::is_nonblocking(fd) {
        return Err(libc::EAGAIN);
    }
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry.
    match unsafe { poll(&mut entry, 1, -1) } {
        -1 => unless_restarted(errno()),
        _ if entry.revents & libc::POLLNVAL != 0 => wait_for_ever(),
        _ => Ok(()),
    }
}

fn wait_for_ever() -> Result<(), c_int> {
    loop {
        pause();
        unless_restarted(libc::EINTR)?;
    }
}

/// `poll` and `pause` ignore `SA_RESTART` and do not say which signal came, so an interruption
/// counts only if some handler that could have run lacks the flag.
fn unless_restarted(errno: c_int) -> Result<(), c_int> {
    const FAULTS: [c_int; 5] =
        [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
    let interrupts = |signal| {
        // SAFETY: zeros are a valid `sigaction`, and a null new action only asks for the old one.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action
        };
        action.sa_sigaction > libc::SIG_IGN && action.sa_flags & libc::SA_RESTART == 0
    };
    let mut signals = (1..=libc::SIGRTMAX()).filter(|signal| !FAULTS.contains(signal));
    if errno != libc::EINTR || signals.any(interrupts) { Err(errno) } else { Ok(()) }
}

impl Wakeup {
    pub(crate) fn is_nonblocking(fd: RawFd) -> bool {
        // SAFETY: `F_GETFL` takes no argument. A failure gives -1, and so means not to wait.
        unsafe { libc::fcntl(fd, libc::F_GETFL) & libc::O_NONBLOCK != 0 }
    }
}
