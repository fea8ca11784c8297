//! Each QP's next wake-up.

use std::collections::BTreeSet;

use softrnic_netdev::Time;
use softrnic_verbs::Qpn;

use crate::qp::Qp;

/// Wake-ups only ever move earlier. A deadline that every acknowledgement pushes back thus costs
/// nothing per packet: the QP wakes once too early, and asks again.
#[derive(Default)]
pub(crate) struct Timers(BTreeSet<(Time, Qpn)>);

impl Timers {
    /// Has `qp`'s transport woken at `deadline` or before.
    pub(crate) fn wake_by(&mut self, qp: &mut Qp, deadline: Time) {
        if qp.timer.is_none_or(|queued| deadline < queued) {
            self.cancel(qp);
            qp.timer = Some(deadline);
            self.0.insert((deadline, qp.qpn));
        }
    }

    pub(crate) fn cancel(&mut self, qp: &mut Qp) {
        if let Some(queued) = qp.timer.take() {
            self.0.remove(&(queued, qp.qpn));
        }
    }

    pub(super) fn next(&self) -> Option<Time> {
        self.0.first().map(|&(time, _)| time)
    }

    pub(super) fn pop_due(&mut self, now: Time) -> Option<Qpn> {
        if self.next()? > now {
            return None;
        }
        self.0.pop_first().map(|(_, qpn)| qpn)
    }
}
