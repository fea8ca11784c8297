//! The GID table.

use std::net::{IpAddr, Ipv6Addr};

pub(super) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The link-local address that Linux derives from `mac` by default (RFC 4291, appendix A).
pub(super) fn link_local_of(mac: [u8; 6]) -> IpAddr {
    let [a, b, c, d, e, f] = mac;
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]).into()
}

/// The MAC address that a link-local `address` was derived from, if it was.
pub(super) fn mac_in(address: IpAddr) -> Option<[u8; 6]> {
    let IpAddr::V6(ipv6) = address else { return None };
    let [.., a, b, c, _, _, d, e, f] = ipv6.octets();
    Some([a ^ 2, b, c, d, e, f]).filter(|&mac| link_local_of(mac) == address)
}

/// Brings `table` up to date with the addresses that are `present`, moving none that stays.
///
/// Entry 0 is link-local, and `stand_in` if no such address is left for it. New addresses take the
/// lowest free entries, IPv4 first.
pub(super) fn update(table: &mut Vec<Option<IpAddr>>, present: &[IpAddr], stand_in: IpAddr) {
    table.resize(table.len().max(1), None);
    for entry in table.iter_mut() {
        entry.take_if(|address| !present.contains(address));
    }
    if table[0].is_none() {
        let is_unplaced = |address: &IpAddr| !table.contains(&Some(*address));
        let real = present.iter().copied().filter(is_unplaced).find(|&a| is_link_local(a));
        table[0] = real.or(Some(stand_in));
    }
    let (ipv4, ipv6): (Vec<IpAddr>, _) = present.iter().partition(|address| address.is_ipv4());
    for address in ipv4.into_iter().chain(ipv6).map(Some) {
        if !table.contains(&address) {
            match table.iter().position(Option::is_none) {
                Some(hole) => table[hole] = address,
                None => table.push(address),
            }
        }
    }
    while table.last() == Some(&None) {
        table.pop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(table: &mut Vec<Option<IpAddr>>, present: &str) -> String {
        let present: Vec<_> = present.split_whitespace().map(|a| a.parse().unwrap()).collect();
        update(table, &present, link_local_of([2, 0, 0, 0, 0, 9]));
        let names = table.iter().map(|entry| entry.map_or("-".into(), |a| a.to_string()));
        names.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn addresses_keep_their_index_and_holes_are_reused() {
        let table = &mut Vec::new();
        assert_eq!(after(table, "fd00::1 fe80::1 10.0.0.1"), "fe80::1 10.0.0.1 fd00::1");
        assert_eq!(after(table, "fd00::1 fe80::1"), "fe80::1 - fd00::1");
        assert_eq!(after(table, "fd00::2 fd00::1 fe80::1 10.0.0.2"), {
            "fe80::1 10.0.0.2 fd00::1 fd00::2"
        });
    }

    #[test]
    fn entry_zero_is_always_link_local() {
        let table = &mut Vec::new();
        assert_eq!(after(table, "10.0.0.1"), "fe80::ff:fe00:9 10.0.0.1");
        assert_eq!(after(table, "10.0.0.1 fe80::1"), "fe80::1 10.0.0.1");
        assert_eq!(after(table, ""), "fe80::ff:fe00:9");
    }
}
