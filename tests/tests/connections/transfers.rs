//! Connections with queue pairs and data.

use std::net::SocketAddr;

use softrnic::{Device, QpOptions, Request};

use crate::bench::{MOMENT, PORT, Process, faults, pair, pair_with};

fn safe(process: &Process) -> Device {
    let fabric = process.fabric.clone();
    Device::new(process.context.clone()).with_virtual_time(move |span| fabric.run_for(span))
}

/// Makes a connection, checks a Write over it and ends it, with no time for any repetition.
fn connect_and_write(server: &Process, client: &Process, address: SocketAddr) {
    let (server, client) = (safe(server), safe(client));
    let [passive, active] = [&server, &client]
        .map(|side| side.alloc_pd().unwrap().create_qp(&QpOptions::default()).unwrap());
    let listener = server.listen(address).unwrap();
    active.start_connect(address, b"", MOMENT).unwrap();
    listener.wait(MOMENT).unwrap().accept(&passive, b"").unwrap();
    active.wait_connected(MOMENT).unwrap();

    let data: Vec<u8> = (0..10_000).map(|index| (index % 251) as u8).collect();
    let target = passive.pd().region(data.len()).unwrap();
    active.run(Request::write(&active.pd().region_from(&data).unwrap(), target.remote(0))).unwrap();
    passive.wait_connected(MOMENT).unwrap();
    assert_eq!(target.to_vec().unwrap(), data);

    active.disconnect().unwrap();
    passive.wait_disconnected(MOMENT).unwrap();
    active.wait_disconnected(MOMENT).unwrap();
}

#[test]
fn data_flows_between_hosts_processes_and_within_one_over_ipv4_and_ipv6() {
    let (server, remote) = pair();
    for client in [&remote, &server.neighbour(), &server] {
        connect_and_write(&server, client, server.address());
        connect_and_write(&server, client, (server.host.ipv6, PORT).into());
    }
}

#[test]
fn data_that_arrives_before_the_confirmation_establishes_the_connection() {
    let (server, client) = pair_with(1, &faults(&[]), &faults(&["drop,dir=out,opcode=cm,nth=2"]));
    connect_and_write(&server, &client, server.address());
}
