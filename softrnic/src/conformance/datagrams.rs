//! UD queue pairs and multicast.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::{EBUSY, EINVAL};

use super::check::*;
use super::rig::*;
use crate::{
    AddressHandle, AddressVector, Features, Gid, GidType, Key, Mtu, QpAttr, QpOptions, QpState,
    QpType, Qpn, QueuePair, Request, Status, WcOpcode,
};

cases![
    every_size_arrives_after_the_grh,
    the_grh_holds_the_ip_header,
    a_wrong_q_key_is_dropped,
    a_privileged_q_key_means_the_senders_own,
    what_finds_no_receive_is_dropped,
    more_than_the_mtu_is_never_sent,
    the_receive_needs_room_for_the_grh,
    an_address_needs_a_grh_on_ethernet,
    a_send_error_leaves_the_receive_queue_working,
    multicast_reaches_each_attached_queue_pair_once,
    multicast_attachments_are_checked,
];

const GRH: usize = 40;
const QKEY: u32 = 0x1111_2222;

/// Two ready queue pairs, and the way between them.
struct Ends {
    a: QueuePair,
    b: QueuePair,
    ah: AddressHandle,
}

impl Ends {
    fn new(rig: &Rig) -> Checked<Self> {
        rig.need(Features::UD)?;
        let (a, b) = rig.pair_with(&QpOptions::new(QpType::Ud).qkey(QKEY))?;
        Ok(Self { ah: rig.pd.ah_to(&b.endpoint()?)?, a, b })
    }

    fn to_b(&self, request: Request) -> Request {
        request.to(&self.ah, self.b.qpn(), QKEY)
    }

    /// A marked datagram must be the next that `b` receives, into a receive already posted.
    #[track_caller]
    fn marker_comes_next(&self) -> Checked {
        run(&self.a, self.to_b(Request::send([]).immediate(77)))?;
        ensure_eq!(received(&self.b)?.immediate, Some(77));
        Ok(())
    }
}

fn every_size_arrives_after_the_grh(rig: &Rig) -> Checked {
    let ends = Ends::new(rig)?;
    let around = Mtu::ALL.iter().flat_map(|mtu| [mtu.bytes() - 1, mtu.bytes(), mtu.bytes() + 1]);
    for length in (0..6).chain(around).filter(|&length| length <= rig.port.active_mtu.bytes()) {
        for immediate in [None, Some(0x1234_5678)] {
            let size = length as usize;
            let ((source, data), inbox) = (rig.filled(size + 1)?, rig.blank(GRH + size + 9)?);
            // The split falls inside the GRH.
            ends.b.post_recv(0, [inbox.slice(..25), inbox.slice(25..)])?;
            let request =
                immediate.into_iter().fold(Request::send(source.slice(1..)), Request::immediate);
            ensure_eq!(run(&ends.a, ends.to_b(request))?.opcode, WcOpcode::Send);
            let arrival = received(&ends.b)?;
            ensure_eq!((arrival.byte_len, arrival.immediate), (GRH as u32 + length, immediate));
            ensure_eq!((arrival.source_qpn, arrival.has_grh), (ends.a.qpn(), true));
            inbox.write(0, &[0; GRH])?;
            holds(&inbox, GRH, &data[1..])?;
        }
    }
    Ok(())
}

