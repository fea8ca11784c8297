//! Management inside a running device: its packets, its descriptors and its callers.

mod agent;
mod calls;
mod packets;
pub mod will;

use std::collections::BTreeMap;

use rand::Rng;
use rand::rngs::StdRng;
use softrnic_netdev::{Link, Time};
use softrnic_verbs::{CmChannelHandle, Psn};

pub use self::agent::Agent;
pub(crate) use self::packets::Arrived;
use self::will::Testator;

use crate::Config;
use crate::cm::{Connector, Identifiers};
use crate::core::{ContextId, Shared};
use crate::driver::Doorbell;
use crate::engine::Engine;
use crate::mad::{AgentId, Facts, Management};

/// QP1, and what the program has open on it.
pub(crate) struct Qp1 {
    management: Management,
    channel_bells: BTreeMap<CmChannelHandle, Doorbell>,
    agent_bells: BTreeMap<AgentId, Doorbell>,
    /// Only under `softrnic run`.
    testator: Option<Testator>,
    psn: Psn,
}

impl Qp1 {
    pub(crate) fn new(
        config: &Config,
        shared: &Shared,
        link: &mut dyn Link,
        random: &mut StdRng,
    ) -> Self {
        let device = shared.query_device();
        let facts = Facts {
            guid: device.node_guid,
            mtu: shared.active_mtu(),
            max_responder_resources: device.max_qp_rd_atom.try_into().unwrap_or(u8::MAX),
            max_initiator_depth: device.max_qp_init_rd_atom.try_into().unwrap_or(u8::MAX),
            ack_delay: device.local_ca_ack_delay,
        };
        let is_simulated = link.descriptors().is_none();
        Self {
            management: Management::new(link.host(), facts, config.traps_to, random.random()),
            channel_bells: BTreeMap::new(),
            agent_bells: BTreeMap::new(),
            testator: Testator::new(&config.name).filter(|_| !is_simulated),
            psn: Psn::default(),
        }
    }

    pub(crate) fn ids(&mut self) -> &mut Identifiers {
        &mut self.management.ids
    }

    pub(crate) fn deadline(&self) -> Option<Time> {
        Time::earliest(self.management.deadline(), self.management.ids.next_attempt())
    }

    /// Whether datagrams wait for room on the link.
    pub(crate) fn is_congested(&self) -> bool {
        self.management.outgoing().is_some()
    }

    /// A forked child must neither write its parent's will nor keep it from being read.
    pub(crate) fn after_fork(&mut self) {
        self.testator = None;
    }

    /// Brings the descriptors and the will up to date.
    fn publish(&mut self) {
        let Management { ids, layer, connections, .. } = &mut self.management;
        while let Some((connection, farewell)) = connections.next_changed_farewell() {
            if let Some(testator) = &mut self.testator {
                testator.record(connection, farewell.as_ref());
            }
        }
        while let Some((channel, has_events)) = ids.next_changed_channel() {
            signal(self.channel_bells.get_mut(&channel), has_events);
        }
        while let Some((agent, has_events)) = layer.next_changed_agent() {
            signal(self.agent_bells.get_mut(&agent), has_events);
        }
    }
}

fn signal(doorbell: Option<&mut Doorbell>, has_events: bool) {
    match doorbell {
        Some(doorbell) if has_events => doorbell.ring(),
        Some(doorbell) => doorbell.silence(),
        None => {}
    }
}

impl Engine {
    /// Runs `call` with the identifiers and the connection set-up of the device's transport.
    fn with_connector<T>(
        &mut self,
        call: impl FnOnce(&mut Identifiers, &mut dyn Connector) -> T,
    ) -> T {
        if let Some((mut rnic, ids)) = self.rnic() {
            return call(ids, &mut rnic);
        }
        let (ids, mut roce) = self.qp1.management.roce(self.core.shared.now, self.link.host());
        call(ids, &mut roce)
    }

    fn destroy_event_channel(&mut self, channel: CmChannelHandle) {
        self.with_connector(|ids, transport| ids.destroy_channel(transport, channel));
        self.qp1.channel_bells.remove(&channel);
    }

    /// Destroys the identifiers and event channels that `owner` has left.
    pub(crate) fn close_event_channels(&mut self, owner: ContextId) {
        for channel in self.qp1.management.ids.channels_of(owner.0) {
            self.destroy_event_channel(channel);
        }
    }

    pub(crate) fn manage_port_change(&mut self) {
        let shared = &self.core.shared;
        self.qp1.management.port_changed(shared.now, self.link.host(), shared.active_mtu());
    }

    /// Ends the connections of a process that exits. Under `softrnic run` those in use are left to
    /// the will, so that they work until the last exit handler has run.
    pub(crate) fn end_connections(&mut self) {
        let spare_open = self.qp1.testator.as_ref().is_some_and(Testator::has_executor);
        let (ids, mut roce) = self.qp1.management.roce(self.core.shared.now, self.link.host());
        roce.abandon_all(ids, spare_open);
    }
}
