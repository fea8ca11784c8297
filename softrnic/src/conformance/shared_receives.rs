//! Shared receive queues.

use libc::{EBUSY, EINVAL, ENOMEM};

use super::check::*;
use super::rig::*;
use crate::{
    EventKind, Features, QpAttr, QpOptions, QpState, QueuePair, Request, SharedReceiveQueue,
    Status, Subject,
};

cases![
    queue_pairs_take_receives_in_order,
    interleaved_messages_keep_their_buffers,
    buffers_belong_to_the_shared_queues_domain,
    an_empty_queue_is_not_ready,
    limits_are_enforced,
    a_user_has_no_receive_queue_of_its_own,
    the_limit_event_comes_once,
    resizing_keeps_the_receives,
    last_wqe_is_reached_exactly_once,
    a_queue_in_use_is_busy,
];

pub(super) fn shared(rig: &Rig, depth: u32) -> Checked<SharedReceiveQueue> {
    need(rig.limits.max_srq > 0, "shared receive queues")?;
    Ok(rig.pd.create_srq(depth, 2)?)
}

fn pair_on(rig: &Rig, srq: &SharedReceiveQueue) -> Checked<(QueuePair, QueuePair)> {
    rig.pair_of(&QpOptions::default(), &QpOptions::default().srq(srq))
}

/// Sends an empty message, and gives the number of the receive that took it.
#[track_caller]
fn take((a, b): &(QueuePair, QueuePair)) -> Checked<u64> {
    run(a, Request::send([]))?;
    Ok(received(b)?.wr_id)
}

fn queue_pairs_take_receives_in_order(rig: &Rig) -> Checked {
    let srq = shared(rig, 8)?;
    let pairs = [pair_on(rig, &srq)?, pair_on(rig, &srq)?, pair_on(rig, &srq)?];
    let inbox = rig.blank(6 * 8)?;
    (0..6).try_for_each(|n| srq.post_recv(n as u64, inbox.slice(n * 8..n * 8 + 8)))?;
    for (id, (a, b)) in (0..6u64).zip(pairs.iter().cycle()) {
        run(a, Request::send_inline(&id.to_ne_bytes()))?;
        let arrival = received(b)?;
        ensure_eq!((arrival.wr_id, arrival.qpn), (id, b.qpn()));
    }
    holds(&inbox, 0, &Vec::from_iter((0..6).flat_map(u64::to_ne_bytes)))
}

fn interleaved_messages_keep_their_buffers(rig: &Rig) -> Checked {
    const ROOM: usize = 300_000;
    let srq = shared(rig, 4)?;
    let pairs = [pair_on(rig, &srq)?, pair_on(rig, &srq)?];
    let inboxes = [rig.blank(ROOM)?, rig.blank(ROOM)?];
    (0..).zip(&inboxes).try_for_each(|(id, inbox)| srq.post_recv(id, inbox))?;
    let messages = [rig.filled(ROOM)?, rig.filled(ROOM / 2)?];
    for ((a, _), (source, _)) in pairs.iter().zip(&messages) {
        a.post(Request::send(source))?;
    }
    for ((_, b), (_, data)) in pairs.iter().zip(&messages) {
        let id = received(b)?.wr_id;
        ensure!(id < 2, "receive {id} was never posted");
        holds(&inboxes[id as usize], 0, data)?;
    }
    Ok(())
}

fn buffers_belong_to_the_shared_queues_domain(rig: &Rig) -> Checked {
    shared(rig, 1)?;
    let pd = rig.device.alloc_pd()?;
    let (srq, inbox) = (pd.create_srq(1, 1)?, pd.region(5)?);
    let (a, b) = pair_on(rig, &srq)?;
    srq.post_recv(0, &inbox)?;
    run(&a, Request::send_inline(b"hello"))?;
    received(&b)?;
    holds(&inbox, 0, b"hello")
}

fn an_empty_queue_is_not_ready(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let srq = shared(rig, 4)?;
    let (a, b) = pair_on(rig, &srq)?;
    a.post(Request::send([]))?;
    nothing(a.send_cq().wait(QUIET))?;
    srq.post_recv(0, [])?;
    sent(&a)?;
    received(&b).map(drop)
}