fn the_grh_holds_the_ip_header(rig: &Rig) -> Checked {
    const TRAFFIC_CLASS: u8 = 0x28;
    let ends = Ends::new(rig)?;
    need(rig.port.ethernet, "RoCEv2")?;
    let gids = rig.device.gids()?;
    let first =
        |v4| gids.iter().find(|(_, e)| e.gid_type == GidType::RoceV2 && e.gid.ip().is_ipv4() == v4);
    for (index, entry) in [true, false].into_iter().filter_map(first) {
        let mut address = AddressVector::new(*index, entry.gid);
        // Linux replaces the hop limit with the route's, so that is not compared.
        address.traffic_class = TRAFFIC_CLASS;
        let (ah, inbox) = (rig.pd.create_ah(&address)?, rig.blank(GRH + 8)?);
        ends.b.post_recv(0, &inbox)?;
        run(&ends.a, Request::send_inline(&[1; 8]).to(&ah, ends.b.qpn(), QKEY))?;
        received(&ends.b)?;
        let grh = inbox.to_vec()?;
        // UDP, BTH, DETH, the data and the ICRC.
        let payload: u16 = 8 + 12 + 8 + 8 + 4;
        match entry.gid.ip() {
            IpAddr::V4(ip) => {
                let header = &grh[20..GRH];
                ensure_eq!((header[0], header[1] & !3), (0x45, TRAFFIC_CLASS));
                ensure_eq!(header[2..4], (20 + payload).to_be_bytes());
                ensure_eq!(header[9], 17);
                same_bytes(&header[12..], &[ip.octets(), ip.octets()].concat())?;
                // libibverbs tells the two versions apart by this checksum.
                let words = header.as_chunks().0.iter().map(|w| u32::from(u16::from_be_bytes(*w)));
                ensure_eq!(words.sum::<u32>() % 0xffff, 0);
            }
            IpAddr::V6(ip) => {
                ensure_eq!((grh[0] >> 4, (grh[0] << 4 | grh[1] >> 4) & !3), (6, TRAFFIC_CLASS));
                ensure_eq!(grh[4..6], payload.to_be_bytes());
                ensure_eq!(grh[6], 17);
                same_bytes(&grh[8..GRH], &[ip.octets(), ip.octets()].concat())?;
            }
        }
    }
    Ok(())
}

fn a_wrong_q_key_is_dropped(rig: &Rig) -> Checked {
    let ends = Ends::new(rig)?;
    ends.b.post_recv(0, &rig.blank(GRH)?)?;
    run(&ends.a, Request::send([]).to(&ends.ah, ends.b.qpn(), QKEY + 1))?;
    ends.marker_comes_next()
}

fn a_privileged_q_key_means_the_senders_own(rig: &Rig) -> Checked {
    let ends = Ends::new(rig)?;
    ends.b.post_recv(0, &rig.blank(GRH)?)?;
    run(&ends.a, Request::send([]).to(&ends.ah, ends.b.qpn(), 0x8000_0000))?;
    received(&ends.b).map(drop)
}

fn what_finds_no_receive_is_dropped(rig: &Rig) -> Checked {
    let ends = Ends::new(rig)?;
    run(&ends.a, ends.to_b(Request::send([])))?;
    // Once this later datagram is in, the first has been dealt with.
    ends.a.post_recv(0, &rig.blank(GRH)?)?;
    run(&ends.a, Request::send([]).to(&ends.ah, ends.a.qpn(), QKEY))?;
    received(&ends.a)?;
    nothing(ends.b.recv_cq().wait(QUIET))?;
    ends.b.post_recv(0, &rig.blank(GRH)?)?;
    ends.marker_comes_next()
}

/// The specification leaves open whether the sender is told.
fn more_than_the_mtu_is_never_sent(rig: &Rig) -> Checked {
    let ends = Ends::new(rig)?;
    let length = rig.port.active_mtu.bytes() as usize + 1;
    let ((source, _), inbox) = (rig.filled(length)?, rig.blank(GRH + length)?);
    ends.b.post_recv(0, &inbox)?;
    if ends.a.post(ends.to_b(Request::send(&source))).is_ok() {
        let status = ends.a.send_cq().wait(PATIENCE)?.status;
        ensure!(matches!(status, Status::LocalLength | Status::Success), "it ended in {status}");
    }
    nothing(ends.b.recv_cq().wait(QUIET))?;
    untouched(&inbox)
}

fn the_receive_needs_room_for_the_grh(rig: &Rig) -> Checked {
    let ends = Ends::new(rig)?;
    let ((source, _), inbox) = (rig.filled(100)?, rig.blank(GRH + 100)?);
    ends.b.post_recv(0, inbox.slice(..GRH + 99))?;
    run(&ends.a, ends.to_b(Request::send(&source)))?;
    completes(ends.b.recv_cq(), Status::LocalLength)?;
    ensure_eq!(inbox.to_vec()?[GRH + 99], 0);
    Ok(())
}

