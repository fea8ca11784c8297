//! Datagrams to and from the link.

use softrnic_verbs::{Qpn, Transport};
use softrnic_wire::envelope::Envelope;
use softrnic_wire::mad::{Mad, QKEY};
use softrnic_wire::roce::{Deth, Extra, Headers, Operation, Position, Service};

use crate::core::{Path, Shared};
use crate::engine::Engine;
use crate::mad::Received;
use crate::roce::Flow;

const HOP_LIMIT: u8 = 64;

/// What the core has seen for management, which gets its turn once the link is free.
pub(crate) enum Arrived {
    Datagram {
        received: Box<Received>,
        is_shared: bool,
    },
    /// A connected queue pair has heard from its peer.
    FirstPacket(Qpn),
}

impl Shared {
    /// Checks a packet for QP1 at one of the port's addresses.
    pub(crate) fn admit_mad(
        &mut self,
        envelope: &Envelope,
        headers: &Headers,
        data: &[u8],
        is_shared: bool,
    ) {
        match (headers.deth.filter(|_| self.transport == Transport::Roce), Mad::parse(data)) {
            (None, _) => self.counters.misaddressed += 1,
            (Some(deth), _) if deth.qkey != QKEY => self.counters.bad_qkey += 1,
            (Some(_), Err(_)) => self.counters.malformed += 1,
            (Some(Deth { source_qp, .. }), Ok(mad)) => {
                let Envelope { source, destination, .. } = *envelope;
                let received = Box::new(Received { mad, source, source_qp, destination });
                self.for_management.push(Arrived::Datagram { received, is_shared });
            }
        }
    }
}

impl Engine {
    /// Handles what has arrived for QP1, and its timers.
    pub(crate) fn receive_mads(&mut self) {
        let (now, management) = (self.core.shared.now, &mut self.qp1.management);
        for arrived in self.core.shared.for_management.drain(..) {
            match arrived {
                Arrived::Datagram { received, is_shared } => {
                    management.receive(now, self.link.host(), *received, is_shared);
                }
                Arrived::FirstPacket(qpn) => management.first_packet(now, self.link.host(), qpn),
            }
        }
        if management.deadline().is_some_and(|deadline| deadline <= now) {
            management.tick(now, self.link.host());
        }
        if management.ids.next_attempt().is_some_and(|due| due <= now) {
            self.with_connector(|ids, transport| ids.make_due_attempts(now, transport));
        }
    }

    pub(crate) fn transmit_mads(&mut self) {
        let qp1 = &mut self.qp1;
        qp1.publish();
        while let Some(packet) = qp1.management.outgoing() {
            let path = Path {
                source: packet.source,
                destination: packet.to.address,
                hop_limit: HOP_LIMIT,
                traffic_class: packet.traffic_class,
                flow_label: 0,
            };
            let flow = Flow::new(path, Qpn::MANAGEMENT, packet.qpn).for_owner(packet.to.owner);
            let mut headers =
                flow.headers(Service::Ud, (Operation::Send, Position::Only, Extra::None), qp1.psn);
            headers.deth = Some(Deth { qkey: QKEY, source_qp: Qpn::MANAGEMENT });
            if !flow.send_bytes(
                &mut self.core.shared,
                &mut *self.link,
                &headers,
                &packet.mad.to_bytes(),
            ) {
                return;
            }
            qp1.psn = qp1.psn.plus(1);
            qp1.management.sent();
        }
    }
}
