//! Whose turn it is to send.

use softrnic_netdev::{Link, Time};
use softrnic_verbs::Qpn;
use softrnic_wire::roce::Headers;

use super::Turn;
use super::outbound::Flow;
use super::window::Window;
use crate::core::Core;
use crate::qp::Transport;

/// Packets in one call, after which others get the lock and the link gets read.
const BUDGET: u64 = 512;

#[derive(Default)]
pub(crate) struct Scheduler {
    pub(super) window: Window,
    /// QPs that the link had no room for.
    congested: Vec<Qpn>,
    /// QPs whose acknowledgement waits for a request to follow, and until when.
    holding: Vec<(Qpn, Time)>,
    /// The acknowledgements that QPs still owed when they stopped.
    pub(super) parting: Vec<(Flow, Headers)>,
}

impl Scheduler {
    pub(crate) fn deadline(&self, now: Time) -> Option<Time> {
        let held = self.holding.iter().map(|&(_, until)| until).min();
        Time::earliest(self.window.deadline(now), held)
    }

    /// Gives a QP a turn at `until`, or with `None` no longer.
    pub(super) fn hold_acknowledgement(&mut self, qpn: Qpn, until: Option<Time>) {
        self.holding.retain(|&(holder, _)| holder != qpn);
        self.holding.extend(until.map(|until| (qpn, until)));
    }

    /// Whether packets wait for room on the link, or for a moment to pass.
    pub(crate) fn is_congested(&self) -> bool {
        !self.congested.is_empty() || !self.parting.is_empty() || !self.holding.is_empty()
    }
}

impl Core {
    /// Gives the RoCE QPs that have something to send their turns.
    pub(crate) fn transmit_packets(&mut self, link: &mut dyn Link) {
        let shared = &mut self.shared;
        if !shared.roce.parting.is_empty() {
            let mut parting = std::mem::take(&mut shared.roce.parting);
            parting.retain(|(flow, headers)| !flow.send_bytes(shared, link, headers, &[]));
            shared.roce.parting = parting;
        }
        shared.ready.extend(shared.roce.congested.drain(..));
        while let Some(due) = shared.roce.holding.iter().position(|held| held.1 <= shared.now) {
            if let Some(pair) = self.qps.get_mut(&shared.roce.holding.swap_remove(due).0) {
                pair.qp.schedule(shared);
            }
        }
        shared.roce.window.advance(shared.now);
        let budget_end = shared.counters.packets_sent + BUDGET;
        while shared.counters.packets_sent < budget_end {
            let admitted = shared.roce.window.next_waiting();
            let Some(qpn) = admitted.or_else(|| shared.ready.pop_front()) else { break };
            let Some(pair) = self.qps.get_mut(&qpn) else { continue };
            let qp = &mut pair.qp;
            qp.is_scheduled &= admitted.is_some();
            let turn = match &mut pair.transport {
                Transport::Rc(rc) => rc.take_turn(qp, shared, link, admitted.is_some()),
                Transport::Uc(uc) => uc.take_turn(qp, shared, link),
                Transport::Ud(ud) => ud.take_turn(qp, shared, link),
                Transport::Iwarp(_) => Turn::Idle,
            };
            match turn {
                Turn::Idle => {}
                Turn::Spent => qp.schedule(shared),
                Turn::Congested if qp.is_scheduled => {}
                Turn::Congested => {
                    qp.is_scheduled = true;
                    shared.roce.congested.push(qpn);
                }
            }
        }
    }
}
