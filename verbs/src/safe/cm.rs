//! Connecting queue pairs by IP address and port.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::wait::PATIENCE;
use super::{Device, QueuePair, debug_as, lock};
use crate::cm::{CmEvent, CmEventKind, CmOption, ConnParam, ConnectionManager, PortSpace};
use crate::{CmChannelHandle, CmId, Error, NewChannel, QpAttr, QpState, Result};

/// An identifier, alone on its event channel.
pub(super) struct Identifier {
    device: Device,
    channel: NewChannel<CmChannelHandle>,
    id: CmId,
}

impl Identifier {
    /// `place` puts an identifier on the new channel.
    fn new(
        device: &Device,
        place: impl FnOnce(&dyn ConnectionManager, CmChannelHandle) -> Result<CmId>,
    ) -> Result<Self> {
        let manager = device.verbs().connection_manager()?;
        let channel = manager.create_event_channel()?;
        let id = place(manager, channel.handle).inspect_err(|_| {
            let _ = manager.destroy_event_channel(channel.handle);
        })?;
        Ok(Self { device: device.clone(), channel, id })
    }

    fn create(device: &Device) -> Result<Self> {
        Self::new(device, |manager, channel| manager.create_id(channel, PortSpace::Tcp))
    }

    fn manager(&self) -> Result<&dyn ConnectionManager> {
        self.device.verbs().connection_manager()
    }

    /// Waits for an event of one of `kinds`. Any other that ends the attempt is an error.
    fn expect(&self, what: &str, kinds: &[CmEventKind], timeout: Duration) -> Result<CmEvent> {
        let manager = self.manager()?;
        self.device.clock.wait(what, timeout, Some(self.channel.fd), || {
            while let Some(event) = manager.next_event(self.channel.handle)? {
                if kinds.contains(&event.kind) {
                    return Ok(Some(event));
                }
                check_harmless(&event)?;
            }
            Ok(None)
        })
    }

    fn advance(&self, qp: &QueuePair, state: QpState) -> Result<()> {
        qp.modify(&self.manager()?.qp_attr(self.id, state)?)
    }

    /// Takes `qp` to RTS. `param` is this side's answer, if it accepts.
    fn make_ready(&self, qp: &QueuePair, param: Option<&ConnParam>) -> Result<()> {
        // The access rights follow from the negotiated depths, which are known only now.
        self.advance(qp, QpState::Init)?;
        let mut rtr = self.manager()?.qp_attr(self.id, QpState::Rtr)?;
        rtr.max_dest_rd_atomic = param.map(|p| p.responder_resources).or(rtr.max_dest_rd_atomic);
        rtr.min_rnr_timer = Some(qp.0.options.rnr_timer);
        qp.modify(&rtr)?;
        let mut rts = self.manager()?.qp_attr(self.id, QpState::Rts)?;
        rts.max_rd_atomic = param.map(|p| p.initiator_depth).or(rts.max_rd_atomic);
        qp.modify(&rts)
    }
}

impl Drop for Identifier {
    fn drop(&mut self) {
        let _ = self.manager().and_then(|cm| cm.destroy_event_channel(self.channel.handle));
    }
}

fn check_harmless(event: &CmEvent) -> Result<()> {
    let errno = match event.kind {
        CmEventKind::Rejected => libc::ECONNREFUSED,
        CmEventKind::Disconnected => libc::ECONNRESET,
        CmEventKind::DeviceRemoval => libc::ENODEV,
        CmEventKind::ConnectError => libc::ECONNABORTED,
        CmEventKind::AddressError | CmEventKind::RouteError | CmEventKind::Unreachable => {
            libc::EHOSTUNREACH
        }
        _ => return Ok(()),
    };
    let mut message = format!("the connection ended in {} (status {})", event.kind, event.status);
    if !event.reason.is_empty() {
        message = format!("{message}: {}", event.reason);
    }
    Err(Error::new(errno, message))
}

/// A port that takes connection requests.
pub struct Listener {
    identifier: Identifier,
    address: SocketAddr,
}

debug_as!(Listener, address);

impl Device {
    /// Listens on `address`, which may be a wildcard and may have port 0.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        let identifier = Identifier::create(self)?;
        let manager = identifier.manager()?;
        manager.bind(identifier.id, address)?;
        manager.listen(identifier.id, 0)?;
        let address = manager.route(identifier.id)?.local.unwrap_or(address);
        Ok(Listener { identifier, address })
    }
}

impl Listener {
    /// The address, with the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next request. Fails with `ETIMEDOUT`.
    pub fn wait(&self, timeout: Duration) -> Result<ConnectRequest> {
        let kinds = [CmEventKind::ConnectRequest];
        let event = self.identifier.expect("connection request", &kinds, timeout)?;
        let identifier = Identifier::new(&self.identifier.device, |manager, channel| {
            manager.migrate_id(event.id, channel).map(|()| event.id)
        })?;
        Ok(ConnectRequest { identifier, param: event.param })
    }
}

/// A peer's request for a connection. Dropping it rejects it.
pub struct ConnectRequest {
    identifier: Identifier,
    param: ConnParam,
}

debug_as!(ConnectRequest, private_data);

