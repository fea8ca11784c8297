//! The seam between identifiers and the transport under them.

use std::net::SocketAddr;

use softrnic_netdev::Host;
use softrnic_verbs::cm::{ConnParam, PortSpace};
use softrnic_verbs::{CmId, Mtu, QpAttr, QpState, Result};

use super::{Identifier, Identifiers};

/// A transport's connection set-up. An implementation borrows what it needs for one call.
///
/// The identifier exists, and is in the [phase](super::Phase) that the method names. A method that
/// fails changes nothing. Outcomes, whenever they come, go to [`Identifiers::report`] and
/// [`Identifiers::request`].
pub(crate) trait Connector {
    fn host(&mut self) -> &mut dyn Host;

    /// The MTU of a new route.
    fn path_mtu(&self) -> Mtu;

    /// Refuses a port space that the transport lacks.
    fn check_space(&self, _space: PortSpace) -> Result<()> {
        Ok(())
    }

    /// Reserves an address whose port is claimed already, and not 0. If the program asked for any
    /// port, so that this one `is_picked`, `EADDRINUSE` leads to a try with another.
    fn bind(
        &mut self,
        _id: CmId,
        _settings: &Identifier,
        _address: SocketAddr,
        _is_picked: bool,
    ) -> Result<()> {
        Ok(())
    }

    /// Starts to take requests for a bound identifier.
    fn listen(&mut self, _ids: &mut Identifiers, _id: CmId) -> Result<()> {
        Ok(())
    }

    /// In any phase that has a local address.
    fn qp_attr(&mut self, ids: &Identifiers, id: CmId, state: QpState) -> Result<QpAttr>;

    /// The route is resolved. On success the identifier becomes `Connecting`. This is called again
    /// after [`Identifiers::report_no_listener`].
    fn connect(&mut self, ids: &mut Identifiers, id: CmId, param: &ConnParam) -> Result<()>;

    /// This and the next four are for a `Connecting` identifier, whose state the transport checks.
    fn accept(&mut self, ids: &mut Identifiers, id: CmId, param: &ConnParam) -> Result<()>;

    fn reject(&mut self, ids: &mut Identifiers, id: CmId, private_data: &[u8]) -> Result<()>;

    fn establish(&mut self, ids: &mut Identifiers, id: CmId) -> Result<()>;

    fn notify_established(&mut self, ids: &mut Identifiers, id: CmId) -> Result<()>;

    fn disconnect(&mut self, ids: &mut Identifiers, id: CmId) -> Result<()>;

    /// The identifier, in any phase, is about to go: reject or disconnect its peer, and forget it.
    fn release(&mut self, ids: &mut Identifiers, id: CmId);
}
