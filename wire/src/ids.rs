//! The numbers that name things on the wire.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

const MASK_24: u32 = 0x00ff_ffff;

/// A packet sequence number: 24 bits that wrap, so it has distances and no total order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// The number, below 2²⁴.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The PSN `count` packets later.
    pub const fn plus(self, count: u32) -> Self {
        Self::new(self.0.wrapping_add(count))
    }

    /// The PSN of the packet before this one.
    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// How many packets lead from `earlier` up to this one.
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK_24
    }

    /// Whether this PSN is one of the 2²³ that precede `other`.
    pub const fn is_before(self, other: Self) -> bool {
        self.since(other) >= 1 << 23
    }
}

/// A queue pair number: 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Qpn(u32);

impl Qpn {
    /// QP1, which receives management datagrams.
    pub const MANAGEMENT: Self = Self(1);
    /// The destination of every multicast datagram.
    pub const MULTICAST: Self = Self(MASK_24);

    /// Keeps the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// The number, below 2²⁴.
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// A memory key (lkey, rkey or STag): a 24-bit index above an 8-bit tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key(pub u32);

impl Key {
    /// The part that names the region or window.
    pub const fn index(self) -> u32 {
        self.0 >> 8
    }

    /// The same index with the next tag, as `ibv_inc_rkey` gives it.
    pub const fn with_next_tag(self) -> Self {
        Self(self.0 & !0xff | self.0.wrapping_add(1) & 0xff)
    }
}

/// A port's address: an IPv6 address, or an IPv4 address mapped into one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IP address that packets for this GID carry.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        })
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psn_order_holds_across_the_wrap() {
        let last = Psn::new(0xff_ffff);
        assert_eq!(last.plus(3), Psn::new(2));
        assert_eq!(Psn::new(0).previous(), last);
        assert_eq!(Psn::new(2).since(last), 3);
        assert!(last.is_before(Psn::new(2)));
        assert!(!Psn::new(2).is_before(last));
        assert!(!last.is_before(last));
    }

    #[test]
    fn a_tag_wraps_without_touching_the_index() {
        assert_eq!(Key(0x1234_56ff).with_next_tag(), Key(0x1234_5600));
    }
}
