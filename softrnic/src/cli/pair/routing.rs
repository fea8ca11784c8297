//! The few requests of rtnetlink(7) that make a veth pair, so that `pair` needs no iproute2.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, BorrowedFd};

use softrnic_netdev::system::netlink::{
    CREATE, Message, Netlink, attribute, encode_address, field,
};

const IFINFOMSG_LEN: usize = 16;
const IFI_FLAGS_AT: usize = 8;
const VETH_INFO_PEER: u16 = 1;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

pub(super) struct VethEnd<'a> {
    pub(super) name: &'a str,
    pub(super) index: u32,
    pub(super) mac: [u8; 6],
    pub(super) mtu: u32,
}

impl VethEnd<'_> {
    fn describe(&self) -> Vec<u8> {
        [
            link(self.index, 0),
            attribute(libc::IFLA_IFNAME, &[self.name.as_bytes(), &[0]].concat()),
            attribute(libc::IFLA_ADDRESS, &self.mac),
            attribute(libc::IFLA_MTU, &self.mtu.to_ne_bytes()),
        ]
        .concat()
    }
}

/// A connection to the network namespace that it was opened in.
pub(super) struct Routing(Netlink);

impl Routing {
    pub(super) fn open() -> io::Result<Self> {
        Netlink::open(0).map(Self)
    }

    /// Makes `near` here, and `far` in `namespace`.
    pub(super) fn add_veth(
        &mut self,
        near: &VethEnd<'_>,
        far: &VethEnd<'_>,
        namespace: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let place = attribute(libc::IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes());
        let peer = attribute(VETH_INFO_PEER, &[far.describe(), place].concat());
        let kind = attribute(libc::IFLA_INFO_KIND, b"veth");
        let info = [kind, attribute(libc::IFLA_INFO_DATA, &peer)].concat();
        self.order((libc::RTM_NEWLINK, CREATE), &near.describe(), &[(libc::IFLA_LINKINFO, &info)])
    }

    /// Stops the kernel from giving the interface an IPv6 address of its own.
    pub(super) fn forgo_link_local(&mut self, index: u32) -> io::Result<()> {
        let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
        let ipv6 = attribute(libc::AF_INET6 as u16, &mode);
        self.order((libc::RTM_SETLINK, 0), &link(index, 0), &[(libc::IFLA_AF_SPEC, &ipv6)])
    }

    pub(super) fn set_up(&mut self, index: u32) -> io::Result<()> {
        self.order((libc::RTM_SETLINK, 0), &link(index, libc::IFF_UP), &[])
    }

    pub(super) fn is_running(&mut self, index: u32) -> io::Result<bool> {
        let flags = |reply: Message| field(reply.split::<IFINFOMSG_LEN>()?.0, IFI_FLAGS_AT);
        let replies = self.0.request((libc::RTM_GETLINK, 0), &link(index, 0), &[], flags)?;
        Ok(replies.into_iter().any(|flags| i32::from_ne_bytes(flags) & libc::IFF_RUNNING != 0))
    }

    pub(super) fn add_address(
        &mut self,
        index: u32,
        address: IpAddr,
        prefix: u8,
    ) -> io::Result<()> {
        let (family, octets) = encode_address(address);
        let ifaddrmsg = [[family, prefix, libc::IFA_F_NODAD as u8, 0], index.to_ne_bytes()];
        self.order((libc::RTM_NEWADDR, CREATE), &ifaddrmsg.concat(), &[(libc::IFA_LOCAL, &octets)])
    }

    /// Says that a network is on the interface's link.
    pub(super) fn add_route(
        &mut self,
        index: u32,
        network: Ipv4Addr,
        prefix: u8,
    ) -> io::Result<()> {
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
        let rtmsg = [[libc::AF_INET as u8, prefix, 0, 0], kind, [0; 4]].concat();
        let way = [(libc::RTA_DST, &network.octets()[..]), (libc::RTA_OIF, &index.to_ne_bytes())];
        self.order((libc::RTM_NEWROUTE, CREATE), &rtmsg, &way)
    }

    fn order(&mut self, kind: (u16, u16), fixed: &[u8], rest: &[(u16, &[u8])]) -> io::Result<()> {
        self.0.request(kind, fixed, rest, |_| None::<()>).map(drop)
    }
}

/// A `struct ifinfomsg` that turns `flags` on.
fn link(index: u32, flags: i32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), flags.to_ne_bytes()].concat()
}
