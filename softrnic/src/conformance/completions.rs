//! Completion queues, their events and their timestamps.

use std::os::fd::AsRawFd;

use libc::EINVAL;

use super::check::*;
use super::rig::*;
use crate::{
    Completion, CompletionChannel, EventKind, Features, Notify, QpAttr, QpOptions, QpState,
    QueuePair, Request, Status, Subject,
};

cases![
    arming_gives_one_event,
    the_descriptor_is_readable_while_an_event_waits,
    solicited_arming_waits_for_a_solicited_message,
    a_failure_counts_as_solicited,
    one_channel_serves_several_queues,
    destroying_a_queue_discards_its_events,
    queue_pairs_share_a_queue,
    destroying_a_queue_pair_removes_its_completions,
    resizing_keeps_the_completions,
    an_overrun_is_reported,
    timestamps_follow_the_clock,
];

/// A pair whose second queue pair has receives posted, which complete with events on `channel`.
fn watched(rig: &Rig, channel: &CompletionChannel) -> Checked<(QueuePair, QueuePair)> {
    let options = QpOptions::default();
    let (a, b) = rig.pair_of(&options, &options.clone().recv_cq(&channel.create_cq(16)?))?;
    (0..8).try_for_each(|id| b.post_recv(id, []))?;
    Ok((a, b))
}

