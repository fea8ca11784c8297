//! The two hosts of a pair, and the link between them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::namespace::{self, Namespace};
use super::routing::{Routing, VethEnd};

pub(super) const INTERFACE: &str = "eth0";
/// From room for RoCE's smallest path MTU to the most that a veth takes.
pub(super) const MTUS: RangeInclusive<i64> = 576..=65535;

const IPV6_MIN_MTU: u32 = 1280;
const LOOPBACK: u32 = 1;
const SETTLING_LIMIT: Duration = Duration::from_secs(30);

/// The server or the client: the last number of each of its addresses.
#[derive(Clone, Copy)]
struct Station(u8);

impl Station {
    /// The kernel reports a carrier up to a second late if both ends have the same index, and
    /// fallback tunnels may have the low ones.
    fn index(self) -> u32 {
        100 + u32::from(self.0)
    }

    fn end(self, mtu: u32) -> VethEnd<'static> {
        VethEnd { name: INTERFACE, index: self.index(), mac: [2, 0, 10, 77, 0, self.0], mtu }
    }

    /// Its unique local address, and the link-local one that follows from its MAC.
    fn ipv6(self) -> [Ipv6Addr; 2] {
        let last = self.0.into();
        [[0xfd77, 0, 0, 0, 0, 0, 0, last].into(), [0xfe80, 0, 0, 0, 0, 0x0aff, 0xfe4d, last].into()]
    }

    /// Waits for the carrier, and makes every address usable at once.
    fn configure(self, routing: &mut Routing, mtu: u32) -> Result<()> {
        settle("a carrier", || Ok(routing.is_running(self.index())?))?;
        routing.add_address(self.index(), Ipv4Addr::new(10, 77, 0, self.0).into(), 24)?;
        routing.add_route(self.index(), Ipv4Addr::new(224, 0, 0, 0), 4)?;
        let switch = format!("/proc/sys/net/ipv6/conf/{INTERFACE}/disable_ipv6");
        if mtu < IPV6_MIN_MTU || !std::fs::read(switch).is_ok_and(|off| off.starts_with(b"0")) {
            return Ok(());
        }
        for address in self.ipv6() {
            routing.add_address(self.index(), IpAddr::V6(address), 64)?;
            // A worker of the kernel adds the local route, after joining the address's groups.
            let route = format!("{:032x} 80 ", address.to_bits());
            let routes = || std::fs::read_to_string("/proc/self/net/ipv6_route");
            settle("its IPv6 addresses", || Ok(routes()?.contains(&route)))?;
        }
        Ok(())
    }
}

/// Makes the server's host and the client's.
pub(super) fn build(mtu: u32) -> Result<[Namespace; 2]> {
    namespace::gain_privilege()?;
    let hosts = [Namespace::create()?, Namespace::create()?];
    let stations = [Station(1), Station(2)];
    Routing::open()?
        .add_veth(&stations[1].end(mtu), &stations[0].end(mtu), hosts[0].as_fd())
        .context("cannot make a veth pair (is the kernel's veth module there?)")?;
    let at_each_end = |step: &dyn Fn(Station, &mut Routing) -> Result<()>| {
        hosts.iter().zip(stations).try_for_each(|(host, station)| {
            host.enter()?;
            step(station, &mut Routing::open()?).context(format!("cannot set up {INTERFACE}"))
        })
    };
    at_each_end(&|station, routing| {
        // The kernel's own link-local address would be tentative for a second or two. This is
        // refused only where there is no IPv6.
        let _ = routing.forgo_link_local(station.index());
        routing.set_up(LOOPBACK)?;
        Ok(routing.set_up(station.index())?)
    })?;
    at_each_end(&|station, routing| station.configure(routing, mtu))?;
    Ok(hosts)
}

fn settle(what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !done()? {
        ensure!(start.elapsed() < SETTLING_LIMIT, "it did not get {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
