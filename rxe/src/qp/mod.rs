//! Queue pairs: their states, and the rules of posting and completing that all transports share.

mod attributes;
mod completing;
mod lifecycle;
mod posting;
mod transitions;
mod transport;

use softrnic_netdev::Time;
use softrnic_verbs::{
    Access, AddressVector, CqHandle, Mtu, PdHandle, QpCaps, QpState, QpType, Qpn, SrqHandle,
};

pub(crate) use lifecycle::QpNumbers;
pub(crate) use transport::{QueuePair, Transport};

use crate::core::{ContextId, Path, Shared};
use crate::memory::Accessor;
use crate::queues::{ReceiveQueue, RecvWqe, SendQueue};

/// A queue pair without its transport.
pub(crate) struct Qp {
    pub(crate) qpn: Qpn,
    pub(crate) owner: ContextId,
    pub(crate) pd: PdHandle,
    pub(crate) qp_type: QpType,
    pub(crate) send_cq: CqHandle,
    pub(crate) recv_cq: CqHandle,
    pub(crate) caps: QpCaps,
    pub(crate) signal_all: bool,
    pub(crate) integrity: bool,
    pub(crate) state: QpState,
    pub(crate) settings: Settings,
    pub(crate) sq: SendQueue,
    pub(crate) rq: Receives,
    /// The request that the incoming message is filling.
    pub(crate) receiving: Option<RecvWqe>,
    /// How many of its completions wait in CQs.
    unpolled: u64,
    /// Whether it is in [`Shared::ready`], or will be put back there.
    pub(crate) is_scheduled: bool,
    /// Its entry in [`Shared::timers`].
    pub(crate) timer: Option<Time>,
}

/// Where a QP's receives come from.
pub(crate) enum Receives {
    Own(ReceiveQueue),
    Shared(SrqHandle),
}

/// The attributes that `modify_qp` has set.
#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) access: Access,
    pub(crate) qkey: u32,
    pub(crate) address: AddressVector,
    /// Set on a connected RoCE QP from RTR on.
    pub(crate) path: Option<Path>,
    pub(crate) path_mtu: Mtu,
    pub(crate) dest_qpn: Qpn,
    pub(crate) timeout: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry: u8,
    pub(crate) min_rnr_timer: u8,
    pub(crate) max_rd_atomic: u8,
    pub(crate) max_dest_rd_atomic: u8,
    /// Whether the event for the first packet in RTR has been raised.
    pub(crate) has_heard_peer: bool,
    /// Whether the event for a drained send queue is still to be raised.
    notify_drained: bool,
}

impl Qp {
    /// Gives the transport a turn to send.
    pub(crate) fn schedule(&mut self, shared: &mut Shared) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            shared.ready.push_back(self.qpn);
        }
    }

    pub(crate) fn can_receive(&self) -> bool {
        matches!(self.state, QpState::Rtr | QpState::Rts | QpState::Sqd | QpState::Sqe)
    }

    /// Whether requests that have begun may go on.
    pub(crate) fn can_send(&self) -> bool {
        matches!(self.state, QpState::Rts | QpState::Sqd)
    }

    /// An access by one of this QP's send requests.
    pub(crate) fn local(&self, needs: Access) -> Accessor {
        Accessor::local(self.pd, needs)
    }

    /// An access by this QP's peer.
    pub(crate) fn remote(&self, needs: Access) -> Accessor {
        Accessor { pd: self.pd, remote_through: Some(self.qpn), needs }
    }
}
