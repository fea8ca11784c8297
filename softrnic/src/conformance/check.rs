//! Assertions that end a case without a panic, and say where.

use std::fmt::{Debug, Display};
use std::io;
use std::panic::Location;
use std::time::Duration;

use crate::{Completion, CompletionQueue, Error, PostError, QpState, QueuePair, Region, Status};

/// The wait for what must happen, long enough for a loaded machine.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// The wait for what must not happen.
pub(super) const QUIET: Duration = Duration::from_millis(30);

pub(super) enum Stop {
    Skip(String),
    Fail(String),
}

pub(super) type Checked<T = ()> = Result<T, Stop>;

/// Lists a group's cases.
macro_rules! cases {
    ($($body:ident),* $(,)?) => {
        pub(super) const CASES: &[super::Case] = &[$(
            super::Case { name: concat!(module_path!(), "::", stringify!($body)), body: $body }
        ),*];
    };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err(super::check::failure(format_args!($($message)+))),
        }
    };
}

macro_rules! ensure_eq {
    ($actual:expr, $expected:expr) => {
        match (&$actual, &$expected) {
            (actual, expected) => {
                ensure!(
                    actual == expected,
                    "{} is {actual:?}, not {expected:?}",
                    stringify!($actual)
                )
            }
        }
    };
}

#[track_caller]
pub(super) fn failure(what: impl Display) -> Stop {
    let place = Location::caller();
    let file = place.file().rsplit('/').next().unwrap_or_default();
    Stop::Fail(format!("{what} ({file}:{})", place.line()))
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        failure(error)
    }
}

impl From<PostError> for Stop {
    #[track_caller]
    fn from(error: PostError) -> Self {
        failure(error)
    }
}

/// Skips the case unless the device has `what`.
pub(super) fn need(present: bool, what: &str) -> Checked {
    if present { Ok(()) } else { Err(Stop::Skip(format!("needs {what}"))) }
}

/// Skips the case if a verb that no feature advertises is not supported.
#[track_caller]
pub(super) fn optional<T>(result: Result<T, impl Into<Error>>) -> Checked<T> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(value),
        Err(error) if error.errno() == libc::EOPNOTSUPP => Err(Stop::Skip(error.to_string())),
        Err(error) => Err(failure(error)),
    }
}

/// Names the variant of a case in which `body` failed.
pub(super) fn during(variant: impl Display, body: impl FnOnce() -> Checked) -> Checked {
    body().map_err(|stop| match stop {
        Stop::Fail(what) => Stop::Fail(format!("{variant}: {what}")),
        skip => skip,
    })
}

#[track_caller]
pub(super) fn refused<T>(result: Result<T, impl Into<Error>>, errno: i32) -> Checked {
    let expected = io::Error::from_raw_os_error(errno);
    match result.map_err(Into::into) {
        Ok(_) => Err(failure(format_args!("accepted, not refused with {expected}"))),
        Err(error) if error.errno() == errno => Ok(()),
        Err(error) => {
            let errno = error.errno();
            Err(failure(format_args!("refused with errno {errno} ({error}), not {expected}")))
        }
    }
}

/// The next completion, which must have `status`.
#[track_caller]
pub(super) fn completes(cq: &CompletionQueue, status: Status) -> Checked<Completion> {
    match cq.wait(PATIENCE) {
        Ok(completion) if completion.status == status => Ok(completion),
        Ok(Completion { wr_id, status: actual, .. }) => {
            Err(failure(format_args!("request {wr_id} ended in {actual}, not {status}")))
        }
        Err(error) => Err(failure(format_args!("{error}, where {status} was due"))),
    }
}

/// The next completions must be those of `ids`, in order, each with `status`.
#[track_caller]
pub(super) fn complete_in_order(
    cq: &CompletionQueue,
    ids: impl IntoIterator<Item = u64>,
    status: Status,
) -> Checked {
    for id in ids {
        let actual = completes(cq, status)?.wr_id;
        if actual != id {
            return Err(failure(format_args!("request {actual} completed where {id} was due")));
        }
    }
    Ok(())
}

#[track_caller]
pub(super) fn sent(qp: &QueuePair) -> Checked<Completion> {
    completes(qp.send_cq(), Status::Success)
}

#[track_caller]
pub(super) fn received(qp: &QueuePair) -> Checked<Completion> {
    completes(qp.recv_cq(), Status::Success)
}

/// A wait of [`QUIET`] must have timed out.
#[track_caller]
pub(super) fn nothing(waited: crate::Result<impl Debug>) -> Checked {
    match waited {
        Err(error) if error.errno() == libc::ETIMEDOUT => Ok(()),
        Err(error) => Err(failure(error)),
        Ok(surprise) => Err(failure(format_args!("nothing was due, but came: {surprise:?}"))),
    }
}

#[track_caller]
pub(super) fn reaches(qp: &QueuePair, state: QpState) -> Checked {
    let arrived = || Ok((qp.state()? == state).then_some(()));
    match qp.device().wait_for("change of state", PATIENCE, arrived) {
        Ok(()) => Ok(()),
        Err(_) => Err(failure(format_args!("the QP is in {}, not {state}", qp.state()?))),
    }
}

/// Compares every byte.
#[track_caller]
pub(super) fn same_bytes(actual: &[u8], expected: &[u8]) -> Checked {
    if actual == expected {
        return Ok(());
    }
    Err(match actual.iter().zip(expected).position(|(a, b)| a != b) {
        Some(at) => failure(format_args!(
            "byte {at} of {} is {:#04x}, not {:#04x}",
            actual.len(),
            actual[at],
            expected[at]
        )),
        None => failure(format_args!("{} bytes, not {}", actual.len(), expected.len())),
    })
}

/// The region must hold `data` at `offset`, and zeros everywhere else.
#[track_caller]
pub(super) fn holds(region: &Region, offset: usize, data: &[u8]) -> Checked {
    let mut expected = vec![0; region.len()];
    expected[offset..][..data.len()].copy_from_slice(data);
    same_bytes(&region.to_vec()?, &expected)
}

#[track_caller]
pub(super) fn untouched(region: &Region) -> Checked {
    holds(region, 0, &[])
}
