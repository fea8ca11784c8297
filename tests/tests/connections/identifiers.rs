//! Channels, backlogs and the order of calls.

use std::os::fd::RawFd;
use std::time::Duration;

use softrnic_verbs::cm::CmEventKind::*;
use softrnic_verbs::cm::CmOption;
use softrnic_verbs::cm::PortSpace::Tcp;
use softrnic_verbs::{CmId, QpState};

use crate::bench::{MOMENT, errno, pair, param};

fn is_readable(fd: RawFd) -> bool {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one live entry.
    unsafe { libc::poll(&mut entry, 1, 0) == 1 }
}

#[test]
fn a_channel_is_readable_exactly_while_events_wait() {
    let (server, client) = pair();
    let (cm, fd, id) = (client.cm(), client.channel.fd, client.id(Tcp));
    assert!(!is_readable(fd));
    cm.resolve_address(id, None, server.address(), MOMENT).unwrap();
    cm.resolve_route(id, MOMENT).unwrap();
    client.expect(AddressResolved);
    assert!(is_readable(fd));
    cm.destroy_id(id).unwrap();
    assert!(!is_readable(fd));
    assert_eq!(client.poll(), None);
}

#[test]
fn a_listener_migrates_with_its_waiting_requests_in_order() {
    let (server, client) = pair();
    let listener = server.listen();
    let asked = [1, 2].map(|qpn| client.ask(server.address(), qpn));
    client.cm().destroy_id(asked[0]).unwrap();
    server.fabric.run_for(MOMENT);
    let other = server.cm().create_event_channel().unwrap();
    server.cm().migrate_id(listener, other.handle).unwrap();
    assert!(is_readable(other.fd) && !is_readable(server.channel.fd));
    server.cm().destroy_event_channel(server.channel.handle).unwrap();
    let events = std::iter::from_fn(|| server.cm().next_event(other.handle).unwrap());
    let events: Vec<_> = events.map(|event| (event.kind, event.param.qpn.get())).collect();
    assert_eq!(events, [(ConnectRequest, 1), (ConnectRequest, 2), (Rejected, 0)]);
}

#[test]
fn requests_beyond_the_backlog_wait_at_their_sender() {
    let (server, client) = pair();
    server.listen_on(Tcp, server.address(), 2);
    (1..=5).for_each(|qpn| _ = client.ask(server.address(), qpn));
    for batch in [&[1, 2][..], &[3, 4], &[5], &[]] {
        server.fabric.run_for(Duration::from_secs(2));
        let fetched = std::iter::from_fn(|| server.poll()).map(|event| event.param.qpn.get());
        assert_eq!(fetched.collect::<Vec<_>>(), batch);
    }
    assert_eq!(client.poll(), None);
}

#[test]
fn no_backlog_is_longer_than_1024() {
    let (server, client) = pair();
    server.listen_on(Tcp, server.address(), u32::MAX);
    (1..=1100).for_each(|qpn| _ = client.ask(server.address(), qpn));
    server.fabric.run_for(MOMENT);
    assert_eq!(std::iter::from_fn(|| server.poll()).count(), 1024);
}

#[test]
fn a_destroyed_listener_rejects_only_the_requests_that_were_not_fetched() {
    let (server, _) = pair();
    let client = server.neighbour();
    let listener = server.listen();
    let asked = [1, 2].map(|qpn| client.ask(server.address(), qpn));
    let fetched = server.expect(ConnectRequest).id;
    server.cm().destroy_id(listener).unwrap();
    assert_eq!(client.expect(Rejected).id, asked[1]);
    // Long enough for the request to be repeated, with no listener to steer it.
    server.fabric.run_for(Duration::from_secs(5));
    server.cm().accept(fetched, &param(9, b"")).unwrap();
    client.cm().establish(client.expect(ConnectResponse).id).unwrap();
    server.expect(Established);
    client.listen();
}

#[test]
fn calls_out_of_order_are_refused_and_say_why() {
    let (server, client) = pair();
    let (cm, id, listener) = (client.cm(), client.id(Tcp), client.listen());
    assert_eq!(
        cm.connect(id, &param(1, b"")).unwrap_err().to_string(),
        "cannot connect: the identifier is not bound, and must be resolved to a route"
    );
    let asking = client.ask(server.address(), 1);
    for outcome in [
        cm.resolve_route(id, MOMENT),
        cm.accept(id, &param(1, b"")),
        cm.disconnect(id),
        cm.qp_attr(id, QpState::Init).map(drop),
        cm.set_option(id, CmOption::AckTimeout(32)),
        cm.bind(listener, client.address()),
        cm.listen(listener, 0),
        cm.reject(listener, b""),
        cm.set_option(listener, CmOption::ReuseAddress(true)),
        cm.set_option(listener, CmOption::Ipv6Only(true)),
        cm.resolve_address(listener, None, server.address(), MOMENT),
        cm.connect(asking, &param(1, b"")),
        cm.establish(asking),
        cm.qp_attr(asking, QpState::Rts).map(drop),
        cm.destroy_id(CmId(0xdead)),
    ] {
        assert_eq!(errno(outcome), libc::EINVAL);
    }
}

#[test]
fn another_context_cannot_use_a_handle() {
    let (process, _) = pair();
    let (id, other) = (process.id(Tcp), process.device.context().unwrap());
    let other = other.connection_manager().unwrap();
    assert_eq!(errno(other.destroy_id(id)), libc::EINVAL);
    assert_eq!(errno(other.next_event(process.channel.handle)), libc::EINVAL);
    let foreign = other.create_event_channel().unwrap().handle;
    assert_eq!(errno(process.cm().migrate_id(id, foreign)), libc::EINVAL);
}
