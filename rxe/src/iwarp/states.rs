//! What an iWARP device lacks, and its QP states in the words of verbs.
//!
//! Idle is RESET, INIT or RTR; closing is SQD; terminate is SQE. Only a connection leads to RTS.

use softrnic_netdev::stream::StreamId;
use softrnic_verbs::{Error, Features, QpAttr, QpState, Result, Transport};

use super::handshake::ACCESS;
use crate::core::Shared;
use crate::profile::Profile;
use crate::qp::Qp;

/// A QP's hold on its connection.
#[derive(Default)]
pub(crate) struct Attachment(pub(super) Option<StreamId>);

impl Attachment {
    /// Lets go of the connection, which finds that out in its turn, even if the QP is gone by then.
    pub(crate) fn stop(&mut self, qp: &Qp, shared: &mut Shared) {
        if self.0.take().is_some() {
            shared.ready.push_back(qp.qpn);
        }
    }
}

impl Shared {
    pub(crate) fn is_iwarp(&self) -> bool {
        self.transport == Transport::Iwarp
    }
}

/// Takes out what the protocol has no place for.
pub(crate) fn narrow_profile(profile: &mut Profile) {
    let device = &mut profile.device;
    device.features -= Features::UC | Features::UD | Features::ATOMIC_WRITE | Features::FLUSH;
    (device.max_ah, device.max_mcast_grp, device.max_mcast_qp_attach) = (0, 0, 0);
}

/// An RNIC reports a new QP as INIT, and takes receives for it.
pub(crate) fn make_idle(qp: &mut Qp) {
    (qp.state, qp.settings.access) = (QpState::Init, ACCESS);
}

pub(super) fn is_idle(state: QpState) -> bool {
    matches!(state, QpState::Reset | QpState::Init | QpState::Rtr)
}

/// The part of a change that means something on iWARP, or `None` if nothing is to change. As on
/// hardware, InfiniBand's attributes are ignored.
pub(crate) fn admit_change(from: QpState, attr: &QpAttr) -> Result<Option<QpAttr>> {
    use QpState::{Reset, Rts, Sqd, Sqe};
    let to = attr.state.unwrap_or(from);
    match (from, to) {
        (_, Reset | QpState::Error) | (Rts, Rts | Sqd | Sqe) => {}
        // librdmacm closes whatever the state, also after the peer has.
        (_, Sqd) => return Ok(None),
        _ if is_idle(from) && is_idle(to) => {}
        _ if is_idle(from) => {
            return Err(Error::invalid(format!(
                "qp_state is {to}, but an iWARP QP leaves {from} only by being connected: use \
                 rdma_connect or rdma_accept (perftest: -R)"
            )));
        }
        _ => {
            let allowed = if from == Rts { "SQD, SQE, ERR or RESET" } else { "ERR or RESET" };
            return Err(Error::invalid(format!(
                "qp_state is {to}, but an iWARP QP in {from} can only go to {allowed}"
            )));
        }
    }
    let mut change = QpAttr::to(to);
    (change.access, change.port) = (attr.access, attr.port);
    if is_idle(to) {
        change.max_rd_atomic = attr.max_rd_atomic;
        change.max_dest_rd_atomic = attr.max_dest_rd_atomic;
    }
    Ok(Some(change))
}
