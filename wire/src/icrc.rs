//! The invariant CRC that ends every RoCEv2 packet.
//!
//! It is the CRC-32 of Ethernet over eight bytes of ones and the IP packet, with the fields that
//! routers may change set to ones. Every function takes the whole IP packet, ICRC included.

use crate::envelope::{IPV4_LEN, IPV6_LEN, UDP_LEN};
use crate::roce::BTH_LEN;

/// The length of the ICRC.
pub const LEN: usize = 4;

/// Stands in for InfiniBand's local route header.
const PREFIX_LEN: usize = 8;
/// The masked headers are padded with payload to this length, which the CRC folds fastest.
const HEAD_LEN: usize = 128;

/// The ICRC that `packet` should end with, or `None` if it is too short to have one.
pub fn compute(packet: &[u8]) -> Option<u32> {
    let is_ipv4 = packet.first()? >> 4 == 4;
    let ip_len = if is_ipv4 { IPV4_LEN } else { IPV6_LEN };
    if packet.len() < ip_len + UDP_LEN + BTH_LEN + LEN {
        return None;
    }
    let covered = &packet[..packet.len() - LEN];
    let (start, rest) = covered.split_at(covered.len().min(HEAD_LEN - PREFIX_LEN));
    let mut head = [0xff; HEAD_LEN];
    let masked = &mut head[PREFIX_LEN..][..start.len()];
    masked.copy_from_slice(start);
    if is_ipv4 {
        masked[1] = 0xff; // type of service
        masked[8] = 0xff; // time to live
        masked[10..12].fill(0xff); // header checksum
    } else {
        masked[0] |= 0x0f; // traffic class and flow label
        masked[1..4].fill(0xff);
        masked[7] = 0xff; // hop limit
    }
    masked[ip_len + 6..ip_len + UDP_LEN].fill(0xff); // UDP checksum
    masked[ip_len + UDP_LEN + 4] = 0xff; // the BTH's congestion bits
    let mut crc = crc32fast::Hasher::new();
    crc.update(&head[..PREFIX_LEN + start.len()]);
    crc.update(rest);
    Some(crc.finalize())
}

/// Writes the ICRC into the last four bytes. A packet too short to have one stays as it is.
pub fn seal(packet: &mut [u8]) {
    if let (Some(crc), Some(tail)) = (compute(packet), packet.last_chunk_mut()) {
        *tail = crc.to_le_bytes();
    }
}

/// Whether `packet` ends with its ICRC.
pub fn verify(packet: &[u8]) -> bool {
    compute(packet).is_some_and(|crc| packet.ends_with(&crc.to_le_bytes()))
}
