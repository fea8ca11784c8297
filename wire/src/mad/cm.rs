//! The connection manager's messages. "Local" is the sender's, and "remote" the receiver's.
//!
//! Times are exponents: see [`timeout`]. Alternate paths and reliable datagrams are left out.

use std::time::Duration;

use super::layout::layout;
use super::{DATA_LEN, Mad, class, method};
use crate::{Gid, Malformed, Psn, Qpn};

/// The version of the class.
pub const CLASS_VERSION: u8 = 2;
/// The LID of a port that has none.
pub const PERMISSIVE_LID: u16 = 0xffff;
/// [`Req::service_type`] of a reliable connection.
pub const RELIABLE: u8 = 0;

/// 4.096 µs times two to the power `exponent`, of which five bits count.
pub fn timeout(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << (exponent & 31))
}

/// Which message an [`Mra`] or a [`Rej`] is about.
pub mod about {
    pub const REQ: u8 = 0;
    pub const REP: u8 = 1;
    pub const OTHER: u8 = 2;
}

/// The values of [`Rej::reason`].
pub mod reason {
    pub const NO_RESOURCES: u16 = 3;
    pub const TIMEOUT: u16 = 4;
    pub const INVALID_COMMUNICATION_ID: u16 = 6;
    pub const INVALID_SERVICE_ID: u16 = 8;
    pub const INVALID_TRANSPORT_TYPE: u16 = 9;
    pub const STALE_CONNECTION: u16 = 10;
    pub const INVALID_GID: u16 = 12;
    pub const INVALID_MTU: u16 = 26;
    pub const CONSUMER: u16 = 28;

    /// The reason in words.
    pub fn text(reason: u16) -> &'static str {
        match reason {
            1 => "no queue pair is available",
            NO_RESOURCES => "no resources are available",
            TIMEOUT => "the sender gave up waiting",
            5 => "the request is not supported",
            INVALID_COMMUNICATION_ID => "the communication ID is not known",
            7 => "the communication instance is not valid",
            INVALID_SERVICE_ID => "nobody listens on that address and port",
            INVALID_TRANSPORT_TYPE => "the transport service is not supported",
            STALE_CONNECTION => "the queue pair is still part of an earlier connection",
            INVALID_GID => "the GID is not the port's",
            13..=17 => "the primary path is not acceptable",
            18..=23 => "the alternate path is not acceptable",
            24 | 25 => "the request is redirected",
            INVALID_MTU => "the path MTU is not supported",
            27 => "there are too few responder resources",
            CONSUMER => "the program refused",
            29 => "the RNR retry count is not acceptable",
            30 => "the communication ID is a duplicate",
            31 => "the class version is not supported",
            _ => "an unknown reason",
        }
    }
}

/// The values of [`SidrRep::status`].
pub mod lookup {
    pub const FOUND: u8 = 0;
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECTED: u8 = 2;
    pub const NO_QP: u8 = 3;

    /// The status in words.
    pub fn text(status: u8) -> &'static str {
        match status {
            FOUND => "found",
            UNSUPPORTED => "nobody listens on that address and port",
            REJECTED => "the program refused",
            NO_QP => "no queue pair is available",
            4 => "the request is redirected",
            5 => "the class version is not supported",
            _ => "an unknown status",
        }
    }
}

