//! The extended transport headers that follow the BTH.

use std::time::Duration;

use crate::{Key, Malformed, Qpn};

/// The datagram header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deth {
    pub qkey: u32,
    pub source_qp: Qpn,
}

/// The RDMA header: the remote memory of a Write, Read or flush.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    pub address: u64,
    pub rkey: Key,
    pub length: u32,
}

/// The header of an atomic request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicEth {
    pub address: u64,
    pub rkey: Key,
    pub swap_or_add: u64,
    pub compare: u64,
}

/// The header of a flush request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Feth {
    /// 0 for the RETH's range, 1 for the whole region.
    pub selectivity: u8,
    /// Bit 0 for global visibility, bit 1 for persistence.
    pub placement: u8,
}

/// The acknowledgement header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    /// How many messages the responder has completed, modulo 2²⁴.
    pub msn: u32,
}

/// What an acknowledgement says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    Ack {
        credits: u8,
    },
    /// Receiver not ready; see [`rnr_delay`].
    RnrNak {
        timer: u8,
    },
    Nak(Nak),
}

/// Why a responder refuses a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
}

impl Syndrome {
    /// An ACK from a responder that does not advertise its receive credits.
    pub const ACK: Self = Self::Ack { credits: 0x1f };

    pub(super) fn from_byte(byte: u8) -> Result<Self, Malformed> {
        Ok(match (byte >> 5, byte & 0x1f) {
            (0, credits) => Self::Ack { credits },
            (1, timer) => Self::RnrNak { timer },
            (3, 0) => Self::Nak(Nak::Sequence),
            (3, 1) => Self::Nak(Nak::InvalidRequest),
            (3, 2) => Self::Nak(Nak::RemoteAccess),
            (3, 3) => Self::Nak(Nak::RemoteOperation),
            _ => return Err(Malformed::Field("AETH syndrome", byte.into())),
        })
    }

    /// The value on the wire.
    pub fn byte(self) -> u8 {
        match self {
            Self::Ack { credits } => credits & 0x1f,
            Self::RnrNak { timer } => 0x20 | timer & 0x1f,
            Self::Nak(nak) => 0x60 | nak as u8,
        }
    }
}

/// How long an RNR NAK with this 5-bit timer code asks the requester to wait.
pub fn rnr_delay(timer: u8) -> Duration {
    // In steps of 10 µs the codes run 1, 2, 3, 4, 6, 8, 12, …, and code 0 comes after 31.
    let steps = match timer & 0x1f {
        0 => 1 << 16,
        1 => 1,
        even if even % 2 == 0 => 1 << (even / 2),
        odd => 3 << (odd / 2 - 1),
    };
    Duration::from_micros(10 * steps)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_delays_are_those_of_the_specification() {
        let micros = [
            655_360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920, 2560,
            3840, 5120, 7680, 10_240, 15_360, 20_480, 30_720, 40_960, 61_440, 81_920, 122_880,
            163_840, 245_760, 327_680, 491_520,
        ];
        for (code, micros) in (0..).zip(micros) {
            assert_eq!(rnr_delay(code), Duration::from_micros(micros), "code {code}");
        }
    }
}
