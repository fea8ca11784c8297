//! The states in which the send queue stops: SQD and SQE.

use super::check::*;
use super::rig::*;
use crate::{
    EventKind, Features, Key, QpAttr, QpOptions, QpState, QpType, Request, Status, Subject,
};

cases![
    sqd_holds_new_sends_and_still_receives,
    sqd_finishes_what_has_started,
    the_drained_event_comes_only_if_asked_for,
    uc_recovers_from_sqe,
];

fn drain(notify: bool) -> QpAttr {
    let mut attr = QpAttr::to(QpState::Sqd);
    attr.notify_drained = Some(notify);
    attr
}

fn sqd_holds_new_sends_and_still_receives(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let (a, b) = rig.pair()?;
    a.modify(&drain(true))?;
    rig.event(EventKind::SendQueueDrained, Subject::Qp(a.qpn()))?;
    b.post_recv(0, [])?;
    a.post(Request::send([]))?;
    nothing(b.recv_cq().wait(QUIET))?;
    ping(&b, &a)?;
    a.modify(&QpAttr::to(QpState::Rts))?;
    sent(&a)?;
    received(&b).map(drop)
}

fn sqd_finishes_what_has_started(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let ((a, b), (source, data), inbox) = (rig.pair()?, rig.filled(10_000)?, rig.blank(10_000)?);
    // The Send starts, and cannot finish until there is a receive.
    a.post(Request::send(&source))?;
    nothing(a.send_cq().wait(QUIET))?;
    a.modify(&drain(true))?;
    rig.no_event(EventKind::SendQueueDrained)?;
    ensure_eq!(a.query()?.draining, true);

    b.post_recv(0, &inbox)?;
    rig.event(EventKind::SendQueueDrained, Subject::Qp(a.qpn()))?;
    ensure_eq!((a.state()?, a.query()?.draining), (QpState::Sqd, false));
    sent(&a)?;
    received(&b)?;
    holds(&inbox, 0, &data)?;
    rig.no_event(EventKind::SendQueueDrained)
}

fn the_drained_event_comes_only_if_asked_for(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let (a, _b) = rig.pair()?;
    a.modify(&drain(false))?;
    rig.no_event(EventKind::SendQueueDrained)
}

fn uc_recovers_from_sqe(rig: &Rig) -> Checked {
    rig.need(Features::UC)?;
    let ((a, b), source) = (rig.pair_with(&QpOptions::new(QpType::Uc))?, rig.blank(8)?);
    a.post_list([Request::send(source.slice(..).with_key(Key(0x0bad_0bad))), Request::send([])])?;
    completes(a.send_cq(), Status::LocalProtection)?;
    completes(a.send_cq(), Status::Flushed)?;
    ensure_eq!(a.state()?, QpState::Sqe);
    ping(&b, &a)?;
    refused(a.modify(&drain(false)), libc::EINVAL)?;
    a.modify(&QpAttr::to(QpState::Rts))?;
    ping(&a, &b)
}
