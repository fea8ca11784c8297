//! Who owns a slot of a work queue, and when.

use libc::{EINVAL, ENOMEM};

use super::check::*;
use super::rig::*;
use crate::verbs::{RecvWr, SendFlags, SendOp, SendWr};
use crate::{QpOptions, QueueLevel, Request, Status};

cases![
    unsignaled_sends_keep_their_slots,
    a_send_slot_is_freed_by_polling,
    a_later_completion_frees_earlier_slots,
    a_receive_slot_is_freed_by_polling,
    only_signaled_sends_complete,
    signal_all_overrides_the_flag,
    queues_wrap_around,
    request_numbers_keep_all_64_bits,
    a_list_is_posted_up_to_the_refusal,
    a_receive_list_is_posted_up_to_the_refusal,
    a_whole_list_is_all_or_nothing,
    oversized_requests_are_refused,
    head_and_tail_follow_posting_and_polling,
];

fn shallow() -> QpOptions {
    QpOptions::default().depth(5)
}

/// A request that needs nothing of the peer.
fn empty_write(id: u64) -> Request {
    Request::write([], Default::default()).id(id)
}

fn unsignaled_sends_keep_their_slots(rig: &Rig) -> Checked {
    let (a, b) = rig.pair_of(&shallow(), &QpOptions::default())?;
    for id in 0..a.caps().max_send_wr.into() {
        b.post_recv(id, [])?;
        a.post(Request::send([]).unsignaled())?;
        received(&b)?;
    }
    nothing(a.send_cq().wait(QUIET))?;
    refused(a.post(empty_write(0)), ENOMEM)
}

fn a_send_slot_is_freed_by_polling(rig: &Rig) -> Checked {
    let (a, _b) = rig.pair_with(&shallow())?;
    a.post_list((0..a.caps().max_send_wr.into()).map(empty_write))?;
    rig.device.sleep(QUIET);
    refused(a.post(empty_write(0)), ENOMEM)?;
    sent(&a)?;
    a.post(empty_write(0))?;
    refused(a.post(empty_write(0)), ENOMEM)
}

fn a_later_completion_frees_earlier_slots(rig: &Rig) -> Checked {
    let (a, _b) = rig.pair_with(&shallow())?;
    let depth = u64::from(a.caps().max_send_wr);
    for _ in 0..3 {
        a.post_list((1..depth).map(|id| empty_write(id).unsignaled()))?;
        ensure_eq!(run(&a, empty_write(depth))?.wr_id, depth);
    }
    Ok(())
}

fn a_receive_slot_is_freed_by_polling(rig: &Rig) -> Checked {
    let (a, b) = rig.pair_with(&shallow())?;
    (0..b.caps().max_recv_wr).try_for_each(|id| b.post_recv(id.into(), []))?;
    refused(b.post_recv(0, []), ENOMEM)?;
    run(&a, Request::send([]))?;
    rig.device.sleep(QUIET);
    refused(b.post_recv(0, []), ENOMEM)?;
    received(&b)?;
    Ok(b.post_recv(0, [])?)
}

fn only_signaled_sends_complete(rig: &Rig) -> Checked {
    let (a, _b) = rig.pair()?;
    a.post_list(
        (0..20).map(|id| if id % 3 == 0 { empty_write(id) } else { empty_write(id).unsignaled() }),
    )?;
    complete_in_order(a.send_cq(), (0..20).step_by(3), Status::Success)?;
    nothing(a.send_cq().wait(QUIET))
}

fn signal_all_overrides_the_flag(rig: &Rig) -> Checked {
    let (a, _b) = rig.pair_with(&QpOptions::default().signal_all())?;
    a.post_list((0..5).map(|id| empty_write(id).unsignaled()))?;
    complete_in_order(a.send_cq(), 0..5, Status::Success)
}

fn queues_wrap_around(rig: &Rig) -> Checked {
    let ((a, b), inbox) = (rig.pair_with(&shallow())?, rig.blank(3 * 8)?);
    for round in 0..100u64 {
        let ids = round * 3..round * 3 + 3;
        for (slot, id) in ids.clone().enumerate() {
            b.post_recv(id, inbox.slice(slot * 8..slot * 8 + 8))?;
            a.post(Request::send_inline(&id.to_ne_bytes()).id(id))?;
        }
        complete_in_order(a.send_cq(), ids.clone(), Status::Success)?;
        complete_in_order(b.recv_cq(), ids.clone(), Status::Success)?;
        holds(&inbox, 0, &Vec::from_iter(ids.flat_map(u64::to_ne_bytes)))?;
    }
    Ok(())
}

