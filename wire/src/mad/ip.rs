//! How IP addresses and ports travel in the connection manager's requests.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::layout::layout;
use crate::Malformed;

/// How much of a request's private data the addressing header takes.
pub const IP_HEADER_LEN: usize = 36;

/// A service ID that stands for a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service {
    /// 0x100 plus an IP protocol number.
    pub space: u16,
    pub port: u16,
}

impl Service {
    /// `None` for an ID outside the range of IP ports.
    pub fn from_id(id: u64) -> Option<Self> {
        (id >> 24 == 1).then_some(Self { space: (id >> 16) as u16, port: id as u16 })
    }

    pub fn id(self) -> u64 {
        u64::from(self.space) << 16 | u64::from(self.port)
    }
}

layout! {
    View[IP_HEADER_LEN] {
        version: u8 = (0, 0, 8),
        ip_version: u8 = (1, 0, 4),
        source_port: u16 = (2, 0, 16),
        source: [u8; 16] = (4, 0, 128),
        destination: [u8; 16] = (20, 0, 128),
    }
}

/// The start of a request's private data. Both addresses are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    pub source: SocketAddr,
    /// Its port is in the service ID.
    pub destination: IpAddr,
}

impl IpHeader {
    /// Splits a request's private data into the header and the program's own bytes.
    pub fn parse(private_data: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let (bytes, rest) =
            private_data.split_first_chunk().ok_or(Malformed::Truncated("IP addressing header"))?;
        let view = View::from_bytes(bytes);
        if view.version != 0 {
            return Err(Malformed::Field("IP addressing header's version", view.version.into()));
        }
        let address: fn([u8; 16]) -> IpAddr = match view.ip_version {
            4 => |[.., a, b, c, d]| Ipv4Addr::new(a, b, c, d).into(),
            6 => |bytes| Ipv6Addr::from(bytes).into(),
            other => return Err(Malformed::Field("IP version", other.into())),
        };
        let source = SocketAddr::new(address(view.source), view.source_port);
        Ok((Self { source, destination: address(view.destination) }, rest))
    }

    pub fn to_bytes(&self) -> [u8; IP_HEADER_LEN] {
        let octets = |address| match address {
            IpAddr::V4(v4) => v4.to_ipv6_compatible().octets(),
            IpAddr::V6(v6) => v6.octets(),
        };
        let view = View {
            version: 0,
            ip_version: if self.destination.is_ipv4() { 4 } else { 6 },
            source_port: self.source.port(),
            source: octets(self.source.ip()),
            destination: octets(self.destination),
        };
        view.to_bytes()
    }
}
