//! Management datagrams and the connection manager's messages.
//!
//! A datagram is the payload of a UD Send from QP1 to QP1 with the Q_Key [`QKEY`].

pub mod cm;
mod ip;
mod layout;
mod notice;
pub mod performance;
#[cfg(test)]
mod tests;

pub use ip::{IP_HEADER_LEN, IpHeader, Service};
use layout::layout;
pub use notice::Notice;

use crate::Malformed;

/// The length of every management datagram.
pub const MAD_LEN: usize = 256;
/// The length of what follows the common header.
pub const DATA_LEN: usize = 232;
/// The Q_Key of QP1.
pub const QKEY: u32 = 0x8001_0000;
/// The only version of the common header.
pub const BASE_VERSION: u8 = 1;

/// Management classes.
pub mod class {
    /// Subnet management, routed by LID. It needs QP0.
    pub const SUBNET: u8 = 0x01;
    /// Performance counters.
    pub const PERFORMANCE: u8 = 0x04;
    /// The connection manager.
    pub const CONNECTION: u8 = 0x07;
    /// The first of the classes that vendors define, in which the device sends its traps.
    pub const VENDOR: u8 = 0x09;
    /// Subnet management, routed hop by hop. It needs QP0.
    pub const SUBNET_DIRECTED: u8 = 0x81;
}

/// The methods that all classes share.
pub mod method {
    /// Reads an attribute.
    pub const GET: u8 = 0x01;
    /// Writes an attribute.
    pub const SET: u8 = 0x02;
    /// A message that needs no response.
    pub const SEND: u8 = 0x03;
    /// Reports an event, repeatedly until it is repressed.
    pub const TRAP: u8 = 0x05;
    /// Passes an event on to a subscriber.
    pub const REPORT: u8 = 0x06;
    /// The response to a trap.
    pub const TRAP_REPRESS: u8 = 0x07;
    /// The response to a Get or a Set.
    pub const GET_RESPONSE: u8 = 0x81;
    /// The bit that marks every response but [`TRAP_REPRESS`].
    pub const RESPONSE: u8 = 0x80;
}

/// The statuses that all classes share.
pub mod status {
    /// Success.
    pub const OK: u16 = 0;
    /// The base or class version is not supported.
    pub const BAD_VERSION: u16 = 0x04;
    /// The method is not supported for this attribute.
    pub const UNSUPPORTED: u16 = 0x0c;
    /// A field of the attribute, or the modifier, is not valid.
    pub const INVALID_FIELD: u16 = 0x1c;
}

layout! {
    /// A management datagram.
    pub Mad[MAD_LEN] {
        /// The version of this header: 1.
        base_version: u8 = (0, 0, 8),
        /// The management class.
        class: u8 = (1, 0, 8),
        /// The version of the class.
        class_version: u8 = (2, 0, 8),
        /// What to do with the attribute.
        method: u8 = (3, 0, 8),
        /// In a response, zero or what went wrong.
        status: u16 = (4, 0, 16),
        /// The class defines this.
        class_specific: u16 = (6, 0, 16),
        /// Pairs a response with its request.
        transaction: u64 = (8, 0, 64),
        /// What the data is.
        attribute: u16 = (16, 0, 16),
        /// Which instance of the attribute is meant.
        modifier: u32 = (20, 0, 32),
        /// All that follows the common header.
        data: [u8; DATA_LEN] = (24, 0, 8 * DATA_LEN),
    }
}

impl Mad {
    /// A datagram whose other fields are zero.
    pub fn new(class: u8, class_version: u8, method: u8, attribute: u16) -> Self {
        let base_version = BASE_VERSION;
        Self { base_version, class, class_version, method, attribute, ..Self::default() }
    }

    /// Reads the payload of a packet for QP1.
    #[doc(hidden)]
    pub fn parse(payload: &[u8]) -> Result<Self, Malformed> {
        match payload.try_into() {
            Ok(bytes) => Ok(Self::from_bytes(bytes)),
            Err(_) if payload.len() < MAD_LEN => Err(Malformed::Truncated("management datagram")),
            Err(_) => Err(Malformed::Field("management datagram's length", payload.len() as u64)),
        }
    }

    /// Whether this answers another datagram.
    pub fn is_response(&self) -> bool {
        self.method & method::RESPONSE != 0 || self.method == method::TRAP_REPRESS
    }

    /// The response to this request, so far with the request's data.
    pub fn response(&self, status: u16) -> Self {
        let method = match self.method {
            method::SET => method::GET_RESPONSE,
            method::TRAP => method::TRAP_REPRESS,
            other => other | method::RESPONSE,
        };
        Self { method, status, ..self.clone() }
    }
}
