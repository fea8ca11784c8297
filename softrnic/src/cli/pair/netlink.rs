//! The few requests of rtnetlink(7) that make a veth pair, so that `pair` needs no iproute2.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_LEN: usize = 16;
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL | libc::NLM_F_ACK;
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
pub(super) struct Routing(OwnedFd);

impl Routing {
    pub(super) fn open() -> io::Result<Self> {
        let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
        Ok(Self(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?))
    }

    /// Makes `near` here, and `far` in `namespace`.
    pub(super) fn add_veth(
        &self,
        near: &VethEnd<'_>,
        far: &VethEnd<'_>,
        namespace: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let place = attribute(libc::IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes());
        let peer = attribute(VETH_INFO_PEER, &[far.describe(), place].concat());
        let kind = attribute(libc::IFLA_INFO_KIND, b"veth");
        let info = [kind, attribute(libc::IFLA_INFO_DATA, &peer)].concat();
        let body = [near.describe(), attribute(libc::IFLA_LINKINFO, &info)];
        self.request(libc::RTM_NEWLINK, CREATE, &body).map(drop)
    }

    /// Stops the kernel from giving the interface an IPv6 address of its own.
    pub(super) fn forgo_link_local(&self, index: u32) -> io::Result<()> {
        let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
        let families = attribute(libc::IFLA_AF_SPEC, &attribute(libc::AF_INET6 as u16, &mode));
        self.request(libc::RTM_SETLINK, libc::NLM_F_ACK, &[link(index, 0), families]).map(drop)
    }

    pub(super) fn set_up(&self, index: u32) -> io::Result<()> {
        self.request(libc::RTM_SETLINK, libc::NLM_F_ACK, &[link(index, libc::IFF_UP)]).map(drop)
    }

    pub(super) fn is_running(&self, index: u32) -> io::Result<bool> {
        let reply = self.request(libc::RTM_GETLINK, 0, &[link(index, 0)])?;
        Ok(word(&reply, HEADER_LEN + 8)? & libc::IFF_RUNNING != 0)
    }

    pub(super) fn add_address(&self, index: u32, address: IpAddr, prefix: u8) -> io::Result<()> {
        let (family, flags, octets) = match address {
            IpAddr::V4(v4) => (libc::AF_INET, 0, v4.octets().to_vec()),
            IpAddr::V6(v6) => (libc::AF_INET6, libc::IFA_F_NODAD, v6.octets().to_vec()),
        };
        let ifaddrmsg = [[family as u8, prefix, flags as u8, 0], index.to_ne_bytes()].concat();
        let body = [ifaddrmsg, attribute(libc::IFA_LOCAL, &octets)];
        self.request(libc::RTM_NEWADDR, CREATE, &body).map(drop)
    }

    /// Says that a network is on the interface's link.
    pub(super) fn add_route(&self, index: u32, network: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
        let rtmsg = [[libc::AF_INET as u8, prefix, 0, 0], kind, [0; 4]].concat();
        let way = attribute(libc::RTA_OIF, &index.to_ne_bytes());
        let body = [rtmsg, attribute(libc::RTA_DST, &network.octets()), way];
        self.request(libc::RTM_NEWROUTE, CREATE, &body).map(drop)
    }

    /// Sends one message, and gives the start of the one reply.
    fn request(&self, kind: u16, flags: i32, body: &[Vec<u8>]) -> io::Result<Vec<u8>> {
        let body = body.concat();
        let length = ((HEADER_LEN + body.len()) as u32).to_ne_bytes();
        let flags = ((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes();
        let message = [&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], &body].concat();
        net::send(&self.0, &message, SendFlags::empty())?;
        let mut reply = vec![0; 256];
        let (count, _) = net::recv(&self.0, &mut reply[..], RecvFlags::empty())?;
        reply.truncate(count);
        let is_verdict = reply.get(4..6) == Some(&(libc::NLMSG_ERROR as u16).to_ne_bytes());
        match word(&reply, HEADER_LEN)? {
            error if is_verdict && error != 0 => Err(io::Error::from_raw_os_error(-error)),
            _ => Ok(reply),
        }
    }
}

/// A `struct ifinfomsg` that turns `flags` on.
fn link(index: u32, flags: i32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), flags.to_ne_bytes()].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = (4 + value.len()) as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn word(reply: &[u8], at: usize) -> io::Result<i32> {
    let bytes = reply.get(at..).and_then(<[u8]>::first_chunk);
    Ok(i32::from_ne_bytes(*bytes.ok_or(io::ErrorKind::UnexpectedEof)?))
}
