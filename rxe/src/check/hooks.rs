//! Where the core calls the checker, the profile's behaviour and the fault rules.
//!
//! On a device that uses none of them, each hook costs one test of a flag.

use std::cell::RefCell;

use softrnic_netdev::Time;
use softrnic_netdev::fault::Rule;
use softrnic_verbs::{Access, Completion, Qpn, Result, SendOp, Status, WcOpcode};

use super::buffers::Loans;
use super::writes::Writes;
use crate::config::Check;
use crate::core::{Core, Shared};
use crate::engine::Engine;
use crate::inject::Faults;
use crate::memory::Accessor;
use crate::memory::access::{Fault, Granted};
use crate::profile::{self, Finished, Placement, Timing};
use crate::qp::Qp;
use crate::queues::Frees;

#[derive(Default)]
pub(crate) struct Hooks {
    /// Whether the hooks that are named `after_...`, and [`Shared::holds_back`], must be called.
    pub(crate) is_active: bool,
    pub(crate) faults: Faults,
    timing: Timing,
    is_releasing: bool,
    pub(super) loans: Loans,
    pub(super) has_exited: bool,
}

/// The hooks of the key table.
#[derive(Default)]
pub(crate) struct MemoryHooks {
    /// Whether writes must go through [`Self::write`].
    pub(crate) is_active: bool,
    relaxes: bool,
    placement: Placement,
    /// Kept only under `--check fail`.
    pub(super) writes: Option<RefCell<Writes>>,
}

impl MemoryHooks {
    /// Writes `data` to `run`, which is in a mapping that has `access`.
    pub(crate) fn write(
        &self,
        who: Accessor,
        access: Access,
        run: Granted,
        data: &[u8],
    ) -> Result<(), Fault> {
        self.note_write(who, run, data.len());
        self.placement.write(run, data, self.relaxes && access.contains(Access::RELAXED_ORDERING))
    }

    pub(crate) fn note_write(&self, who: Accessor, run: Granted, length: usize) {
        if let Some(writes) = &self.writes {
            writes.borrow_mut().note(run.address()..run.address() + length, who.remote_through);
        }
    }

    /// Finishes out-of-order placement: before memory is read, and before a grant of it ends.
    #[inline]
    pub(crate) fn settle(&self) {
        self.placement.settle();
    }
}

impl Engine {
    /// Runs `verb`, unless a fault rule fails it, and shows the outcome to the checker.
    #[inline]
    pub(crate) fn checked<T>(
        &mut self,
        verb: &'static str,
        run: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if self.core.shared.hooks.is_active {
            self.core.shared.inject_refusal(verb)?;
        }
        let outcome = run(self);
        match &outcome {
            Ok(_) => self.core.shared.findings.resolve(verb),
            Err(error) => self.core.shared.findings.refused(verb, error),
        }
        outcome
    }
}

impl Core {
    pub(crate) fn install_hooks(&mut self, rules: &[Rule]) {
        let Shared { hooks, keys, profile, findings, .. } = &mut self.shared;
        hooks.faults = Faults::new(rules);
        keys.hooks.relaxes = profile.relaxed_placement;
        keys.hooks.writes = (findings.check == Check::Fail).then(RefCell::default);
        keys.hooks.is_active = keys.hooks.relaxes || keys.hooks.writes.is_some();
        hooks.is_active = keys.hooks.is_active
            || profile.unusual_timing
            || profile.garbage_in_errors
            || !hooks.faults.is_empty();
    }

    /// The device is about to stop, or its process to exit.
    pub(crate) fn before_stop(&mut self) {
        self.shared.keys.hooks.settle();
        self.list_leaks(None);
    }

    /// Does what is due, and says whether the transports may send.
    #[inline]
    pub(crate) fn run_hooks(&mut self) -> bool {
        if !self.shared.hooks.is_active {
            return true;
        }
        self.raise_due_events();
        let shared = &mut self.shared;
        let due = shared.hooks.timing.take_due(shared.now);
        shared.release(due);
        shared.keys.hooks.placement.advance(shared.now);
        !shared.keys.hooks.placement.is_lagging()
    }

    /// The deadline of the hooks and of the `others`, who must wait while nothing may be sent.
    #[inline]
    pub(crate) fn deadline_with_hooks(&self, others: Option<Time>) -> Option<Time> {
        let Shared { hooks, keys, now, .. } = &self.shared;
        if !hooks.is_active {
            return others;
        }
        let own = Time::earliest(hooks.timing.deadline(), hooks.faults.deadline(*now));
        Time::earliest(own, keys.hooks.placement.deadline(*now).or(others))
    }
}

impl Shared {
    /// Whether a completion is kept from its queue for now.
    pub(crate) fn holds_back(&mut self, finished: Finished) -> bool {
        self.keys.hooks.settle();
        if !self.profile.unusual_timing || self.hooks.is_releasing {
            return false;
        }
        let Completion { qpn, status, opcode, .. } = finished.completion;
        match (finished.frees, status, opcode) {
            (Frees::OneReceive, ..) => self.hooks.timing.note_receive(qpn),
            (_, Status::Success, WcOpcode::Send) => {
                self.hooks.timing.hold(self.now, finished);
                return true;
            }
            _ => {
                let earlier = self.hooks.timing.take_all_of(qpn);
                self.release(earlier);
            }
        }
        false
    }

    fn release(&mut self, held: Vec<Finished>) {
        self.hooks.is_releasing = true;
        for Finished { owner, cq, completion, frees } in held {
            self.add_completion(owner, cq, completion, frees, false);
        }
        self.hooks.is_releasing = false;
    }

    pub(crate) fn after_reset(&mut self, qpn: Qpn) {
        self.hooks.timing.forget(qpn);
        self.hooks.loans.forget(qpn);
    }
}

impl Qp {
    /// The requests from index `first` on have just been posted.
    pub(crate) fn after_post_send(&mut self, shared: &mut Shared, first: usize) {
        for index in first..self.sq.wqes.len() {
            let (wqe, number) = (&self.sq.wqes[index], self.sq.completed + index as u64);
            self.lend(shared, number, wqe);
            if shared.profile.unusual_timing && matches!(wqe.op, SendOp::Bind(_)) {
                shared.hooks.timing.note_bind(shared.now, self.qpn, number);
            }
            if let Some(failure) = shared.hooks.faults.on_send(self.qpn) {
                self.doom(index, failure);
            }
        }
    }

    /// The program is about to be given `completion`.
    pub(crate) fn after_poll(
        &self,
        shared: &mut Shared,
        completion: &mut Completion,
        frees: Frees,
    ) {
        self.end_loans(shared, completion, frees);
        if shared.profile.garbage_in_errors && completion.status != Status::Success {
            profile::garble(completion);
        }
    }

    /// Whether the oldest request, a local one, must wait. The QP gets a turn when that is over.
    pub(crate) fn is_delayed(&mut self, shared: &mut Shared) -> bool {
        let until = shared.hooks.timing.bind_waits_until(shared.now, self.qpn, self.sq.completed);
        until.inspect(|&until| shared.timers.wake_by(self, until)).is_some()
    }
}