fn is_readable(channel: &CompletionChannel) -> bool {
    let mut entry = libc::pollfd { fd: channel.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one live entry.
    unsafe { libc::poll(&mut entry, 1, 0) == 1 }
}

fn arming_gives_one_event(rig: &Rig) -> Checked {
    let channel = rig.device.create_channel()?;
    let (a, b) = watched(rig, &channel)?;
    for _ in 0..2 {
        run(&a, Request::send([]))?;
        received(&b)?;
        nothing(channel.wait(QUIET))?;

        b.recv_cq().notify(Notify::Next)?;
        b.recv_cq().notify(Notify::Next)?;
        nothing(channel.wait(QUIET))?;
        run(&a, Request::send([]))?;
        ensure_eq!(channel.wait(PATIENCE)?, b.recv_cq().handle());
        ensure!(b.recv_cq().poll()?.is_some(), "the event came before its completion");
    }
    Ok(())
}

fn the_descriptor_is_readable_while_an_event_waits(rig: &Rig) -> Checked {
    let channel = rig.device.create_channel()?;
    let (a, b) = watched(rig, &channel)?;
    b.recv_cq().notify(Notify::Next)?;
    ensure_eq!((is_readable(&channel), channel.poll()?), (false, None));
    a.post(Request::send([]))?;
    rig.device
        .wait_for("readable descriptor", PATIENCE, || Ok(is_readable(&channel).then_some(())))?;
    ensure_eq!(channel.poll()?, Some(b.recv_cq().handle()));
    ensure_eq!((is_readable(&channel), channel.poll()?), (false, None));
    Ok(())
}

fn solicited_arming_waits_for_a_solicited_message(rig: &Rig) -> Checked {
    let channel = rig.device.create_channel()?;
    let ((a, b), source) = (watched(rig, &channel)?, rig.blank(10_000)?);
    b.recv_cq().notify(Notify::Solicited)?;
    run(&a, Request::send([]))?;
    received(&b)?;
    nothing(channel.wait(QUIET))?;
    run(&a, Request::send([]).solicited())?;
    channel.wait(PATIENCE)?;
    received(&b)?;

    if !rig.is_iwarp() {
        b.recv_cq().notify(Notify::Solicited)?;
        run(&a, Request::write(&source, source.remote(0)).immediate(1).solicited())?;
        channel.wait(PATIENCE)?;
        received(&b)?;
    }
    // The wider request wins, whichever came first.
    b.recv_cq().notify(Notify::Solicited)?;
    b.recv_cq().notify(Notify::Next)?;
    run(&a, Request::send([]))?;
    channel.wait(PATIENCE)?;
    Ok(())
}

fn a_failure_counts_as_solicited(rig: &Rig) -> Checked {
    let channel = rig.device.create_channel()?;
    let (_a, b) = watched(rig, &channel)?;
    b.recv_cq().notify(Notify::Solicited)?;
    b.modify(&QpAttr::to(QpState::Error))?;
    channel.wait(PATIENCE)?;
    complete_in_order(b.recv_cq(), 0..8, Status::Flushed)
}

fn one_channel_serves_several_queues(rig: &Rig) -> Checked {
    let channel = rig.device.create_channel()?;
    let pairs = [watched(rig, &channel)?, watched(rig, &channel)?];
    for (a, b) in &pairs {
        b.recv_cq().notify(Notify::Next)?;
        run(a, Request::send([]))?;
        received(b)?;
    }
    let mut events = [channel.wait(PATIENCE)?, channel.wait(PATIENCE)?];
    let mut queues = pairs.each_ref().map(|(_, b)| b.recv_cq().handle());
    events.sort_unstable();
    queues.sort_unstable();
    ensure_eq!(events, queues);
    Ok(())
}

fn destroying_a_queue_discards_its_events(rig: &Rig) -> Checked {
    let channel = rig.device.create_channel()?;
    let (a, b) = watched(rig, &channel)?;
    b.recv_cq().notify(Notify::Next)?;
    run(&a, Request::send([]))?;
    received(&b)?;
    drop(b);
    ensure_eq!((is_readable(&channel), channel.poll()?), (false, None));
    Ok(())
}

fn queue_pairs_share_a_queue(rig: &Rig) -> Checked {
    let cq = rig.device.create_cq(64)?;
    let (a, b) = rig.pair_with(&QpOptions::default().cq(&cq))?;
    for id in 0..10 {
        b.post_recv(id, [])?;
        a.post(Request::send([]).id(id))?;
    }
    let mut all = Vec::new();
    rig.device.wait_for("twentieth completion", PATIENCE, || {
        let mut batch = [Completion::default(); 7];
        let count = cq.poll_into(&mut batch)?;
        all.extend_from_slice(&batch[..count]);
        Ok((all.len() >= 20).then_some(()))
    })?;
    for qp in [&a, &b] {
        let ids: Vec<_> = all.iter().filter(|c| c.qpn == qp.qpn()).map(|c| c.wr_id).collect();
        ensure_eq!(ids, Vec::from_iter(0..10));
    }
    Ok(())
}

fn destroying_a_queue_pair_removes_its_completions(rig: &Rig) -> Checked {
    let cq = rig.device.create_cq(16)?;
    let options = QpOptions::default().recv_cq(&cq);
    let (doomed, kept) = (rig.pair_with(&options)?, rig.pair_with(&options)?);
    for (a, b) in [&doomed, &kept, &doomed, &kept] {
        b.post_recv(0, [])?;
        run(a, Request::send([]))?;
    }
    rig.device.sleep(QUIET);
    drop(doomed);
    let mut left = Vec::new();
    rig.device.wait_for("completion of the other queue pair", PATIENCE, || {
        let mut batch = [Completion::default(); 4];
        let count = rig.verbs().poll_cq(cq.handle(), &mut batch)?;
        left.extend(batch[..count].iter().map(|completion| completion.qpn));
        Ok((left.len() >= 2).then_some(()))
    })?;
    ensure_eq!(left, [kept.1.qpn(); 2]);
    Ok(())
}

fn resizing_keeps_the_completions(rig: &Rig) -> Checked {
    let cq = rig.device.create_cq(8)?;
    optional(cq.resize(8))?;
    let (a, _b) = rig.pair_with(&QpOptions::default().recv_cq(&cq))?;
    // Flushed receives complete at a known time. The first five make the ring wrap.
    let fill = |ids: std::ops::Range<u64>| {
        let qp = rig.pd.create_qp(&QpOptions::default().recv_cq(&cq))?;
        ids.into_iter().try_for_each(|id| qp.post_recv(id, []))?;
        qp.modify(&QpAttr::to(QpState::Error))?;
        rig.device.sleep(QUIET);
        Checked::Ok(qp)
    };
    let _first = fill(0..5)?;
    complete_in_order(&cq, 0..5, Status::Flushed)?;
    let _second = fill(5..13)?;
    refused(cq.resize(2), EINVAL)?;
    refused(cq.resize(rig.limits.max_cqe + 1), EINVAL)?;
    cq.resize(40)?;
    ensure!(cq.capacity() >= 40, "the CQ holds {}", cq.capacity());
    let _third = fill(13..45)?;
    complete_in_order(&cq, 5..45, Status::Flushed)?;
    cq.resize(2)?;
    a.post_recv(45, [])?;
    a.modify(&QpAttr::to(QpState::Error))?;
    complete_in_order(&cq, [45], Status::Flushed)
}

fn an_overrun_is_reported(rig: &Rig) -> Checked {
    let cq = rig.device.create_cq(4)?;
    let depth = cq.capacity() + 2;
    let options = QpOptions::default().depth(depth);
    let (a, _b) = rig.pair_of(&options.clone().send_cq(&cq), &options)?;
    a.post_list((0..depth).map(|_| Request::write([], Default::default())))?;
    rig.event(EventKind::CqError, Subject::Cq(cq.handle()))?;
    reaches(&a, QpState::Error)?;
    let (a, b) = rig.pair()?;
    ping(&a, &b)
}

fn timestamps_follow_the_clock(rig: &Rig) -> Checked {
    rig.need(Features::TIMESTAMPS)?;
    let (a, b) = rig.pair()?;
    let mut previous = 0;
    for _ in 0..2 {
        b.post_recv(0, [])?;
        let before = rig.device.timestamp()?;
        let stamps = [run(&a, Request::send([]))?.timestamp, received(&b)?.timestamp];
        let after = rig.device.timestamp()?;
        let inside = stamps.iter().all(|stamp| (before..=after).contains(stamp));
        ensure!(inside, "{stamps:?} are outside {before}..={after}");
        let slept = before.saturating_sub(previous);
        ensure!(previous == 0 || slept >= QUIET.as_nanos() as u64, "{QUIET:?} took {slept} ns");
        previous = after;
        rig.device.sleep(QUIET);
    }
    Ok(())
}
