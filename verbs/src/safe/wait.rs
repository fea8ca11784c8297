//! Waiting, in real or virtual time.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How long the calls that take no timeout wait for a peer.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// How long to poll without sleeping: several round trips.
const SPIN: Duration = Duration::from_micros(200);
const SHORTEST_PAUSE: Duration = Duration::from_micros(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub(super) enum Clock {
    Real,
    /// Time passes only when this is called.
    Virtual(Arc<dyn Fn(Duration) + Send + Sync>),
}

impl Clock {
    pub(super) fn sleep(&self, span: Duration) {
        match self {
            Self::Real => std::thread::sleep(span),
            Self::Virtual(advance) => advance(span),
        }
    }

    /// Calls `attempt` until it gives a value. `fd`, if given, is readable when that is worthwhile.
    pub(super) fn wait<T>(
        &self,
        what: &str,
        timeout: Duration,
        fd: Option<RawFd>,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let start = Instant::now();
        let mut waited = Duration::ZERO;
        loop {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            if waited >= timeout {
                return Err(Error::new(libc::ETIMEDOUT, format!("no {what} within {timeout:?}")));
            }
            let left = timeout - waited;
            let pause = (waited / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE).min(left);
            match (self, fd) {
                (Self::Real, Some(fd)) => wait_readable(fd, left),
                (Self::Real, None) if waited < SPIN => std::thread::yield_now(),
                _ => self.sleep(pause),
            }
            waited = match self {
                Self::Real => start.elapsed(),
                Self::Virtual(_) => waited + pause,
            };
        }
    }
}

/// May return early.
fn wait_readable(fd: RawFd, timeout: Duration) {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let millis = i32::try_from(timeout.as_micros().div_ceil(1000)).unwrap_or(i32::MAX);
    // SAFETY: the pointer is to one live entry. Polling a descriptor does not change it.
    unsafe { libc::poll(&mut entry, 1, millis) };
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn a_virtual_timeout_passes_exactly_that_much_time() {
        let passed = Arc::new(Mutex::new(Duration::ZERO));
        let total = passed.clone();
        let clock = Clock::Virtual(Arc::new(move |span| *total.lock().unwrap() += span));
        let error = clock.wait::<()>("reply", Duration::from_secs(3), None, || Ok(None));
        assert_eq!(error, Err(Error::new(libc::ETIMEDOUT, "no reply within 3s")));
        assert_eq!(*passed.lock().unwrap(), Duration::from_secs(3));
    }
}
