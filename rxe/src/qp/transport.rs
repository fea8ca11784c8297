//! The one place that knows which transports there are.

use softrnic_verbs::{EventKind, Psn, QpAttr, QpState, QpType, Subject};

use super::Qp;
use crate::core::Shared;
use crate::iwarp::Attachment;
use crate::roce::{Datagrams, Reliable, Unreliable};

/// A queue pair with the protocol state under it.
pub(crate) struct QueuePair {
    pub(crate) qp: Qp,
    pub(crate) transport: Transport,
}

pub(crate) enum Transport {
    Rc(Box<Reliable>),
    Uc(Unreliable),
    Ud(Datagrams),
    Iwarp(Attachment),
}

impl Transport {
    pub(super) fn new(shared: &Shared, qp_type: QpType) -> Self {
        match qp_type {
            _ if shared.is_iwarp() => Self::Iwarp(Attachment::default()),
            QpType::Uc => Self::Uc(Unreliable::default()),
            QpType::Ud => Self::Ud(Datagrams::default()),
            _ => Self::Rc(Box::default()),
        }
    }

    /// The PSN of the next new request, and the one expected from the peer.
    pub(crate) fn psns(&self) -> (Psn, Psn) {
        match self {
            Self::Rc(rc) => rc.psns(),
            Self::Uc(uc) => uc.psns(),
            Self::Ud(ud) => (ud.psn, Psn::default()),
            Self::Iwarp(_) => Default::default(),
        }
    }
}

impl QueuePair {
    /// Tells the transport of a change that has been applied to the QP.
    pub(super) fn on_modified(&mut self, attr: &QpAttr) {
        match &mut self.transport {
            Transport::Rc(rc) => rc.set_psns(attr.sq_psn, attr.rq_psn),
            Transport::Uc(uc) => uc.set_psns(attr.sq_psn, attr.rq_psn),
            Transport::Ud(ud) => ud.psn = attr.sq_psn.unwrap_or(ud.psn),
            Transport::Iwarp(_) => {}
        }
    }

    /// Has the transport let go of the peer: the QP is about to be failed, reset or destroyed.
    pub(super) fn stop_transport(&mut self, shared: &mut Shared) {
        match &mut self.transport {
            Transport::Rc(rc) => rc.stop(&self.qp, shared),
            Transport::Iwarp(attachment) => attachment.stop(&self.qp, shared),
            Transport::Uc(_) | Transport::Ud(_) => {}
        }
        shared.timers.cancel(&mut self.qp);
    }

    pub(crate) fn on_timer(&mut self, shared: &mut Shared) {
        if let Transport::Rc(rc) = &mut self.transport {
            rc.on_timer(&mut self.qp, shared);
        }
        self.qp.schedule(shared);
    }

    /// Fails the QP for a reason that none of its completions reports.
    pub(crate) fn fail_fatally(&mut self, shared: &mut Shared) {
        if !matches!(self.qp.state, QpState::Reset | QpState::Error) {
            shared.raise(self.qp.owner, EventKind::QpFatal, Subject::Qp(self.qp.qpn));
            self.stop_transport(shared);
            self.qp.enter_error(shared);
        }
    }
}
