//! A receiver that is not ready, and a peer that does not answer.

use std::time::Duration;

use super::check::*;
use super::rig::*;
use crate::{QpAttr, QpOptions, QpState, Request, Status};

cases![
    rnr_retries_run_out,
    rnr_retry_7_waits_for_the_receive,
    the_rnr_timer_is_obeyed,
    a_write_with_immediate_needs_a_receive_too,
    retries_run_out_on_a_silent_peer,
    a_peer_that_gets_ready_late_is_reached,
    a_wrong_psn_is_never_accepted,
    iwarp_terminates_a_send_without_a_receive,
];

fn rnr_retries_run_out(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    for retries in [0, 1, 6] {
        let (a, b) = rig.pair_with(&QpOptions::default().rnr_retry(retries).rnr_timer(1))?;
        a.post_list([Request::send([]).id(1).unsignaled(), Request::send([]).id(2)])?;
        complete_in_order(a.send_cq(), [1], Status::RnrRetryExceeded)?;
        complete_in_order(a.send_cq(), [2], Status::Flushed)?;
        ensure_eq!((a.state()?, b.state()?), (QpState::Error, QpState::Rts));
    }
    Ok(())
}

fn rnr_retry_7_waits_for_the_receive(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let (a, b) = rig.pair_with(&QpOptions::default().rnr_retry(7).rnr_timer(10))?;
    let ((source, data), inbox) = (rig.filled(10_000)?, rig.blank(10_000)?);
    a.post(Request::send(&source))?;
    nothing(a.send_cq().wait(4 * QUIET))?;
    b.post_recv(0, &inbox)?;
    b.post_recv(1, &inbox)?;
    sent(&a)?;
    received(&b)?;
    holds(&inbox, 0, &data)?;
    nothing(b.recv_cq().wait(QUIET))
}

/// Code 0 is the longest wait, 655 ms, so six retries outlast any quiet spell.
fn the_rnr_timer_is_obeyed(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let hasty = QpOptions::default().rnr_retry(6).rnr_timer(1);
    let (a, _b) = rig.pair_of(&hasty, &QpOptions::default().rnr_timer(0))?;
    a.post(Request::send([]))?;
    nothing(a.send_cq().wait(4 * QUIET))
}

fn a_write_with_immediate_needs_a_receive_too(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let ((source, data), target) = (rig.filled(10_000)?, rig.blank(10_000)?);
    let request = Request::write(&source, target.remote(0)).immediate(5);
    let (a, b) = rig.pair()?;
    a.post(request.clone())?;
    nothing(a.send_cq().wait(QUIET))?;
    b.post_recv(0, [])?;
    sent(&a)?;
    ensure_eq!(received(&b)?.byte_len, 10_000);
    holds(&target, 0, &data)?;

    let (a, _b) = rig.pair_with(&QpOptions::default().rnr_retry(0))?;
    fails(&a, request, Status::RnrRetryExceeded)
}

fn retries_run_out_on_a_silent_peer(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let word = rig.blank(8)?;
    for (retries, silence, request) in [
        (0, QpState::Error, Request::send([])),
        (2, QpState::Reset, Request::read(&word, word.remote(0))),
        (7, QpState::Error, Request::write(&word, word.remote(0))),
    ] {
        let (a, b) = rig.pair_with(&QpOptions::default().ack_timeout(10).retry_count(retries))?;
        b.modify(&QpAttr::to(silence))?;
        a.post_list([request.id(1), Request::send([]).id(2)])?;
        complete_in_order(a.send_cq(), [1], Status::RetryExceeded)?;
        complete_in_order(a.send_cq(), [2], Status::Flushed)?;
        ensure_eq!(a.state()?, QpState::Error);
    }
    Ok(())
}

fn a_peer_that_gets_ready_late_is_reached(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let options = QpOptions::default();
    let (a, b) = (rig.pd.create_qp(&options)?, rig.pd.create_qp(&options)?);
    let ((source, data), inbox) = (rig.filled(5000)?, rig.blank(5000)?);
    b.post_recv(0, &inbox)?;
    a.connect_to(&b.endpoint()?)?;
    a.post(Request::send(&source))?;
    nothing(b.recv_cq().wait(Duration::from_millis(10)))?;
    b.connect_to(&a.endpoint()?)?;
    sent(&a)?;
    received(&b)?;
    holds(&inbox, 0, &data)
}

fn a_wrong_psn_is_never_accepted(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let options = QpOptions::default().ack_timeout(10).retry_count(2);
    let (a, b) = (rig.pd.create_qp(&options)?, rig.pd.create_qp(&options)?);
    let mut mistaken = a.endpoint()?;
    mistaken.psn = mistaken.psn.previous().previous();
    a.connect_to(&b.endpoint()?)?;
    b.connect_to(&mistaken)?;
    b.post_recv(0, [])?;
    fails(&a, Request::send([]), Status::RetryExceeded)?;
    nothing(b.recv_cq().wait(QUIET))
}

fn iwarp_terminates_a_send_without_a_receive(rig: &Rig) -> Checked {
    need(rig.is_iwarp(), "iWARP")?;
    let (a, b) = rig.pair()?;
    a.post(Request::send_inline(b"unasked"))?;
    reaches(&b, QpState::Error)?;
    reaches(&a, QpState::Error)
}
