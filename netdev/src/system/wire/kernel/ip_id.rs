//! Recovers the IPv4 ID, which the ICRC covers and a UDP socket does not show.
//!
//! A CRC is linear. If only the ID is wrong, the difference between the ICRC that arrived and the
//! one computed is the ID's error multiplied by a power of x, and dividing gives it back. Of the
//! 32 bits of the quotient, 16 must be zero: they are what is left of the check.

use softrnic_wire::icrc;

/// Polynomials are reflected, as in the CRC itself: the top bit is x⁰.
const ONE: u32 = 1 << 31;
const POLYNOMIAL: u32 = 0xedb8_8320;
/// The polynomial is x times this, plus 1.
const INVERSE_OF_X: u32 = POLYNOMIAL << 1 | 1;
const ID_OFFSET: usize = 4;

fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    for degree in 0..32 {
        product ^= b * (a >> (31 - degree) & 1);
        b = b >> 1 ^ (POLYNOMIAL * (b & 1));
    }
    product
}

fn power(base: u32, exponent: usize) -> u32 {
    (0..usize::BITS - exponent.leading_zeros()).rev().fold(ONE, |result, bit| {
        let square = multiply(result, result);
        if exponent >> bit & 1 == 1 { multiply(square, base) } else { square }
    })
}

/// Remembers the factor for the last length, since packets come in runs of one size.
#[derive(Default)]
pub(super) struct Solver {
    len: usize,
    factor: u32,
}

impl Solver {
    /// The bits to flip in the ID of an IPv4 packet so that its ICRC holds; `None` if no ID does.
    pub(super) fn correction(&mut self, packet: &[u8]) -> Option<u16> {
        let difference = icrc::compute(packet)? ^ u32::from_le_bytes(*packet.last_chunk()?);
        if difference == 0 {
            return Some(0);
        }
        if self.len != packet.len() {
            self.len = packet.len();
            self.factor = power(INVERSE_OF_X, 8 * (self.len - icrc::LEN - ID_OFFSET));
        }
        match multiply(difference, self.factor).to_le_bytes() {
            [high, low, 0, 0] => Some(u16::from_be_bytes([high, low])),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use softrnic_wire::envelope::Envelope;

    use super::*;
    use crate::system::wire::train::tests::{envelope, packet};

    fn with_id_zero(id: u16, body_len: usize) -> Vec<u8> {
        let sent = envelope("10.0.0.1", id);
        let mut packet = packet(sent, 0x5000, body_len);
        Envelope { ip_id: 0, ..sent }.emit(&mut packet);
        packet
    }

    #[test]
    fn any_id_is_recovered_at_any_length() {
        let mut solver = Solver::default();
        for body_len in [16, 20, 1040, 4112] {
            for id in [0, 1, 0x0100, 0x8000, 0x1234, 0xffff] {
                assert_eq!(solver.correction(&with_id_zero(id, body_len)), Some(id));
            }
        }
    }

    #[test]
    fn no_flipped_bit_of_a_full_packet_passes_for_an_id() {
        let mut solver = Solver::default();
        let mut packet = with_id_zero(0x1234, 4112);
        for bit in 8 * 40..8 * packet.len() {
            packet[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(solver.correction(&packet), None, "bit {bit}");
            packet[bit / 8] ^= 1 << (bit % 8);
        }
    }
}