fn request_numbers_keep_all_64_bits(rig: &Rig) -> Checked {
    let (a, b) = rig.pair()?;
    for wr_id in [u64::MAX, 0x8123_4567_89ab_cdef] {
        rig.verbs().post_recv(b.qpn(), &[RecvWr { wr_id, sges: &[] }])?;
        let request = SendWr::new(!wr_id, SendOp::Send, &[], SendFlags::SIGNALED);
        // SAFETY: the request is not inline.
        unsafe { rig.verbs().post_send(a.qpn(), &[request]) }?;
        ensure_eq!((sent(&a)?.wr_id, received(&b)?.wr_id), (!wr_id, wr_id));
    }
    Ok(())
}

fn a_list_is_posted_up_to_the_refusal(rig: &Rig) -> Checked {
    let (a, _b) = rig.pair_with(&shallow())?;
    let depth = u64::from(a.caps().max_send_wr);
    let refusal = a.post_list((0..depth + 2).map(empty_write)).err();
    ensure_eq!(refusal.map(|r| (r.index as u64, r.error.errno())), Some((depth, ENOMEM)));
    complete_in_order(a.send_cq(), 0..depth, Status::Success)?;
    nothing(a.send_cq().wait(QUIET))
}

fn a_receive_list_is_posted_up_to_the_refusal(rig: &Rig) -> Checked {
    let ((a, b), inbox) = (rig.pair()?, rig.blank(8)?);
    let too_many = vec![inbox.slice(..).sge()?; b.caps().max_recv_sge as usize + 1];
    let list = [(1, &[][..]), (2, &too_many), (3, &[])].map(|(wr_id, sges)| RecvWr { wr_id, sges });
    let refusal = rig.verbs().post_recv(b.qpn(), &list).err();
    ensure_eq!(refusal.map(|r| (r.index, r.error.errno())), Some((1, EINVAL)));
    b.post_recv(4, [])?;
    a.post_list([Request::send([]), Request::send([])])?;
    complete_in_order(b.recv_cq(), [1, 4], Status::Success)
}

fn a_whole_list_is_all_or_nothing(rig: &Rig) -> Checked {
    let (a, _b) = rig.pair_with(&shallow())?;
    let depth = u64::from(a.caps().max_send_wr);
    optional(a.post_all([empty_write(0)]))?;
    sent(&a)?;
    refused(a.post_all((0..=depth).map(empty_write)), ENOMEM)?;
    nothing(a.send_cq().wait(QUIET))?;
    a.post_all((0..depth).map(empty_write))?;
    complete_in_order(a.send_cq(), 0..depth, Status::Success)
}

/// mlx5 answers both with `ENOMEM`.
fn oversized_requests_are_refused(rig: &Rig) -> Checked {
    let ((a, b), source) = (rig.pair()?, rig.blank(8)?);
    let caps = a.caps();
    refused(a.post(Request::send(vec![source.slice(..); caps.max_send_sge as usize + 1])), ENOMEM)?;
    refused(a.post(Request::send_inline(&pattern(caps.max_inline_data as usize + 1))), ENOMEM)?;
    ping(&a, &b)
}

fn head_and_tail_follow_posting_and_polling(rig: &Rig) -> Checked {
    let (a, b) = rig.pair_with(&shallow())?;
    let level = |head, tail, capacity| QueueLevel { head, tail, capacity };
    let (sends, receives) = (a.caps().max_send_wr, b.caps().max_recv_wr);
    ensure_eq!(optional(a.send_level())?, level(0, 0, sends));

    (0..4).try_for_each(|id| b.post_recv(id, []))?;
    a.post_list([
        Request::send([]).unsignaled(),
        Request::send([]),
        Request::send([]).unsignaled(),
    ])?;
    let arrived = || Ok((b.recv_cq().level()?.head == 3).then_some(()));
    rig.device.wait_for("third completion", PATIENCE, arrived)?;
    ensure_eq!(a.send_level()?, level(3, 0, sends));
    ensure_eq!(b.recv_level()?, level(4, 0, receives));

    sent(&a)?;
    received(&b)?;
    ensure_eq!(a.send_level()?, level(3, 2, sends));
    ensure_eq!(b.recv_level()?, level(4, 1, receives));
    ensure_eq!(b.recv_cq().level()?, level(3, 1, b.recv_cq().capacity()));
    Ok(())
}
