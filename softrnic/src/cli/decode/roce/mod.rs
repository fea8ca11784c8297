//! Decodes RoCEv2 packets.

mod describe;
mod flows;
mod management;
mod sequence;

use softrnic_netdev::capture::tcp::Ip;
use softrnic_wire::envelope::{ROCE_PORT, UDP_LEN};
use softrnic_wire::roce::{BTH_LEN, Bth, Headers, Opcode, Service};
use softrnic_wire::{Malformed, Psn, Qpn, icrc};

use self::flows::Flows;
use self::management::Management;
use super::input::Frame;
use super::packet::{Arrow, Header, Kind, Packet, Protocol, Role, Value};
use super::sides::Sides;

const UDP: u8 = 17;

#[derive(Default)]
pub(super) struct Decoder {
    flows: Flows,
    management: Management,
}

impl Decoder {
    /// `None` if `bytes`, an IP packet, is not RoCEv2.
    pub(super) fn decode(
        &mut self,
        frame: &Frame<'_>,
        bytes: &[u8],
        sides: &mut Sides,
    ) -> Option<Packet> {
        let ip = Ip::parse(bytes).filter(|ip| ip.protocol == UDP)?;
        let (udp, body) = ip.payload(bytes).split_first_chunk::<UDP_LEN>()?;
        let [source_port, port] = [0, 2].map(|at| u16::from_be_bytes([udp[at], udp[at + 1]]));
        if port != ROCE_PORT {
            return None;
        }
        let mut packet = Packet::new(frame, Protocol::Roce, (ip.source, ip.destination));
        packet.truncated = bytes.len() < ip.total_len;
        let udp = Header::new("UDP").with("source_port", source_port);
        packet.headers.push(udp.with("destination_port", port));
        let between_hosts = sides.rightward(ip.source, ip.destination);

        let body_len = ip.total_len - ip.header_len - UDP_LEN;
        let arrow = self.transport(&mut packet, body, body_len).unwrap_or_else(|problem| {
            if !(packet.truncated && matches!(problem, Malformed::Truncated(_))) {
                packet.note(Kind::Malformed, format!("not understood: {problem}"));
            }
            let name = body.first().and_then(|&byte| Opcode::from_byte(byte));
            let title = name.map_or("unknown packet".into(), |opcode| opcode.to_string());
            Arrow { psn: numbers(body).map(|(_, psn)| psn), ..Arrow::new(Role::Control, title) }
        });
        packet.arrows.push(arrow);
        packet.rightward = between_hosts.unwrap_or(packet.rightward);

        let icrc_ok = bytes.get(..ip.total_len).map(icrc::verify);
        packet.headers.push(Header::new("ICRC").with("icrc_ok", icrc_ok));
        if icrc_ok == Some(false) {
            packet.note(Kind::BadCrc, "bad ICRC: the packet is damaged, and the receiver drops it");
        }
        Some(packet)
    }

    /// Decodes a UDP payload of `len` bytes, which starts with `body`.
    fn transport(
        &mut self,
        packet: &mut Packet,
        body: &[u8],
        len: usize,
    ) -> Result<Arrow, Malformed> {
        // These three fields are in the same place whatever the opcode.
        let (dest_qp, psn) = numbers(body).ok_or(Malformed::Truncated("BTH"))?;
        packet.receiver = format!("QP {:#x}", dest_qp.get());
        let name = Opcode::from_byte(body[0]).map_or(Value::Unknown, |op| op.to_string().into());
        let bth = Header::new("BTH").with("opcode", body[0]).with("opcode_name", name);
        let bth = bth.with("dest_qp", dest_qp).with("psn", psn);
        packet.headers.push(match Bth::parse(body) {
            Ok(parsed) => describe::flags(bth, &parsed),
            Err(_) => bth,
        });

        let (headers, rest) = Headers::parse_prefix(body)?;
        let overhead = headers.header_len() + usize::from(headers.bth.pad) + icrc::LEN;
        let data_len = len.checked_sub(overhead).ok_or(Malformed::Truncated("ICRC"))?;
        let data = &rest[..rest.len().min(data_len)];
        describe::extensions(&headers, &mut packet.headers);
        if dest_qp == Qpn::MANAGEMENT && headers.bth.opcode.service() == Service::Ud {
            return self.management.decode(packet, data, &mut self.flows);
        }
        let mut arrow = describe::arrow(&headers, data, data_len, packet);
        self.flows.follow(&headers, packet, &mut arrow);
        Ok(arrow)
    }
}

fn numbers(body: &[u8]) -> Option<(Qpn, Psn)> {
    let &[.., a, b, c, _, d, e, f] = body.first_chunk::<BTH_LEN>()?;
    Some((Qpn::new(u32::from_be_bytes([0, a, b, c])), Psn::new(u32::from_be_bytes([0, d, e, f]))))
}