fn an_address_needs_a_grh_on_ethernet(rig: &Rig) -> Checked {
    rig.need(Features::UD)?;
    need(rig.port.ethernet, "Ethernet")?;
    let (index, entry) = rig.device.gid()?;
    let mut address = AddressVector::new(index, entry.gid);
    address.is_global = false;
    refused(rig.pd.create_ah(&address), EINVAL)?;
    (address.is_global, address.port) = (true, rig.limits.port_count + 1);
    refused(rig.pd.create_ah(&address), EINVAL)
}

fn a_send_error_leaves_the_receive_queue_working(rig: &Rig) -> Checked {
    let ends = Ends::new(rig)?;
    let (a, b, inbox) = (&ends.a, &ends.b, rig.blank(GRH)?);
    a.post_recv(0, &inbox)?;
    let bad = Request::send(inbox.slice(..).with_key(Key(0x0bad_0bad)));
    a.post_list([ends.to_b(bad), ends.to_b(Request::send([]))])?;
    completes(a.send_cq(), Status::LocalProtection)?;
    completes(a.send_cq(), Status::Flushed)?;
    ensure_eq!(a.state()?, QpState::Sqe);
    fails(a, ends.to_b(Request::send([])), Status::Flushed)?;

    run(b, Request::send([]).to(&ends.ah, a.qpn(), QKEY))?;
    received(a)?;
    a.modify(&QpAttr::to(QpState::Rts))?;
    b.post_recv(0, &inbox)?;
    ends.marker_comes_next()
}

/// A group of the device's address family and of the narrowest scope, for this `qp` alone.
fn group(rig: &Rig, qp: &QueuePair) -> Checked<Gid> {
    need(rig.limits.max_mcast_grp > 0 && rig.port.ethernet, "multicast on Ethernet")?;
    let [_, high, middle, low] = qp.qpn().get().to_be_bytes();
    Ok(Gid::from(match rig.device.address()? {
        IpAddr::V4(_) => IpAddr::from(Ipv4Addr::new(239, high, middle, low)),
        IpAddr::V6(_) => Ipv6Addr::from(0xff12 << 112 | u128::from(qp.qpn().get())).into(),
    }))
}

fn multicast_reaches_each_attached_queue_pair_once(rig: &Rig) -> Checked {
    let (ends, others) = (Ends::new(rig)?, Ends::new(rig)?);
    let group = group(rig, &ends.a)?;
    let mut address = AddressVector::new(rig.device.gid()?.0, group);
    address.hop_limit = 1;
    let (ah, (source, data)) = (rig.pd.create_ah(&address)?, rig.filled(200)?);
    let members = [&ends.b, &others.b];
    let inboxes = [rig.blank(GRH + 200)?, rig.blank(GRH + 200)?];
    for (member, inbox) in members.into_iter().zip(&inboxes) {
        member.attach(group)?;
        member.attach(group)?;
        member.post_recv(0, inbox)?;
        member.post_recv(1, inbox)?;
    }
    others.a.post_recv(0, &inboxes[0])?;
    let send = || run(&ends.a, Request::send(&source).to(&ah, Qpn::MULTICAST, QKEY));

    send()?;
    for (member, inbox) in members.into_iter().zip(&inboxes) {
        ensure_eq!(received(member)?.source_qpn, ends.a.qpn());
        same_bytes(&inbox.to_vec()?[GRH..], &data)?;
        nothing(member.recv_cq().wait(QUIET))?;
    }
    others.b.detach(group)?;
    send()?;
    received(&ends.b)?;
    nothing(others.b.recv_cq().wait(QUIET))?;
    nothing(others.a.recv_cq().wait(QUIET))
}

fn multicast_attachments_are_checked(rig: &Rig) -> Checked {
    let ends = Ends::new(rig)?;
    let group = group(rig, &ends.a)?;
    refused(ends.a.detach(group), EINVAL)?;
    refused(ends.a.attach(rig.device.gid()?.1.gid), EINVAL)?;
    refused(rig.pair()?.0.attach(group), EINVAL)?;
    ends.a.attach(group)?;
    refused(rig.verbs().destroy_qp(ends.a.qpn()), EBUSY)?;
    ends.a.detach(group)?;
    Ok(rig.verbs().destroy_qp(ends.a.qpn())?)
}
