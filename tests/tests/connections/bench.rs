//! Simulated processes that use the connection manager's trait directly.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pcap_file::pcapng::{Block, PcapNgReader};
use softrnic_rxe::sim::{Fabric, SimulatedHost};
use softrnic_rxe::{Config, Device, config::Check};
use softrnic_verbs::cm::{CmEvent, CmEventKind, ConnParam, ConnectionManager, PortSpace};
use softrnic_verbs::{CmChannelHandle, CmId, NewChannel, Qpn, Result, Verbs};
use softrnic_wire::mad::cm::Message;
use softrnic_wire::mad::{MAD_LEN, Mad};

pub(crate) const PORT: u16 = 7471;
/// Many round trips, and less than any timer.
pub(crate) const MOMENT: Duration = Duration::from_millis(1);

pub(crate) struct Process {
    pub(crate) fabric: Fabric,
    pub(crate) host: SimulatedHost,
    pub(crate) device: Device,
    pub(crate) context: Arc<dyn Verbs>,
    pub(crate) channel: NewChannel<CmChannelHandle>,
}

pub(crate) fn faults(rules: &[&str]) -> Config {
    let faults = rules.iter().map(|rule| rule.to_string()).collect();
    Config { faults, check: Check::Off, ..Config::default() }
}

/// A server and a client, on two hosts.
pub(crate) fn pair() -> (Process, Process) {
    pair_with(1, &faults(&[]), &faults(&[]))
}

pub(crate) fn pair_with(seed: u64, server: &Config, client: &Config) -> (Process, Process) {
    let fabric = Fabric::new(seed);
    let start = |config| Process::new(&fabric, fabric.add_host(), config);
    (start(server), start(client))
}

pub(crate) fn param(qpn: u32, private_data: &[u8]) -> ConnParam {
    let mut param = ConnParam::default();
    (param.qpn, param.private_data) = (Qpn::new(qpn), private_data.into());
    param
}

pub(crate) fn errno<T: std::fmt::Debug>(outcome: Result<T>) -> i32 {
    outcome.unwrap_err().errno()
}

pub(crate) fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

impl Process {
    pub(crate) fn new(fabric: &Fabric, host: SimulatedHost, config: &Config) -> Self {
        let device = fabric.open(host, config).unwrap();
        let context = device.context().unwrap();
        let channel = context.connection_manager().unwrap().create_event_channel().unwrap();
        Self { fabric: fabric.clone(), host, device, context, channel }
    }

    /// Another process on the same host.
    pub(crate) fn neighbour(&self) -> Self {
        Self::new(&self.fabric, self.host, &faults(&[]))
    }

    pub(crate) fn cm(&self) -> &dyn ConnectionManager {
        self.context.connection_manager().unwrap()
    }

    pub(crate) fn address(&self) -> SocketAddr {
        SocketAddr::new(IpAddr::V4(self.host.ipv4), PORT)
    }

    pub(crate) fn id(&self, space: PortSpace) -> CmId {
        self.cm().create_id(self.channel.handle, space).unwrap()
    }

    pub(crate) fn listen_on(&self, space: PortSpace, address: SocketAddr, backlog: u32) -> CmId {
        let id = self.id(space);
        self.cm().bind(id, address).unwrap();
        self.cm().listen(id, backlog).unwrap();
        id
    }

    pub(crate) fn listen(&self) -> CmId {
        self.listen_on(PortSpace::Tcp, self.address(), 0)
    }

    /// An identifier whose route to `peer` is resolved. No other event may be waiting.
    pub(crate) fn route_to(&self, space: PortSpace, peer: SocketAddr) -> CmId {
        let id = self.id(space);
        self.cm().resolve_address(id, None, peer, MOMENT).unwrap();
        self.cm().resolve_route(id, MOMENT).unwrap();
        for kind in [CmEventKind::AddressResolved, CmEventKind::RouteResolved] {
            assert_eq!(self.poll().map(|event| event.kind), Some(kind));
        }
        id
    }

    pub(crate) fn ask(&self, peer: SocketAddr, qpn: u32) -> CmId {
        let id = self.route_to(PortSpace::Tcp, peer);
        self.cm().connect(id, &param(qpn, b"")).unwrap();
        id
    }

    /// Connects to a server that listens, and returns both ends, this one first.
    pub(crate) fn connect(&self, server: &Self, qpn: u32) -> (CmId, CmId) {
        let active = self.ask(server.address(), qpn);
        let passive = server.expect(CmEventKind::ConnectRequest).id;
        server.cm().accept(passive, &param(qpn + 1, b"")).unwrap();
        self.expect(CmEventKind::ConnectResponse);
        self.cm().establish(active).unwrap();
        server.expect(CmEventKind::Established);
        (active, passive)
    }

    pub(crate) fn poll(&self) -> Option<CmEvent> {
        self.cm().next_event(self.channel.handle).unwrap()
    }

    /// The next event, which must come within a moment.
    #[track_caller]
    pub(crate) fn expect(&self, kind: CmEventKind) -> CmEvent {
        self.fabric.run_for(MOMENT);
        let event = self.poll().unwrap_or_else(|| panic!("no {kind}"));
        assert_eq!(event.kind, kind, "{event:?}");
        event
    }

    #[track_caller]
    pub(crate) fn expect_no_listener(&self) {
        self.fabric.run_for(Duration::from_millis(155));
        assert_eq!(self.expect(CmEventKind::Rejected).status, 8);
    }

    /// Runs until nothing is left to happen, and lists the events with their statuses.
    pub(crate) fn rest(&self) -> Vec<(CmEventKind, i32)> {
        while self.fabric.step() {}
        std::iter::from_fn(|| self.poll()).map(|event| (event.kind, event.status)).collect()
    }
}

/// The connection manager's messages in a capture, with their transaction IDs.
pub(crate) fn captured(path: &Path) -> Vec<(Message, u64)> {
    let mut reader = PcapNgReader::new(File::open(path).unwrap()).unwrap();
    let mut messages = Vec::new();
    while let Some(block) = reader.next_block() {
        if let Block::EnhancedPacket(packet) = block.unwrap() {
            let before_icrc = &packet.data[..packet.data.len() - 4];
            let mad = Mad::from_bytes(before_icrc.last_chunk::<MAD_LEN>().unwrap());
            messages.push((Message::parse(&mad).unwrap(), mad.transaction));
        }
    }
    messages
}
