//! RC: a connection that delivers every message once, intact and in order, or fails.
//!
//! The requester sends requests and the completer matches responses to them; the responder
//! carries out the peer's requests and `replies` sends its answers.

mod completer;
mod rally;
mod replies;
mod requester;
mod responder;
mod retry;

use softrnic_netdev::{Link, Time};
use softrnic_verbs::{Psn, QpState};
use softrnic_wire::envelope::Envelope;
use softrnic_wire::roce::{Headers, Syndrome};

use super::Turn;
use super::outbound::Flow;
use crate::check::Cause;
use crate::core::Shared;
use crate::qp::Qp;
use rally::Rally;
use requester::Requester;
use responder::Responder;

/// A packet that comes this often is being retransmitted in vain, not just early.
const FUTILE_SIGHTINGS: u8 = 4;

#[derive(Default)]
pub(crate) struct Reliable {
    requester: Requester,
    responder: Responder,
    rally: Rally,
    /// The first PSN that the QP could not take, and how often it has come.
    unwanted: Option<(Psn, u8)>,
}

impl Reliable {
    pub(crate) fn psns(&self) -> (Psn, Psn) {
        (self.requester.sent_end, self.responder.expected)
    }

    pub(crate) fn set_psns(&mut self, next: Option<Psn>, expected: Option<Psn>) {
        if let Some(psn) = next {
            self.requester.start_at(psn);
        }
        self.responder.expected = expected.unwrap_or(self.responder.expected);
    }

    /// Gives up the QP's share of the window, and leaves its last acknowledgement to be sent.
    pub(crate) fn stop(&mut self, qp: &Qp, shared: &mut Shared) {
        self.requester.release_window(shared);
        if let Some(flow) = Flow::of(qp) {
            let parting = self.responder.abandon_replies(&flow);
            shared.roce.parting.extend(parting.map(|headers| (flow, headers)));
        }
    }

    pub(crate) fn on_timer(&mut self, qp: &mut Qp, shared: &mut Shared) {
        if qp.can_send() {
            self.requester.on_timer(qp, shared);
        }
    }

    pub(super) fn receive(
        &mut self,
        qp: &mut Qp,
        shared: &mut Shared,
        headers: &Headers,
        data: &[u8],
    ) {
        if !headers.bth.opcode.operation().is_response() {
            let expected = self.responder.expected;
            self.responder.receive(qp, shared, headers, data);
            let has_taken = self.responder.expected != expected
                && self.responder.owed.is_none_or(|owed| owed == Syndrome::ACK);
            self.rally.hear(shared.now, headers, has_taken);
            if self.rally.holds_until().is_some() && self.requester.in_flight() > 0 {
                // The peer holds its acknowledgements too, so the program is polling.
                shared.unpolled.last_access = None;
            }
        } else if qp.can_send() {
            self.requester.receive(qp, shared, headers, data);
            if self.rally.awaits_write() {
                shared.unpolled.note_access(shared.now, 0);
            }
        }
        qp.schedule(shared);
    }

    pub(super) fn take_turn(
        &mut self,
        qp: &mut Qp,
        shared: &mut Shared,
        link: &mut dyn Link,
        is_admitted: bool,
    ) -> Turn {
        if is_admitted {
            self.requester.share.admit();
        }
        let Some(flow) = Flow::of(qp) else { return Turn::Idle };
        let is_holding = self.held_until(qp, shared).is_some();
        let mut replies = Turn::Idle;
        if !is_holding {
            replies = self.responder.take_turn(qp, shared, link, &flow);
        }
        let sent_end = self.requester.sent_end;
        let requests = self.requester.take_turn(qp, shared, link, &flow, is_admitted);
        if self.requester.sent_end != sent_end {
            self.rally.answer(shared.now);
        }
        let held_until = self.held_until(qp, shared);
        shared.roce.hold_acknowledgement(qp.qpn, held_until);
        if is_holding && held_until.is_none() {
            replies = self.responder.take_turn(qp, shared, link, &flow);
        }
        if qp.state == QpState::Error {
            self.requester.release_window(shared);
        }
        if replies == Turn::Idle { requests } else { replies }
    }

    fn held_until(&self, qp: &Qp, shared: &Shared) -> Option<Time> {
        self.rally.holds_until().filter(|&until| shared.now < until && qp.state == QpState::Rts)
    }

    /// Explains why packets are dropped, once their sender is clearly stuck.
    pub(super) fn notice_unwanted(
        &mut self,
        qp: &Qp,
        shared: &mut Shared,
        envelope: &Envelope,
        psn: Psn,
    ) {
        let (first, sightings) = self.unwanted.get_or_insert((psn, 0));
        *sightings = sightings.saturating_add((*first == psn).into());
        if *sightings != FUTILE_SIGHTINGS || qp.state == QpState::Error {
            return;
        }
        let (qpn, from, to) = (qp.qpn, envelope.source, envelope.destination);
        match qp.settings.path {
            None => shared.findings.report(Cause::PeerNotReady, || {
                format!(
                    "QP {qpn} drops the requests that {from} keeps sending, since it is in {}: \
                     move it to RTR before its peer sends",
                    qp.state
                )
            }),
            Some(path) => shared.findings.report(Cause::WrongAddress, || {
                format!(
                    "QP {qpn} drops the packets that {from} keeps sending to {to}, since it \
                     connects {} (GID index {}) with {}: each end's sgid_index must name the GID \
                     that the other has as its dgid",
                    path.source, qp.settings.address.sgid_index, path.destination
                )
            }),
        }
    }
}