fn limits_are_enforced(rig: &Rig) -> Checked {
    let (srq, inbox) = (shared(rig, 5)?, rig.blank(8)?);
    refused(rig.pd.create_srq(rig.limits.max_srq_wr + 1, 1), EINVAL)?;
    refused(rig.pd.create_srq(1, rig.limits.max_srq_sge * 4), EINVAL)?;
    let attr = srq.query()?;
    ensure!(attr.max_wr >= 5 && attr.max_sge >= 2 && attr.limit == 0, "it is {attr:?}");
    refused(srq.arm(attr.max_wr + 2), EINVAL)?;
    refused(srq.post_recv(0, vec![inbox.slice(..); attr.max_sge as usize + 1]), EINVAL)?;
    (0..attr.max_wr).try_for_each(|id| srq.post_recv(id.into(), []))?;
    refused(srq.post_recv(0, []), ENOMEM)
}

fn a_user_has_no_receive_queue_of_its_own(rig: &Rig) -> Checked {
    let (_a, b) = pair_on(rig, &shared(rig, 4)?)?;
    ensure!(b.post_recv(0, []).is_err(), "the receive was accepted");
    Ok(())
}

fn the_limit_event_comes_once(rig: &Rig) -> Checked {
    let srq = shared(rig, 8)?;
    let pair = pair_on(rig, &srq)?;
    (0..6).try_for_each(|id| srq.post_recv(id, []))?;
    srq.arm(4)?;
    ensure_eq!(srq.query()?.limit, 4);
    take(&pair)?;
    take(&pair)?;
    rig.no_event(EventKind::SrqLimitReached)?;
    take(&pair)?;
    rig.event(EventKind::SrqLimitReached, Subject::Srq(srq.handle()))?;
    ensure_eq!(srq.query()?.limit, 0);
    take(&pair)?;
    rig.no_event(EventKind::SrqLimitReached)
}

fn resizing_keeps_the_receives(rig: &Rig) -> Checked {
    rig.need(Features::SRQ_RESIZE)?;
    let srq = shared(rig, 4)?;
    let pair = pair_on(rig, &srq)?;
    (0..4).try_for_each(|id| srq.post_recv(id, []))?;
    ensure_eq!([take(&pair)?, take(&pair)?], [0, 1]);
    (4..6).try_for_each(|id| srq.post_recv(id, []))?;
    refused(srq.resize(1), EINVAL)?;
    refused(srq.resize(rig.limits.max_srq_wr + 1), EINVAL)?;
    srq.resize(20)?;
    ensure!(srq.query()?.max_wr >= 20, "it is {:?}", srq.query()?);
    (6..22).try_for_each(|id| srq.post_recv(id, []))?;
    for id in 2..22 {
        ensure_eq!(take(&pair)?, id);
    }
    Ok(())
}

fn last_wqe_is_reached_exactly_once(rig: &Rig) -> Checked {
    let srq = shared(rig, 4)?;
    let (failing, other) = (pair_on(rig, &srq)?, pair_on(rig, &srq)?);
    (0..3).try_for_each(|id| srq.post_recv(id, []))?;
    failing.1.modify(&QpAttr::to(QpState::Error))?;
    rig.event(EventKind::LastWqeReached, Subject::Qp(failing.1.qpn()))?;
    failing.1.modify(&QpAttr::to(QpState::Error))?;
    rig.no_event(EventKind::LastWqeReached)?;
    nothing(failing.1.recv_cq().wait(QUIET))?;
    ensure_eq!(take(&other)?, 0);

    // Likewise when the device finds the error.
    rig.rejected(&other.0, Request::send_inline(b"too long"), Status::RemoteInvalidRequest)?;
    rig.event(EventKind::LastWqeReached, Subject::Qp(other.1.qpn()))?;
    complete_in_order(other.1.recv_cq(), [1], Status::LocalLength)?;
    rig.no_event(EventKind::LastWqeReached)?;
    ensure_eq!(take(&pair_on(rig, &srq)?)?, 2);
    Ok(())
}

fn a_queue_in_use_is_busy(rig: &Rig) -> Checked {
    let srq = shared(rig, 1)?;
    let qp = rig.pd.create_qp(&QpOptions::default().srq(&srq))?;
    refused(rig.verbs().destroy_srq(srq.handle()), EBUSY)?;
    drop(qp);
    Ok(rig.verbs().destroy_srq(srq.handle())?)
}
