//! The attribute that traps carry.

use super::DATA_LEN;
use super::layout::layout;
use crate::Gid;

layout! {
    /// The report of an event, as the data of a trap.
    pub Notice[DATA_LEN] {
        /// Whether the specification defines the event, rather than a vendor.
        generic: bool = (0, 0, 1),
        /// 0 fatal, 1 urgent, 2 security, 3 subnet management or 4 informational.
        severity: u8 = (0, 1, 7),
        /// The kind of node for a generic event, otherwise the vendor's IEEE number.
        producer: u32 = (1, 0, 24),
        /// Which event it is.
        number: u16 = (4, 0, 16),
        /// The sender's InfiniBand address; zero on Ethernet.
        issuer_lid: u16 = (6, 0, 16),
        /// For queues of notices; false in a trap.
        toggle: bool = (8, 0, 1),
        /// For queues of notices; zero in a trap.
        count: u16 = (8, 1, 15),
        /// The event defines these.
        details: [u8; 54] = (10, 0, 432),
        /// The sender's address.
        issuer: Gid = (64, 0, 128),
    }
}

impl Notice {
    /// The attribute's number in every class.
    pub const ATTRIBUTE: u16 = 0x0002;
    /// The severity of an event that needs no action.
    pub const INFORMATIONAL: u8 = 4;
}
