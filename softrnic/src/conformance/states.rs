//! The queue pair's state machine.

use libc::EINVAL;

use super::check::*;
use super::rig::*;
use crate::QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
use crate::{
    Access, EventKind, Mtu, Psn, QpAttr, QpOptions, QpState, QpType, QueuePair, Request, Status,
    Subject,
};

cases![
    each_transition_takes_exactly_its_attributes,
    no_other_transition_exists,
    bad_values_change_nothing,
    attributes_read_back,
    posting_too_early_is_refused,
    rtr_receives_and_reports_the_first_packet,
    error_flushes_both_queues_in_order,
    requests_posted_in_error_are_flushed,
    reset_discards_requests_and_completions,
    a_reset_queue_pair_works_again,
];

/// Defines `FIELDS`: each attribute's name, and how to copy it.
macro_rules! fields {
    ($($field:ident)*) => {
        const FIELDS: &[(&str, fn(&mut QpAttr, &QpAttr))] =
            &[$((stringify!($field), |to, from| to.$field = from.$field)),*];
    };
}
fields! {
    current_state notify_drained access pkey_index port qkey address path_mtu timeout retry_count
    rnr_retry rq_psn max_rd_atomic min_rnr_timer sq_psn max_dest_rd_atomic dest_qpn
}

/// The required and the optional attributes; `None` if there is no such transition.
fn rule(qp_type: QpType, from: QpState, to: QpState) -> Option<(&'static str, &'static str)> {
    let by_type = |rc, uc, ud| match qp_type {
        QpType::Rc => rc,
        QpType::Uc => uc,
        _ => ud,
    };
    let local = by_type("pkey_index port access", "pkey_index port access", "pkey_index port qkey");
    let running =
        by_type("current_state access min_rnr_timer", "current_state access", "current_state qkey");
    Some(match (from, to) {
        (Reset, Init) => (local, ""),
        (Init, Init) => ("", local),
        (Init, Rtr) => (
            by_type(
                "address path_mtu dest_qpn rq_psn max_dest_rd_atomic min_rnr_timer",
                "address path_mtu dest_qpn rq_psn",
                "",
            ),
            by_type("pkey_index access", "pkey_index access", "pkey_index qkey"),
        ),
        (Rtr, Rts) => (
            by_type("sq_psn timeout retry_count rnr_retry max_rd_atomic", "sq_psn", "sq_psn"),
            running,
        ),
        (Rts | Sqd, Rts) => ("", running),
        (Rts, Sqd) => ("", "notify_drained"),
        (Sqd, Sqd) => (
            "",
            by_type(
                "port address timeout retry_count rnr_retry max_rd_atomic max_dest_rd_atomic \
                 access pkey_index min_rnr_timer",
                "address access pkey_index",
                "pkey_index qkey",
            ),
        ),
        (Reset, Error) => return None,
        (_, Reset | Error) => ("", ""),
        _ => return None,
    })
}

/// A queue pair that is its own peer, and a good value for every attribute.
struct Specimen {
    qp: QueuePair,
    qp_type: QpType,
    values: QpAttr,
}

impl Specimen {
    fn new(rig: &Rig, qp_type: QpType) -> Checked<Self> {
        rig.need_infiniband()?;
        let qp = rig.pd.create_reset_qp(&QpOptions::new(qp_type))?;
        let mut values = rig.pd.create_qp(&QpOptions::default())?.rtr_attr(&qp.endpoint()?)?;
        (values.port, values.pkey_index, values.qkey) = (Some(1), Some(0), Some(0x1234));
        (values.access, values.notify_drained) = (Some(Access::REMOTE_WRITE), Some(false));
        (values.timeout, values.retry_count, values.rnr_retry) = (Some(13), Some(5), Some(3));
        (values.rq_psn, values.sq_psn) = (Some(Psn::new(0xab_cdef)), Some(Psn::new(0x12_3456)));
        (values.max_rd_atomic, values.max_dest_rd_atomic) = (Some(2), Some(4));
        values.path_mtu = Some(Mtu::Mtu512);
        Ok(Self { qp, qp_type, values })
    }

    fn change(&self, from: QpState, to: QpState, wanted: impl Fn(&str) -> bool) -> QpAttr {
        let (mut attr, mut values) = (QpAttr::to(to), self.values);
        values.current_state = Some(from);
        FIELDS
            .iter()
            .filter(|(name, _)| wanted(name))
            .for_each(|(_, copy)| copy(&mut attr, &values));
        attr
    }

