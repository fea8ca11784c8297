//! Explanations of what went wrong.

use std::io::Write;

use rustc_hash::FxHashSet;
use softrnic_verbs::Error;
use softrnic_verbs::cm::CmEventKind;

use crate::config::Check;

/// A kind of mistake. Each is explained once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cause {
    /// The named verb was refused.
    Refused(&'static str),
    CqOverrun,
    SendQueueFull,
    LocalKey,
    RemoteKey,
    KeyOperation,
    MessageLength,
    ReceiveTooSmall,
    NoReceive,
    InvalidRequest,
    PeerRefused,
    PeerSilent,
    PeerNotReady,
    BadResponse,
    WrongQkey,
    WrongAddress,
    /// The connection manager reported a failure.
    Connection(CmEventKind),
}

pub(crate) struct Findings {
    check: Check,
    explained: FxHashSet<Cause>,
    unpublished: Vec<String>,
}

impl Findings {
    pub(crate) fn new(check: Check) -> Self {
        Self { check, explained: FxHashSet::default(), unpublished: Vec::new() }
    }

    pub(crate) fn report(&mut self, cause: Cause, explain: impl FnOnce() -> String) {
        if self.check != Check::Off && self.explained.insert(cause) {
            self.unpublished.push(explain());
        }
    }

    /// Explains a refusal, unless programs provoke its like on purpose to find limits.
    pub(crate) fn refused(&mut self, verb: &'static str, error: &Error) {
        let is_fatal = matches!(verb, "modify_qp" | "create_ah" | "post_send" | "post_recv");
        if is_fatal && error.errno() != libc::ENOMEM {
            self.report(Cause::Refused(verb), || format!("{verb} failed: {error}"));
        }
    }

    /// Prints what has been reported since the last call.
    pub(crate) fn publish(&mut self) {
        for explanation in self.unpublished.drain(..) {
            writeln!(std::io::stderr(), "softrnic: {explanation}").ok();
        }
    }
}
