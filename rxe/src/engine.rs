//! A core joined to its link. Real threads and the simulation both drive this.

use std::sync::Arc;

use rand::rngs::StdRng;
use softrnic_netdev::capture::Capture;
use softrnic_netdev::fault::{self, Carrier, Rule};
use softrnic_netdev::stream::Observers;
use softrnic_netdev::{Link, Time};
use softrnic_verbs::{Error, Result, Transport};

use crate::Config;
use crate::check::Findings;
use crate::core::Core;
use crate::iwarp::{self, Iwarp};
use crate::profile::Profile;
use crate::qp1::Qp1;

/// Packets handled before their acknowledgements leave and their completions can be polled.
const RECEIVE_BATCH: usize = 32;

pub(crate) struct Engine {
    pub(crate) core: Core,
    pub(crate) link: Box<dyn Link>,
    pub(crate) qp1: Qp1,
    pub(crate) iwarp: Iwarp,
}

impl Engine {
    /// `fault_seed` decides which packets the fault rules hit; `random` everything else.
    pub(crate) fn new(
        config: &Config,
        link: Box<dyn Link>,
        fault_seed: u64,
        random: &mut StdRng,
    ) -> Result<Self> {
        let parse = |text: &String| {
            let rule =
                text.parse::<Rule>().and_then(|rule| rule.check(Carrier::Roce).map(|()| rule));
            rule.map_err(|error| Error::invalid(error.to_string()))
        };
        let rules = config.faults.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let mut profile = Profile::load(config.profile.as_deref())?;
        let capture = config.capture.as_deref().map(Capture::open).transpose()?;
        let is_iwarp = config.transport == Transport::Iwarp;
        let mut link = if is_iwarp {
            iwarp::narrow_profile(&mut profile);
            iwarp::add_streams(
                config,
                link,
                Observers { rules: &rules, seed: fault_seed, capture },
            )?
        } else {
            fault::wrap(link, &rules, fault_seed, capture)
        };
        let (port, findings) = (link.host().status().clone(), Findings::new(config.check));
        let mut core = Core::new(Arc::new(profile), config.transport, port, findings, random);
        core.install_hooks(&rules);
        if !is_iwarp {
            link = core.shared.hooks.faults.wrap(link);
        }
        let qp1 = Qp1::new(config, &core.shared, &mut *link, random);
        Ok(Self { core, link, qp1, iwarp: Iwarp::new(config.mpa.parse()?) })
    }

    pub(crate) fn now(&self) -> Time {
        self.core.shared.now
    }

    /// Handles the packets that have come and the timers that are due. True if packets came.
    pub(crate) fn receive(&mut self) -> bool {
        let Self { core, link, .. } = self;
        let errors = |core: &Core| core.shared.counters.malformed + core.shared.counters.bad_icrc;
        let errors_before = errors(core);
        let count = link
            .receive(core.shared.now, RECEIVE_BATCH, &mut |arrival| core.receive_packet(arrival));
        if errors(core) != errors_before {
            link.host().count_receive_errors(errors(core) - errors_before);
        }
        core.run_timers();
        if let Some((mut rnic, ids)) = self.rnic() {
            rnic.receive(ids);
        }
        self.receive_mads();
        count > 0
    }

    /// Sends what can be sent. Every use of the engine ends with this, so an acknowledgement has
    /// left before the completion that goes with it can be polled.
    pub(crate) fn transmit(&mut self) {
        self.core.fail_overrun_qps();
        if self.core.run_hooks() {
            match self.rnic() {
                Some((mut rnic, ids)) => rnic.transmit(ids),
                None => self.core.transmit_packets(&mut *self.link),
            }
        }
        self.core.fail_overrun_qps();
        self.transmit_mads();
        self.link.flush(self.core.shared.now);
    }

    /// Follows the host's changes.
    pub(crate) fn service(&mut self) {
        if self.link.service(self.now()) {
            let mut status = self.link.host().status().clone();
            status.up &= !self.core.shared.hooks.faults.is_port_down();
            self.core.shared.update_port(status);
            self.manage_port_change();
        }
    }

    /// When the engine next needs driving although no packet comes.
    pub(crate) fn deadline(&self) -> Option<Time> {
        let core = self.core.deadline_with_hooks(self.core.deadline());
        let deadlines = [core, self.qp1.deadline(), self.iwarp.deadline(), self.link.deadline()];
        deadlines.into_iter().flatten().min()
    }

    /// One step of stopping. True while more steps would still deliver something.
    pub(crate) fn wind_down(&mut self) -> bool {
        self.core.before_stop();
        if let Some((mut rnic, ids)) = self.rnic() {
            rnic.close_all(ids);
            // TCP gets on only while its acknowledgements are read.
            self.receive();
            self.transmit();
            self.link.drain(self.now());
            return self.link.streams().is_some_and(|streams| streams.undelivered() > 0);
        }
        self.end_connections();
        self.transmit();
        self.link.drain(self.now());
        let shared = &self.core.shared;
        !shared.ready.is_empty() || shared.roce.is_congested() || self.qp1.is_congested()
    }
}