    /// The change with the required attributes alone.
    fn least(&self, from: QpState, to: QpState) -> QpAttr {
        let (required, _) = rule(self.qp_type, from, to).unwrap_or_default();
        self.change(from, to, |name| lists(required, name))
    }

    fn enter(&self, state: QpState) -> Checked {
        let mut now = Reset;
        self.wait_drained()?;
        self.qp.modify(&QpAttr::to(Reset))?;
        for next in [Init, Rtr, Rts, state] {
            if now != state {
                self.qp.modify(&self.least(now, next))?;
                now = next;
            }
        }
        self.wait_drained()
    }

    fn wait_drained(&self) -> Checked {
        let drained = || Ok((!self.qp.query()?.draining).then_some(()));
        Ok(self.qp.device().wait_for("end of draining", PATIENCE, drained)?)
    }

    #[track_caller]
    fn refuses(&self, attr: &QpAttr) -> Checked {
        let before = self.qp.query()?;
        refused(self.qp.modify(attr), EINVAL)?;
        ensure_eq!(self.qp.query()?, before);
        Ok(())
    }
}

fn lists(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|item| item == name)
}

fn for_each_transition(
    rig: &Rig,
    test: impl Fn(&Specimen, QpState, QpState) -> Checked,
) -> Checked {
    for qp_type in rig.types() {
        let specimen = Specimen::new(rig, qp_type)?;
        for from in [Reset, Init, Rtr, Rts, Sqd, Error] {
            for to in [Reset, Init, Rtr, Rts, Sqd, Sqe, Error] {
                during(format_args!("{qp_type} {from} to {to}"), || test(&specimen, from, to))?;
            }
        }
    }
    Ok(())
}

fn each_transition_takes_exactly_its_attributes(rig: &Rig) -> Checked {
    for_each_transition(rig, |specimen, from, to| {
        let Some((required, optional)) = rule(specimen.qp_type, from, to) else { return Ok(()) };
        specimen.enter(from)?;
        for (field, _) in FIELDS.iter().filter(|(name, _)| !lists(optional, name)) {
            let toggled =
                specimen.change(from, to, |name| lists(required, name) != (name == *field));
            let variant = if lists(required, field) { "without" } else { "with" };
            during(format_args!("{variant} {field}"), || specimen.refuses(&toggled))?;
        }
        let most = specimen.change(from, to, |name| lists(required, name) || lists(optional, name));
        for attr in [specimen.least(from, to), most] {
            specimen.enter(from)?;
            specimen.qp.modify(&attr)?;
            ensure_eq!(specimen.qp.state()?, to);
        }
        Ok(())
    })
}

fn no_other_transition_exists(rig: &Rig) -> Checked {
    for_each_transition(rig, |specimen, from, to| {
        if rule(specimen.qp_type, from, to).is_none() {
            specimen.enter(from)?;
            specimen.refuses(&QpAttr::to(to))?;
            for usual in [Reset, Init, Rtr] {
                specimen.refuses(&specimen.least(usual, to))?;
            }
        }
        Ok(())
    })
}

fn bad_values_change_nothing(rig: &Rig) -> Checked {
    let specimen = Specimen::new(rig, QpType::Rc)?;
    let bad = |what: &str, from, to, spoil: &dyn Fn(&mut QpAttr)| {
        let mut attr = specimen.least(from, to);
        spoil(&mut attr);
        specimen.enter(from)?;
        during(what, || specimen.refuses(&attr))
    };
    bad("port 0", Reset, Init, &|attr| attr.port = Some(0))?;
    bad("absent port", Reset, Init, &|attr| attr.port = Some(rig.limits.port_count + 1))?;
    bad("P_Key index", Reset, Init, &|attr| attr.pkey_index = Some(rig.port.pkey_table_len))?;
    if rig.port.ethernet {
        bad("no GRH", Init, Rtr, &|attr| {
            attr.address.iter_mut().for_each(|a| a.is_global = false)
        })?;
    }
    if let Ok(depth) = u8::try_from(rig.limits.max_qp_rd_atom + 1) {
        bad("responder depth", Init, Rtr, &|attr| attr.max_dest_rd_atomic = Some(depth))?;
    }
    if let Ok(depth) = u8::try_from(rig.limits.max_qp_init_rd_atom + 1) {
        bad("requester depth", Rtr, Rts, &|attr| attr.max_rd_atomic = Some(depth))?;
    }

    // Linux gives ENODATA for an empty entry and EINVAL beyond the table.
    let used = rig.device.gids()?;
    let empty = (0..=u8::MAX).find(|index| used.iter().all(|(used, _)| used != index));
    let mut attr = specimen.least(Init, Rtr);
    attr.address.iter_mut().zip(empty).for_each(|(address, index)| address.sgid_index = index);
    specimen.enter(Init)?;
    ensure!(specimen.qp.modify(&attr).is_err(), "the empty GID entry {empty:?} was accepted");
    ensure_eq!(specimen.qp.state()?, Init);
    Ok(())
}