layout! {
    /// Asks for a connection.
    pub Req[DATA_LEN] {
        local_id: u32 = (0, 0, 32),
        service_id: u64 = (8, 0, 64),
        guid: u64 = (16, 0, 64),
        qkey: u32 = (28, 0, 32),
        qpn: Qpn = (32, 0, 24),
        responder_resources: u8 = (35, 0, 8),
        initiator_depth: u8 = (39, 0, 8),
        /// How long the sender waits for the receiver's messages.
        remote_response_timeout: u8 = (43, 0, 5),
        service_type: u8 = (43, 5, 2),
        flow_control: bool = (43, 7, 1),
        /// The PSN that the sender expects first.
        starting_psn: Psn = (44, 0, 24),
        /// How long the receiver should wait for the sender's messages.
        local_response_timeout: u8 = (47, 0, 5),
        retry_count: u8 = (47, 5, 3),
        pkey: u16 = (48, 0, 16),
        /// 1 for 256 bytes, up to 5 for 4096.
        mtu: u8 = (50, 0, 4),
        rnr_retry_count: u8 = (50, 5, 3),
        max_cm_retries: u8 = (51, 0, 4),
        srq: bool = (51, 4, 1),
        extended_type: u8 = (51, 5, 3),
        local_lid: u16 = (52, 0, 16),
        remote_lid: u16 = (54, 0, 16),
        local_gid: Gid = (56, 0, 128),
        remote_gid: Gid = (72, 0, 128),
        flow_label: u32 = (88, 0, 20),
        packet_rate: u8 = (91, 2, 6),
        traffic_class: u8 = (92, 0, 8),
        hop_limit: u8 = (93, 0, 8),
        service_level: u8 = (94, 0, 4),
        subnet_local: bool = (94, 4, 1),
        ack_timeout: u8 = (95, 0, 5),
        private_data: [u8; 92] = (140, 0, 736),
    }

    /// Says that a message has arrived, and that the answer will take longer.
    pub Mra[DATA_LEN] {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        about: u8 = (8, 0, 2),
        service_timeout: u8 = (9, 0, 5),
        private_data: [u8; 222] = (10, 0, 1776),
    }

    /// Refuses a connection, or withdraws the request for one.
    pub Rej[DATA_LEN] {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        about: u8 = (8, 0, 2),
        info_len: u8 = (9, 0, 7),
        reason: u16 = (10, 0, 16),
        /// The reason defines this. After a timeout it is the sender's GUID.
        info: [u8; 72] = (12, 0, 576),
        private_data: [u8; 148] = (84, 0, 1184),
    }

    /// Accepts a connection.
    pub Rep[DATA_LEN] {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        qkey: u32 = (8, 0, 32),
        qpn: Qpn = (12, 0, 24),
        /// The PSN that the sender expects first.
        starting_psn: Psn = (20, 0, 24),
        responder_resources: u8 = (24, 0, 8),
        initiator_depth: u8 = (25, 0, 8),
        target_ack_delay: u8 = (26, 0, 5),
        failover: u8 = (26, 5, 2),
        flow_control: bool = (26, 7, 1),
        rnr_retry_count: u8 = (27, 0, 3),
        srq: bool = (27, 3, 1),
        guid: u64 = (28, 0, 64),
        private_data: [u8; 196] = (36, 0, 1568),
    }

    /// Confirms a connection: ready to use.
    pub Rtu[DATA_LEN] {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        private_data: [u8; 224] = (8, 0, 1792),
    }

    /// Asks to end a connection.
    pub Dreq[DATA_LEN] {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        remote_qpn: Qpn = (8, 0, 24),
        private_data: [u8; 220] = (12, 0, 1760),
    }

    /// Confirms the end of a connection.
    pub Drep[DATA_LEN] {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        private_data: [u8; 224] = (8, 0, 1792),
    }

    /// Asks for the queue pair of a datagram service.
    pub SidrReq[DATA_LEN] {
        request_id: u32 = (0, 0, 32),
        pkey: u16 = (4, 0, 16),
        service_id: u64 = (8, 0, 64),
        private_data: [u8; 216] = (16, 0, 1728),
    }

    /// Names the queue pair of a datagram service, or refuses to.
    pub SidrRep[DATA_LEN] {
        request_id: u32 = (0, 0, 32),
        status: u8 = (4, 0, 8),
        info_len: u8 = (5, 0, 8),
        qpn: Qpn = (8, 0, 24),
        service_id: u64 = (12, 0, 64),
        qkey: u32 = (20, 0, 32),
        info: [u8; 72] = (24, 0, 576),
        private_data: [u8; 136] = (96, 0, 1088),
    }
}

macro_rules! messages {
    ($($name:ident = $attribute:literal, $text:literal;)*) => {
        /// Any of the messages.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Message {
            $($name($name),)*
        }

        impl Message {
            /// Reads the data of a datagram of the connection manager's class.
            pub fn parse(mad: &Mad) -> Result<Self, Malformed> {
                if mad.class_version != CLASS_VERSION {
                    return Err(Malformed::Field("CM class version", mad.class_version.into()));
                }
                match mad.attribute {
                    $($attribute => Ok(Self::$name($name::from_bytes(&mad.data))),)*
                    other => Err(Malformed::Field("CM attribute", other.into())),
                }
            }

            /// The datagram that carries the message.
            pub fn to_mad(&self, transaction: u64) -> Mad {
                let (attribute, data) = match self {
                    $(Self::$name(message) => ($attribute, message.to_bytes()),)*
                };
                let header = Mad::new(class::CONNECTION, CLASS_VERSION, method::SEND, attribute);
                Mad { transaction, data, ..header }
            }

            /// The specification's name for the message.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $text,)*
                }
            }
        }

        $(impl From<$name> for Message {
            fn from(message: $name) -> Self {
                Self::$name(message)
            }
        })*
    };
}

messages! {
    Req = 0x10, "REQ";
    Mra = 0x11, "MRA";
    Rej = 0x12, "REJ";
    Rep = 0x13, "REP";
    Rtu = 0x14, "RTU";
    Dreq = 0x15, "DREQ";
    Drep = 0x16, "DREP";
    SidrReq = 0x17, "SIDR_REQ";
    SidrRep = 0x18, "SIDR_REP";
}
