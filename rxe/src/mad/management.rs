//! All that lives on QP1, as the engine sees it.

use std::net::IpAddr;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use softrnic_netdev::{Claim, Host, Time};
use softrnic_verbs::{Mtu, Qpn};
use softrnic_wire::mad::{Mad, class, method, performance, status};

use super::hook::{Verdict, process_mad};
use super::traps::Traps;
use super::{Layer, Outgoing, Received, Registration, steering};
use crate::cm::{Connections, Identifiers, Roce};

/// How many datagrams may wait for a congested link before arriving ones are dropped.
const MAX_OUTBOX: usize = 16_384;

/// What the connection manager tells peers about the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    pub(crate) guid: u64,
    /// The port's active MTU.
    pub(crate) mtu: Mtu,
    pub(crate) max_responder_resources: u8,
    pub(crate) max_initiator_depth: u8,
    pub(crate) ack_delay: u8,
}

pub(crate) struct Management {
    pub(crate) ids: Identifiers,
    pub(crate) layer: Layer,
    pub(crate) connections: Connections,
    facts: Facts,
    traps: Traps,
}

impl Management {
    /// Outside a simulation `seed` must be new each time, or peers take a restarted program's
    /// requests for duplicates.
    pub(crate) fn new(host: &dyn Host, facts: Facts, traps_to: Option<IpAddr>, seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let mut layer = Layer::new(random.random());
        // The hook answers for this agent.
        let (version, methods) = (performance::CLASS_VERSION, [method::GET, method::SET]);
        layer.register_everywhere(&Registration::new(class::PERFORMANCE, version, &methods));
        Self {
            ids: Identifiers::new(random.random()),
            connections: Connections::new(&mut layer, random.random()),
            traps: Traps::new(&mut layer, traps_to, host.status().up),
            layer,
            facts,
        }
    }

    /// The identifiers, with RoCE's connection set-up under them.
    pub(crate) fn roce<'a>(
        &'a mut self,
        now: Time,
        host: &'a mut dyn Host,
    ) -> (&'a mut Identifiers, Roce<'a>) {
        let Self { ids, layer, connections, facts, .. } = self;
        (ids, Roce { now, host, layer, table: connections, facts: *facts })
    }

    /// Takes a datagram for QP1. `shared` says that the other processes have got it too.
    pub(crate) fn receive(
        &mut self,
        now: Time,
        host: &mut dyn Host,
        received: Received,
        shared: bool,
    ) {
        if self.is_overloaded() || shared && !self.is_concerned(host, &received.mad) {
            return;
        }
        let answer = match process_mad(host, &received.mad) {
            Verdict::Answer(mad) => Some(Outgoing::answer(&received, *mad)),
            Verdict::Consume => None,
            Verdict::Pass => self.layer.deliver(received).map(|unclaimed| {
                Outgoing::answer(&unclaimed, unclaimed.mad.response(status::UNSUPPORTED))
            }),
        };
        if let Some(answer) = answer {
            self.layer.send(answer);
        }
        self.run_agents(now, host);
    }

    fn is_concerned(&mut self, host: &mut dyn Host, mad: &Mad) -> bool {
        match steering::owner(mad) {
            None => true,
            Some(Claim::Manager) => self.layer.is_manager(host),
            Some(owner) if self.layer.holds(owner) || self.ids.holds(owner) => true,
            Some(owner) => self.layer.is_manager(host) && !host.is_claimed(owner),
        }
    }

    /// Notes that a connected queue pair has received data, which confirms its connection.
    pub(crate) fn first_packet(&mut self, now: Time, host: &mut dyn Host, qpn: Qpn) {
        let (ids, mut roce) = self.roce(now, host);
        roce.first_packet(ids, qpn);
    }

    pub(crate) fn port_changed(&mut self, now: Time, host: &dyn Host, mtu: Mtu) {
        self.facts.mtu = mtu;
        self.traps.port_changed(now, &mut self.layer, host.status().up);
    }

    /// When [`Self::tick`] next has work.
    pub(crate) fn deadline(&self) -> Option<Time> {
        let agents = Time::earliest(self.connections.deadline(), self.traps.due);
        Time::earliest(self.layer.deadline(), agents)
    }

    pub(crate) fn tick(&mut self, now: Time, host: &mut dyn Host) {
        self.layer.tick(now);
        self.run_agents(now, host);
    }

    fn run_agents(&mut self, now: Time, host: &mut dyn Host) {
        self.traps.tick(now, host, &mut self.layer);
        let (ids, mut roce) = self.roce(now, host);
        roce.run(ids);
    }

    /// The next datagram to send. It stays the next until [`Self::sent`].
    pub(crate) fn outgoing(&self) -> Option<&Outgoing> {
        self.layer.outbox.front()
    }

    pub(crate) fn sent(&mut self) {
        self.layer.outbox.pop_front();
    }

    pub(crate) fn is_overloaded(&self) -> bool {
        self.layer.outbox.len() >= MAX_OUTBOX
    }
}
