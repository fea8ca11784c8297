//! Translates between IP headers and what a UDP socket takes and gives in their place.

use std::net::{IpAddr, Ipv6Addr};

use libc::{SOL_IP, SOL_IPV6};
use softrnic_wire::envelope::{Envelope, ROCE_PORT};

use crate::system::sockets::SocketOption;
use crate::system::wire::batch::Preface;
use crate::system::wire::udp;

const WORD: usize = size_of::<usize>();
/// `struct cmsghdr`: a length, a level and a type.
const CONTROL_HEADER_LEN: usize = WORD + 8;

/// Room for any socket address, and for all the control messages of a datagram.
pub(super) const NAME_LEN: usize = size_of::<libc::sockaddr_in6>();
pub(super) const CONTROL_LEN: usize = 256;

fn push_control(control: &mut Vec<u8>, (level, kind): SocketOption, parts: &[&[u8]]) {
    let len = CONTROL_HEADER_LEN + parts.iter().map(|part| part.len()).sum::<usize>();
    control.extend(len.to_ne_bytes());
    control.extend(level.to_ne_bytes());
    control.extend(kind.to_ne_bytes());
    parts.iter().for_each(|part| control.extend(*part));
    control.resize(control.len().next_multiple_of(WORD), 0);
}

fn controls(mut bytes: &[u8]) -> impl Iterator<Item = (SocketOption, &[u8])> {
    std::iter::from_fn(move || {
        let (len, rest) = bytes.split_first_chunk()?;
        let len = usize::from_ne_bytes(*len);
        let [level, kind] = bytemuck::cast::<[u8; 8], _>(*rest.first_chunk()?);
        let value = bytes.get(CONTROL_HEADER_LEN..len)?;
        bytes = bytes.get(len.next_multiple_of(WORD)..).unwrap_or_default();
        Some(((level, kind), value))
    })
}

/// Asks the kernel for the headers in `envelope` on interface `index`, and for a train to be cut
/// into payloads of `part_len` bytes. The flow label, which the ICRC leaves out, is the kernel's.
pub(super) fn write(envelope: &Envelope, index: u32, part_len: Option<usize>, to: &mut Preface) {
    let Preface { name, control, .. } = to;
    let index = index.to_ne_bytes();
    let class = i32::from(envelope.traffic_class).to_ne_bytes();
    let hops = i32::from(envelope.hop_limit.max(1)).to_ne_bytes();
    let family = if envelope.destination.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    name.extend((family as u16).to_ne_bytes());
    name.extend(ROCE_PORT.to_be_bytes());
    match (envelope.source, envelope.destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            name.extend(destination.octets().into_iter().chain([0; 8]));
            push_control(control, (SOL_IP, libc::IP_PKTINFO), &[&index, &source.octets(), &[0; 4]]);
            push_control(control, (SOL_IP, libc::IP_TOS), &[&class]);
            push_control(control, (SOL_IP, libc::IP_TTL), &[&hops]);
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            name.extend([0; 4].into_iter().chain(destination.octets()).chain(index));
            push_control(control, (SOL_IPV6, libc::IPV6_PKTINFO), &[&source.octets(), &index]);
            push_control(control, (SOL_IPV6, libc::IPV6_TCLASS), &[&class]);
            push_control(control, (SOL_IPV6, libc::IPV6_HOPLIMIT), &[&hops]);
        }
        _ => name.clear(),
    }
    if let Some(part_len) = part_len {
        push_control(control, udp::SEGMENT, &[&(part_len as u16).to_ne_bytes()]);
    }
}

/// The headers of a datagram that arrived, less the IPv4 ID, and its payloads' length if it is a
/// train.
pub(super) fn read(name: &[u8; NAME_LEN], control: &[u8]) -> Option<(Envelope, Option<usize>)> {
    let ipv4 = |bytes: &[u8]| bytes.first_chunk::<4>().map(|&bytes| IpAddr::from(bytes));
    let ipv6 =
        |bytes: &[u8]| bytes.first_chunk().map(|&b: &[u8; 16]| Ipv6Addr::from(b).to_canonical());
    let is_ipv4_socket = u16::from_ne_bytes([name[0], name[1]]) == libc::AF_INET as u16;
    let source = if is_ipv4_socket { ipv4(&name[4..]) } else { ipv6(&name[8..]) }?;
    let mut envelope = Envelope {
        source,
        destination: source,
        source_port: u16::from_be_bytes([name[2], name[3]]),
        traffic_class: 0,
        hop_limit: 0,
        flow_label: 0,
        ip_id: 0,
    };
    let (mut destination, mut part_len) = (None, None);
    for (option, value) in controls(control) {
        let number = || value.first_chunk().map(|&bytes| u32::from_ne_bytes(bytes));
        match option {
            (SOL_IP, libc::IP_PKTINFO) => destination = ipv4(value.get(8..)?),
            (SOL_IP, libc::IP_TOS) => envelope.traffic_class = *value.first()?,
            (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                envelope.hop_limit = number()? as u8;
            }
            (SOL_IPV6, libc::IPV6_PKTINFO) => destination = ipv6(value),
            (SOL_IPV6, libc::IPV6_FLOWINFO) => {
                let word = u32::from_be(number()?);
                (envelope.traffic_class, envelope.flow_label) =
                    ((word >> 20) as u8, word & 0xf_ffff);
            }
            udp::GRO => part_len = Some(number()? as usize),
            _ => {}
        }
    }
    envelope.destination = destination.filter(|to| to.is_ipv4() == source.is_ipv4())?;
    Some((envelope, part_len))
}
