//! The attributes of the performance class. Each fills a datagram's data, whose first 40 bytes
//! this class reserves.

use super::DATA_LEN;
use super::layout::layout;

/// The version of the class.
pub const CLASS_VERSION: u8 = 1;

layout! {
    /// What the performance agent can do.
    pub ClassPortInfo[DATA_LEN] {
        base_version: u8 = (40, 0, 8),
        class_version: u8 = (41, 0, 8),
        capabilities: u16 = (42, 0, 16),
        /// The longest that an answer takes: 4.096 µs times two to this power.
        response_time: u8 = (47, 3, 5),
    }

    /// The counters that every port has. They stop at their largest value.
    pub PortCounters[DATA_LEN] {
        port: u8 = (41, 0, 8),
        counter_select: u16 = (42, 0, 16),
        receive_errors: u16 = (48, 0, 16),
        send_discards: u16 = (54, 0, 16),
        /// In units of four bytes.
        words_sent: u32 = (64, 0, 32),
        words_received: u32 = (68, 0, 32),
        packets_sent: u32 = (72, 0, 32),
        packets_received: u32 = (76, 0, 32),
    }

    /// The traffic counters in 64 bits.
    pub PortCountersExtended[DATA_LEN] {
        port: u8 = (41, 0, 8),
        counter_select: u16 = (42, 0, 16),
        /// In units of four bytes.
        words_sent: u64 = (48, 0, 64),
        words_received: u64 = (56, 0, 64),
        packets_sent: u64 = (64, 0, 64),
        packets_received: u64 = (72, 0, 64),
    }
}

impl ClassPortInfo {
    pub const ATTRIBUTE: u16 = 0x0001;
    /// The capability of [`PortCountersExtended`] without its unicast and multicast counters.
    pub const EXTENDED_WIDTH_NO_IETF: u16 = 1 << 10;
}

impl PortCounters {
    pub const ATTRIBUTE: u16 = 0x0012;
}

impl PortCountersExtended {
    pub const ATTRIBUTE: u16 = 0x001d;
}