fn attributes_read_back(rig: &Rig) -> Checked {
    for qp_type in rig.types() {
        let specimen = Specimen::new(rig, qp_type)?;
        ensure_eq!(specimen.qp.state()?, Reset);
        specimen.enter(Rts)?;
        let queried = specimen.qp.query()?;
        for (from, to) in [(Reset, Init), (Init, Rtr), (Rtr, Rts)] {
            let set = specimen.least(from, to);
            for (name, copy) in FIELDS {
                let (mut expected, mut actual) = Default::default();
                copy(&mut expected, &set);
                copy(&mut actual, &queried);
                let fine = expected == QpAttr::default() || actual == expected;
                ensure!(fine, "{qp_type}: {name} reads back as in {queried:?}, not {set:?}");
            }
        }
    }
    Ok(())
}

fn posting_too_early_is_refused(rig: &Rig) -> Checked {
    let specimen = Specimen::new(rig, QpType::Rc)?;
    refused(specimen.qp.post_recv(0, []), EINVAL)?;
    for state in [Reset, Init, Rtr] {
        specimen.enter(state)?;
        during(state, || refused(specimen.qp.post(Request::send([])), EINVAL))?;
    }
    nothing(specimen.qp.send_cq().wait(QUIET))
}

fn rtr_receives_and_reports_the_first_packet(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let options = QpOptions::default();
    let (a, b) = (rig.pd.create_qp(&options)?, rig.pd.create_qp(&options)?);
    b.modify(&b.rtr_attr(&a.endpoint()?)?)?;
    a.connect_to(&b.endpoint()?)?;
    ping(&a, &b)?;
    rig.event(EventKind::CommunicationEstablished, Subject::Qp(b.qpn()))?;
    ping(&a, &b)?;
    rig.no_event(EventKind::CommunicationEstablished)
}

fn error_flushes_both_queues_in_order(rig: &Rig) -> Checked {
    let (a, _b) = rig.pair()?;
    for id in 0..5 {
        a.post_recv(id, [])?;
        // The peer has no receive, so on InfiniBand's transport these stay in the queue.
        if !rig.is_iwarp() {
            a.post(Request::send([]).id(id).unsignaled())?;
        }
    }
    a.modify(&QpAttr::to(Error))?;
    complete_in_order(a.recv_cq(), 0..5, Status::Flushed)?;
    complete_in_order(a.send_cq(), 0..if rig.is_iwarp() { 0 } else { 5 }, Status::Flushed)?;
    nothing(a.recv_cq().wait(QUIET))?;
    nothing(a.send_cq().wait(QUIET))
}

fn requests_posted_in_error_are_flushed(rig: &Rig) -> Checked {
    let (a, _b) = rig.pair()?;
    a.modify(&QpAttr::to(Error))?;
    a.post(Request::send([]).id(1).unsignaled())?;
    complete_in_order(a.send_cq(), [1], Status::Flushed)?;
    a.post_recv(2, [])?;
    complete_in_order(a.recv_cq(), [2], Status::Flushed)
}

fn reset_discards_requests_and_completions(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let (a, b) = rig.pair()?;
    b.post_recv(0, [])?;
    b.post_recv(1, [])?;
    run(&a, Request::send([]))?;
    rig.device.sleep(QUIET);
    b.modify(&QpAttr::to(Reset))?;
    b.modify(&b.init_attr()?)?;
    b.modify(&QpAttr::to(Error))?;
    rig.device.sleep(QUIET);
    ensure_eq!(rig.verbs().poll_cq(b.recv_cq().handle(), &mut [Default::default()])?, 0);
    Ok(())
}

fn a_reset_queue_pair_works_again(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    let (a, mut b) = rig.pair()?;
    let (source, data) = rig.filled(5000)?;
    for _ in 0..3 {
        let target = rig.blank(5000)?;
        run(&a, Request::write(&source, target.remote(0)))?;
        holds(&target, 0, &data)?;
        ping(&b, &a)?;
        fails(&a, Request::write(&source, target.remote(1)), Status::RemoteAccess)?;

        a.modify(&QpAttr::to(Reset))?;
        b = rig.pd.create_qp(&QpOptions::default())?;
        a.pair_with(&b)?;
    }
    Ok(())
}