impl ConnectRequest {
    /// The peer's private data, which RoCE pads with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.param.private_data
    }

    /// The peer's address.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.identifier.manager().ok()?.route(self.identifier.id).ok()?.peer
    }

    /// Connects `qp` to the peer, without waiting: [`QueuePair::wait_connected`] does that.
    pub fn accept(self, qp: &QueuePair, private_data: &[u8]) -> Result<()> {
        let Self { identifier, param: asked } = self;
        identifier.device.check_owns("queue pair", qp.device())?;
        let mut param = qp.conn_param(private_data)?;
        param.responder_resources = param.responder_resources.min(asked.responder_resources);
        param.initiator_depth = param.initiator_depth.min(asked.initiator_depth);
        if qp.device().is_iwarp()? {
            identifier.advance(qp, QpState::Init)?;
        } else {
            identifier.make_ready(qp, Some(&param))?;
        }
        identifier.manager()?.accept(identifier.id, &param)?;
        *lock(&qp.0.connection) = Some(Arc::new(identifier));
        Ok(())
    }

    /// Refuses the connection.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.identifier.manager()?.reject(self.identifier.id, private_data)
    }
}

impl QueuePair {
    /// Connects to the listener at `peer`, and returns its private data. A refusal gives
    /// `ECONNREFUSED`, a silent host `EHOSTUNREACH` or `ETIMEDOUT`.
    pub fn connect(
        &self,
        peer: SocketAddr,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>> {
        self.start_connect(peer, private_data, timeout)?;
        self.wait_connected(timeout)
    }

    /// The first half of [`Self::connect`]: finds the route, within `timeout`, and asks.
    pub fn start_connect(
        &self,
        peer: SocketAddr,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<()> {
        let identifier = Identifier::create(self.device())?;
        let (manager, id) = (identifier.manager()?, identifier.id);
        if !self.device().is_iwarp()? {
            manager.set_option(id, CmOption::AckTimeout(self.0.options.ack_timeout))?;
        }
        manager.resolve_address(id, None, peer, timeout)?;
        identifier.expect("address", &[CmEventKind::AddressResolved], timeout)?;
        manager.resolve_route(id, timeout)?;
        identifier.expect("route", &[CmEventKind::RouteResolved], timeout)?;
        identifier.advance(self, QpState::Init)?;
        manager.connect(id, &self.conn_param(private_data)?)?;
        *lock(&self.0.connection) = Some(Arc::new(identifier));
        Ok(())
    }

    /// Waits until the connection that was started or accepted is ready, and returns the private
    /// data of the peer's answer.
    pub fn wait_connected(&self, timeout: Duration) -> Result<Vec<u8>> {
        let identifier = self.connection()?;
        let kinds = [CmEventKind::ConnectResponse, CmEventKind::Established];
        let event = identifier.expect("connection", &kinds, timeout)?;
        if event.kind == CmEventKind::ConnectResponse {
            identifier.make_ready(self, None)?;
            identifier.manager()?.establish(identifier.id)?;
        }
        Ok(event.param.private_data)
    }

    /// Ends the connection, which flushes the queue pair's requests.
    pub fn disconnect(&self) -> Result<()> {
        let identifier = self.connection()?;
        self.flush_after_connection()?;
        identifier.manager()?.disconnect(identifier.id)
    }

    /// Waits until either side has ended the connection, which flushes the queue pair's requests.
    pub fn wait_disconnected(&self, timeout: Duration) -> Result<()> {
        let identifier = self.connection()?;
        identifier.expect("disconnection", &[CmEventKind::Disconnected], timeout)?;
        self.flush_after_connection()?;
        // This answers a peer that asked, and is refused if this side did.
        let _ = identifier.manager()?.disconnect(identifier.id);
        Ok(())
    }

    pub(super) fn pair_through_manager(&self, other: &Self) -> Result<()> {
        let listener = other.device().listen((other.device().address()?, 0).into())?;
        self.start_connect(listener.address(), &[], PATIENCE)?;
        listener.wait(PATIENCE)?.accept(other, &[])?;
        self.wait_connected(PATIENCE)?;
        other.wait_connected(PATIENCE).map(drop)
    }

    /// On iWARP the provider does this.
    fn flush_after_connection(&self) -> Result<()> {
        if self.device().is_iwarp()? { Ok(()) } else { self.modify(&QpAttr::to(QpState::Error)) }
    }

    fn connection(&self) -> Result<Arc<Identifier>> {
        lock(&self.0.connection).clone().ok_or_else(|| {
            let message =
                format!("QP {} has neither started nor accepted a connection", self.qpn());
            Error::new(libc::ENOTCONN, message)
        })
    }

    fn conn_param(&self, private_data: &[u8]) -> Result<ConnParam> {
        let (options, depth) = (&self.0.options, self.read_depth()?);
        Ok(ConnParam {
            qpn: self.qpn(),
            private_data: private_data.into(),
            responder_resources: depth,
            initiator_depth: depth,
            retry_count: options.retry_count,
            rnr_retry_count: options.rnr_retry,
            flow_control: true,
            srq: options.srq.is_some(),
        })
    }
}
