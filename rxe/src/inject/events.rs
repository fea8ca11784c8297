//! Carrying out `raise` rules.

use std::sync::atomic::Ordering;

use softrnic_netdev::fault::{Action, Event, Trigger};
use softrnic_netdev::{PortStatus, Time};
use softrnic_verbs::{EventKind, Qpn, Subject, Transport};

use super::{Armed, Faults, injected_by};
use crate::check::Cause;
use crate::core::Core;

impl Armed {
    /// When a `raise` rule is to act, on a device that began at `start`.
    fn due(&self, start: Time) -> Option<Time> {
        match self.rule.action() {
            _ if self.is_spent => None,
            &Action::Raise { when: Trigger::After(span), .. } => Some(start + span),
            _ => self.set_off_by.map(|_| start),
        }
    }
}

impl Faults {
    pub(crate) fn deadline(&self, now: Time) -> Option<Time> {
        self.rules.iter().filter_map(|armed| armed.due(self.start.unwrap_or(now))).min()
    }

    /// The earliest event that is due, the QP that it is for, and the words for it.
    fn take_due(&mut self, now: Time) -> Option<(Event, Option<Qpn>, String)> {
        let start = *self.start.get_or_insert(now);
        let due = self.rules.iter_mut().filter(|armed| armed.due(start).is_some_and(|t| t <= now));
        let armed = due.min_by_key(|armed| armed.due(start))?;
        armed.is_spent = true;
        let &Action::Raise { event, qp, .. } = armed.rule.action() else { return None };
        Some((event, qp.or(armed.set_off_by), injected_by(&armed.rule)))
    }
}

impl Core {
    pub(crate) fn raise_due_events(&mut self) {
        while let Some((event, qp, why)) = self.shared.hooks.faults.take_due(self.shared.now) {
            self.shared.findings.report(Cause::Injected, || format!("an event was {why}"));
            match event {
                Event::PortDown | Event::PortUp => self.set_port(event == Event::PortUp),
                Event::QpFatal => self.fail_qps(qp),
                Event::DeviceFatal => {
                    self.shared.hooks.faults.is_device_dead = true;
                    self.shared.raise_everywhere(EventKind::DeviceFatal, Subject::Device);
                    self.fail_qps(None);
                }
            }
        }
    }

    fn set_port(&mut self, up: bool) {
        if self.shared.hooks.faults.is_port_down.swap(!up, Ordering::Relaxed) != up {
            return;
        }
        self.shared.update_port(PortStatus { up, ..self.shared.port.clone() });
        // TCP would carry on, since its bytes do not pass the link.
        if !up && self.shared.transport == Transport::Iwarp {
            self.fail_qps(None);
        }
    }

    /// Fails one QP, or all in the order of their numbers.
    fn fail_qps(&mut self, only: Option<Qpn>) {
        let mut pairs: Vec<_> = self.qps.values_mut().collect();
        pairs.retain(|pair| only.is_none_or(|qpn| qpn == pair.qp.qpn));
        pairs.sort_by_key(|pair| pair.qp.qpn);
        pairs.into_iter().for_each(|pair| pair.fail_fatally(&mut self.shared));
    }
}
