//! Trains: runs of RoCEv2 packets that cross the kernel as one UDP datagram.
//!
//! The kernel, or the card, cuts a train into equal parts and gives each a copy of the headers with
//! the next IPv4 ID. Each part carries the ICRC of the packet that it is to become.

use softrnic_wire::envelope::{Envelope, IPV4_LEN, IPV6_LEN, UDP_LEN};
use softrnic_wire::{Qpn, icrc};

use crate::Claim;

/// What every kernel that has trains accepts.
pub(super) const MAX_PACKETS: usize = 64;
/// Leaves room for all headers within 64 KiB.
pub(super) const MAX_PAYLOAD: usize = 65_000;

const IP_ID: usize = 4;

fn is_ipv4(packet: &[u8]) -> bool {
    packet.first().is_some_and(|byte| byte >> 4 == 4)
}

/// The length of the IP and UDP headers of a packet that has no options.
pub(super) fn header_len(packet: &[u8]) -> usize {
    UDP_LEN + if is_ipv4(packet) { IPV4_LEN } else { IPV6_LEN }
}

pub(super) fn destination_qp(packet: &[u8]) -> Option<Qpn> {
    let word = packet.get(header_len(packet) + 4..)?.first_chunk()?;
    Some(Qpn::new(u32::from_be_bytes(*word)))
}

/// Zero for IPv6.
pub(super) fn ip_id(packet: &[u8]) -> u16 {
    match packet.get(IP_ID..).and_then(<[u8]>::first_chunk) {
        Some(id) if is_ipv4(packet) => u16::from_be_bytes(*id),
        _ => 0,
    }
}

/// Whether cutting a train that starts with `first` would give `packet` its own headers at place
/// `index`, and both are for one process: receivers steer a train by its first packet.
pub(super) fn may_follow(first: &[u8], index: usize, packet: &[u8]) -> bool {
    let block =
        |packet| destination_qp(packet).filter(|&qp| qp != Qpn::MULTICAST).map(Claim::block_of);
    if block(first).is_none() || block(first) != block(packet) {
        return false;
    }
    let same = |start, end| first.get(start..end) == packet.get(start..end);
    if is_ipv4(first) {
        let is_next = ip_id(packet) == ip_id(first).wrapping_add(index as u16);
        is_next && same(0, 2) && same(6, 10) && same(12, IPV4_LEN + 4)
    } else {
        same(0, 4) && same(6, IPV6_LEN + 4)
    }
}

/// Gives an IPv4 packet the ID 0. An ICRC that was wrong stays wrong.
pub(super) fn clear_ip_id(packet: &mut [u8]) {
    let Ok(envelope) = Envelope::parse(packet).map(|opened| opened.envelope) else { return };
    let before = icrc::compute(packet);
    Envelope { ip_id: 0, ..envelope }.emit(packet);
    if let (Some(before), Some(after)) = (before, icrc::compute(packet))
        && let Some(tail) = packet.last_chunk_mut()
    {
        *tail = (u32::from_le_bytes(*tail) ^ before ^ after).to_le_bytes();
    }
}

/// Cuts `train`, which is room for the headers and then the payload, into whole packets with
/// `part_len` bytes of payload. Each one's headers overwrite the end of the one before.
pub(super) fn split(
    train: &mut [u8],
    first: Envelope,
    part_len: usize,
    mut each: impl FnMut(&mut [u8], Envelope),
) {
    let headers = first.header_len();
    let payload_len = train.len() - headers;
    for (index, start) in (0..payload_len.max(1)).step_by(part_len.max(1)).enumerate() {
        let packet = &mut train[start..headers + payload_len.min(start + part_len)];
        let envelope = Envelope { ip_id: first.ip_id.wrapping_add(index as u16), ..first };
        envelope.emit(packet);
        each(packet, envelope);
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in super::super) fn envelope(address: &str, ip_id: u16) -> Envelope {
        let address = address.parse().unwrap();
        Envelope {
            source: address,
            destination: address,
            source_port: 0xc123,
            traffic_class: 2,
            hop_limit: 64,
            flow_label: 0,
            ip_id,
        }
    }

    pub(in super::super) fn packet(envelope: Envelope, qpn: u32, body_len: usize) -> Vec<u8> {
        let headers = envelope.header_len();
        let mut packet: Vec<u8> = (0..headers + body_len).map(|i| (i % 251) as u8).collect();
        envelope.emit(&mut packet);
        packet[headers + 4..][..4].copy_from_slice(&qpn.to_be_bytes());
        icrc::seal(&mut packet);
        packet
    }

    #[test]
    fn splitting_gives_back_the_packets_across_the_wrap_of_the_id() {
        for address in ["10.0.0.1", "fd00::1"] {
            let packets = [(0xfffe, 100), (0xffff, 100), (0, 100), (1, 16)]
                .map(|(id, len)| packet(envelope(address, id), 0x5000, len));
            let mut train = packets[0].clone();
            for (index, packet) in packets.iter().enumerate().skip(1) {
                assert!(may_follow(&packets[0], index, packet));
                train.extend(&packet[header_len(packet)..]);
            }
            let mut parts = Vec::new();
            split(&mut train, envelope(address, 0xfffe), 100, |part, _| parts.push(part.to_vec()));
            assert_eq!(parts, packets);
        }
    }

    #[test]
    fn a_packet_that_differs_in_a_header_or_its_process_starts_a_new_train() {
        for address in ["10.0.0.1", "fd00::1"] {
            let first = packet(envelope(address, 0), 0x5000, 100);
            let next = envelope(address, 1);
            let follows = |envelope, qpn| may_follow(&first, 1, &packet(envelope, qpn, 100));
            assert!(follows(next, 0x5fff));
            assert!(!follows(next, 0x6000));
            assert!(!follows(Envelope { hop_limit: 1, ..next }, 0x5000));
            assert!(!follows(Envelope { traffic_class: 0x80, ..next }, 0x5000));
            assert!(!follows(Envelope { source_port: 1, ..next }, 0x5000));
            assert_eq!(follows(Envelope { ip_id: 2, ..next }, 0x5000), next.source.is_ipv6());
        }
    }

    #[test]
    fn clearing_the_id_neither_breaks_nor_mends_the_icrc() {
        let mut good = packet(envelope("10.0.0.1", 7), 0x5000, 100);
        let mut damaged = good.clone();
        damaged[90] ^= 1;
        clear_ip_id(&mut good);
        clear_ip_id(&mut damaged);
        assert_eq!(good, packet(envelope("10.0.0.1", 0), 0x5000, 100));
        assert!(!icrc::verify(&damaged));
    }
}
