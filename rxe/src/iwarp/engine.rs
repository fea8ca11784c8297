//! Where the transport meets the engine.

use softrnic_netdev::Link;
use softrnic_netdev::stream::{Observers, Streams};
use softrnic_verbs::Result;

use super::Rnic;
use crate::Config;
use crate::cm::Identifiers;
use crate::device::attachment;
use crate::engine::Engine;

/// Puts TCP on `link`.
pub(crate) fn add_streams(
    config: &Config,
    link: Box<dyn Link>,
    observers: Observers<'_>,
) -> Result<Box<dyn Link>> {
    Ok(Box::new(match link.descriptors() {
        Some(_) => Streams::open(link, &attachment(config), observers)?,
        None => Streams::simulated(link, observers)?,
    }))
}

impl Engine {
    /// The transport and the identifiers, unless the device is RoCE or a forked child's copy.
    pub(crate) fn rnic(&mut self) -> Option<(Rnic<'_>, &mut Identifiers)> {
        let streams = self.link.streams()?;
        Some((Rnic { state: &mut self.iwarp, core: &mut self.core, streams }, self.qp1.ids()))
    }
}
