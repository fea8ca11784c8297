//! The device without I/O or a clock: objects, queues and keys, with a transport under each QP.
//!
//! Packets, work requests and the time go in; packets, completions and a deadline come out.

mod address;
mod counters;
mod events;
mod multicast;
mod port;
mod refusals;
mod table;
mod timers;
mod unpolled;

use std::collections::VecDeque;
use std::sync::Arc;

use rand::rngs::StdRng;
use rustc_hash::FxHashMap;
use softrnic_netdev::{Host, PortStatus, Time};
use softrnic_verbs::{AsyncEvent, CqHandle, EventKind, Qpn, Subject, Transport};

pub(crate) use address::{Ah, Path};
pub use counters::Counters;
pub(crate) use events::EventQueue;
pub(crate) use refusals::{exhausted, unknown, within};
use table::Table;
use timers::Timers;

use crate::check::{Findings, Hooks};
use crate::memory::{DeviceMemory, Keys};
use crate::profile::Profile;
use crate::qp::{QpNumbers, QueuePair};
use crate::qp1::Arrived;
use crate::queues::{Channel, Cq, Srq};
use crate::roce;

/// Names an open context, which owns the objects that it creates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ContextId(pub(crate) u32);

/// All state of one device in one process.
pub(crate) struct Core {
    pub(crate) qps: FxHashMap<Qpn, Box<QueuePair>>,
    pub(crate) qp_numbers: QpNumbers,
    pub(crate) groups: multicast::Groups,
    pub(crate) shared: Shared,
}

/// Everything but the QPs, so that one QP and all of this can be borrowed together.
pub(crate) struct Shared {
    /// The time of the call or packet being handled.
    pub(crate) now: Time,
    pub(crate) profile: Arc<Profile>,
    pub(crate) transport: Transport,
    pub(crate) port: PortStatus,
    pub(crate) contexts: FxHashMap<ContextId, EventQueue<AsyncEvent>>,
    pub(crate) pds: Table<()>,
    pub(crate) keys: Keys,
    pub(crate) device_memory: Table<DeviceMemory>,
    pub(crate) ahs: Table<Ah>,
    pub(crate) channels: Table<Channel>,
    pub(crate) cqs: Table<Cq>,
    pub(crate) srqs: Table<Srq>,
    /// CQs that have overrun, and whose QPs have yet to be failed.
    pub(crate) overrun: Vec<CqHandle>,
    pub(crate) timers: Timers,
    /// QPs that may have something to send, in the order of their turns.
    pub(crate) ready: VecDeque<Qpn>,
    pub(crate) roce: roce::Scheduler,
    pub(crate) unpolled: unpolled::Unpolled,
    pub(crate) for_management: Vec<Arrived>,
    pub(crate) counters: Counters,
    pub(crate) findings: Findings,
    pub(crate) hooks: Hooks,
}

impl Core {
    pub(crate) fn new(
        profile: Arc<Profile>,
        transport: Transport,
        port: PortStatus,
        findings: Findings,
        random: &mut StdRng,
    ) -> Self {
        let limits = &profile.device;
        let shared = Shared {
            now: Time::default(),
            transport,
            port,
            contexts: FxHashMap::default(),
            pds: Table::new("protection domain", "max_pd", limits.max_pd),
            keys: Keys::new(random),
            device_memory: Table::new("device memory allocation", "limit", u32::MAX),
            ahs: Table::new("address handle", "max_ah", limits.max_ah),
            channels: Table::new("completion channel", "limit", u32::MAX),
            cqs: Table::new("completion queue", "max_cq", limits.max_cq),
            srqs: Table::new("shared receive queue", "max_srq", limits.max_srq),
            overrun: Vec::new(),
            timers: Timers::default(),
            ready: VecDeque::new(),
            roce: roce::Scheduler::default(),
            unpolled: unpolled::Unpolled::default(),
            for_management: Vec::new(),
            counters: Counters::default(),
            findings,
            hooks: Hooks::default(),
            profile,
        };
        let (qps, groups) = Default::default();
        Self { qps, qp_numbers: QpNumbers::default(), groups, shared }
    }

    /// Destroys whatever `owner` has left, users before what they use.
    pub(crate) fn close_context(&mut self, owner: ContextId, host: &mut dyn Host) {
        let qps: Vec<Qpn> =
            self.qps.iter().filter(|(_, pair)| pair.qp.owner == owner).map(|(&n, _)| n).collect();
        self.detach_everywhere(&qps, host);
        for qpn in qps {
            self.destroy_qp(owner, qpn).ok();
        }
        let shared = &mut self.shared;
        shared.free_keys_of(owner);
        shared.srqs.remove_all(owner);
        shared.cqs.remove_all(owner);
        shared.channels.remove_all(owner);
        shared.ahs.remove_all(owner);
        shared.device_memory.remove_all(owner);
        shared.pds.remove_all(owner);
        shared.contexts.remove(&owner);
    }

    /// Runs the timers that are due.
    pub(crate) fn run_timers(&mut self) {
        while let Some(qpn) = self.shared.timers.pop_due(self.shared.now) {
            if let Some(pair) = self.qps.get_mut(&qpn) {
                pair.qp.timer = None;
                pair.on_timer(&mut self.shared);
            }
        }
    }

    /// When the core next has something to do without being called.
    pub(crate) fn deadline(&self) -> Option<Time> {
        let shared = &self.shared;
        if !shared.ready.is_empty() {
            return Some(shared.now);
        }
        Time::earliest(shared.timers.next(), shared.roce.deadline(shared.now))
    }
}

impl Shared {
    /// Raises an asynchronous event in one context.
    pub(crate) fn raise(&mut self, owner: ContextId, kind: EventKind, subject: Subject) {
        if let Some(events) = self.contexts.get_mut(&owner) {
            events.push(AsyncEvent { kind, subject });
        }
    }

    /// Raises an asynchronous event in every context.
    pub(crate) fn raise_everywhere(&mut self, kind: EventKind, subject: Subject) {
        for events in self.contexts.values_mut() {
            events.push(AsyncEvent { kind, subject });
        }
    }

    /// Drops the waiting events about an object that is being destroyed.
    pub(crate) fn forget_events(&mut self, owner: ContextId, subject: Subject) {
        if let Some(events) = self.contexts.get_mut(&owner) {
            events.retain(|event| event.subject != subject);
        }
    }
}
