//! The checks that every incoming packet passes on its way to a QP.

use softrnic_netdev::Arrival;
use softrnic_verbs::{EventKind, QpState, Qpn, Subject};
use softrnic_wire::envelope::{Envelope, Opened};
use softrnic_wire::icrc;
use softrnic_wire::roce::{DEFAULT_PKEY, Headers, Service};

use super::datagrams;
use crate::core::{Core, Shared};
use crate::qp::{QueuePair, Transport};
use crate::qp1::Arrived;

/// A P_Key's top bit says whether its holder is a full member; ours is, so any peer may be either.
const PARTITION: u16 = 0x7fff;

impl Core {
    /// Handles one packet. One that is malformed or misaddressed is dropped and counted.
    pub(crate) fn receive_packet(&mut self, arrival: Arrival<'_>) {
        let shared = &mut self.shared;
        shared.counters.packets_received += 1;
        let Ok(packet) = Envelope::parse(arrival.packet) else {
            shared.counters.malformed += 1;
            return;
        };
        if arrival.check_icrc && !icrc::verify(packet.packet) {
            shared.counters.bad_icrc += 1;
            return;
        }
        let Ok((headers, data)) = Headers::parse(packet.body) else {
            shared.counters.malformed += 1;
            return;
        };
        if headers.bth.pkey & PARTITION != DEFAULT_PKEY & PARTITION {
            shared.counters.bad_pkey += 1;
            return;
        }
        if headers.bth.opcode.service() == Service::Cnp {
            return;
        }
        let (destination, dest_qp) = (packet.envelope.destination, headers.bth.dest_qp);
        if dest_qp == Qpn::MANAGEMENT && shared.has_address(destination) {
            return shared.admit_mad(&packet.envelope, &headers, data, arrival.shared);
        }
        let receivers = match self.groups.get(&destination) {
            Some(members) if dest_qp == Qpn::MULTICAST => members.as_slice(),
            _ if shared.has_address(destination) => &[dest_qp],
            _ => &[],
        };
        let mut is_taken = false;
        for qpn in receivers {
            if let Some(pair) = self.qps.get_mut(qpn) {
                is_taken |= pair.receive(shared, &packet, &headers, data);
            }
        }
        shared.counters.misaddressed += u64::from(!is_taken);
    }
}

impl QueuePair {
    /// False if the packet is not for this QP as it is now.
    fn receive(
        &mut self,
        shared: &mut Shared,
        packet: &Opened<'_>,
        headers: &Headers,
        data: &[u8],
    ) -> bool {
        let (qp, envelope) = (&mut self.qp, &packet.envelope);
        let is_from_peer = qp.settings.path.is_some_and(|path| {
            (path.destination, path.source) == (envelope.source, envelope.destination)
        });
        if is_from_peer
            && matches!(qp.state, QpState::Rtr | QpState::Rts)
            && !std::mem::replace(&mut qp.settings.has_heard_peer, true)
        {
            shared.for_management.push(Arrived::FirstPacket(qp.qpn));
            if qp.state == QpState::Rtr {
                shared.raise(qp.owner, EventKind::CommunicationEstablished, Subject::Qp(qp.qpn));
            }
        }
        let is_open = qp.can_receive();
        match (&mut self.transport, headers.bth.opcode.service()) {
            (Transport::Rc(rc), Service::Rc) if is_open && is_from_peer => {
                rc.receive(qp, shared, headers, data)
            }
            (Transport::Rc(rc), Service::Rc) => {
                rc.notice_unwanted(qp, shared, envelope, headers.bth.psn);
                return false;
            }
            (Transport::Uc(uc), Service::Uc) if is_open && is_from_peer => {
                uc.receive(qp, shared, headers, data)
            }
            (Transport::Ud(_), Service::Ud) if is_open => {
                datagrams::receive(qp, shared, packet, headers, data)
            }
            _ => return false,
        }
        true
    }
}
