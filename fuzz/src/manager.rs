//! The connection manager under forged messages, mixed with any calls of its program. Once the
//! program has let go, the device must fall silent and listen again.

use std::net::SocketAddr;
use std::time::Duration;

use arbitrary::Arbitrary;
use softrnic_verbs::cm::{CmEventKind, ConnParam, ConnectionManager, PortSpace};
use softrnic_verbs::safe::{QpOptions, QueuePair};
use softrnic_verbs::{CmChannelHandle, CmId, Psn, QpState, Qpn, Result};
use softrnic_wire::mad::cm::{Drep, Dreq, Message, Mra, Rej, Rep, Req, Rtu, SidrRep, SidrReq};
use softrnic_wire::mad::{IP_HEADER_LEN, IpHeader, MAD_LEN, Mad, QKEY, Service};
use softrnic_wire::roce::{Bth, Deth, Headers, Opcode};

use crate::intruder::{Intruder, steps};

const PORT: u16 = 7000;
const UD_SEND: u8 = 0x64;
/// Far more than the retries of every connection that an input can make.
const EVENTS_UNTIL_SILENCE: usize = 20_000;

#[derive(Arbitrary)]
enum Step<'a> {
    /// A message that fits the conversation, with some bytes then changed.
    Message {
        kind: Kind,
        sender: u8,
        answers: u8,
        changes: [Option<(u8, u8)>; 2],
    },
    /// Any datagram, of any class.
    Datagram(&'a [u8]),
    Call {
        call: Call,
        id: u8,
    },
    Connect {
        datagram: bool,
    },
    Wait(u8),
}

#[derive(Arbitrary, Clone, Copy)]
enum Kind {
    Req,
    Mra,
    Rej,
    Rep,
    Rtu,
    Dreq,
    Drep,
    SidrReq,
    SidrRep,
}

#[derive(Arbitrary, Clone, Copy)]
enum Call {
    Accept,
    Reject,
    Establish,
    Notify,
    Disconnect,
    Prepare,
    Destroy,
}

struct Scene<'a> {
    intruder: Intruder,
    manager: &'a dyn ConnectionManager,
    channel: CmChannelHandle,
    qp: QueuePair,
    ids: Vec<CmId>,
    /// The transaction and communication IDs of what the victim has sent.
    heard: Vec<(u64, u32)>,
}

/// Plays an input's steps against a device that listens and connects.
pub fn manager(input: &[u8]) {
    let intruder = Intruder::new();
    let device = intruder.victim.clone();
    let manager = device.verbs().connection_manager().unwrap();
    let qp = device.alloc_pd().unwrap().create_qp(&QpOptions::default()).unwrap();
    let channel = manager.create_event_channel().unwrap().handle;
    let mut scene = Scene { intruder, manager, channel, qp, ids: Vec::new(), heard: Vec::new() };
    scene.open_ports().unwrap();
    for step in steps(input) {
        // The device may refuse any call, as long as it survives it.
        let _ = scene.play(step);
        scene.listen(2);
    }
    for id in scene.ids.drain(..) {
        let _ = manager.destroy_id(id);
    }
    assert!(!scene.intruder.listen(EVENTS_UNTIL_SILENCE, |_, _| {}), "the device never rests");
    scene.open_ports().unwrap();
}

/// The `back`th item from the end, going round.
fn recent<T: Copy>(items: &[T], back: u8) -> Option<T> {
    items.iter().rev().cycle().nth(back.into()).copied()
}

impl Scene<'_> {
    fn new_id(&mut self, space: PortSpace) -> Result<CmId> {
        self.manager.create_id(self.channel, space).inspect(|&id| self.ids.push(id))
    }

    fn open_ports(&mut self) -> Result<()> {
        [PortSpace::Tcp, PortSpace::Udp].into_iter().try_for_each(|space| {
            let id = self.new_id(space)?;
            self.manager.bind(id, (self.intruder.victim_address, PORT).into())?;
            self.manager.listen(id, 4)
        })
    }

    fn play(&mut self, step: Step<'_>) -> Result<()> {
        match step {
            Step::Message { kind, sender, answers, changes } => {
                let (transaction, remote_id) = recent(&self.heard, answers).unwrap_or_default();
                let message = self.compose(kind, 1 + u32::from(sender % 8), remote_id);
                let mut bytes = message.to_mad(transaction).to_bytes();
                changes.iter().flatten().for_each(|&(at, value)| bytes[usize::from(at)] = value);
                self.send(&bytes);
            }
            Step::Datagram(start) => {
                let mut bytes = start.to_vec();
                bytes.resize(MAD_LEN, 0);
                self.send(&bytes);
            }
            Step::Call { call, id } => {
                recent(&self.ids, id).map_or(Ok(()), |id| self.call(call, id))?;
            }
            Step::Connect { datagram } => {
                let id = self.new_id(if datagram { PortSpace::Udp } else { PortSpace::Tcp })?;
                let patience = Duration::from_secs(1);
                let peer = (self.intruder.address, PORT).into();
                self.manager.resolve_address(id, None, peer, patience)?;
                self.manager.resolve_route(id, patience)?;
                self.manager.connect(id, &self.param())?;
            }
            Step::Wait(events) => self.listen(events.into()),
        }
        Ok(())
    }

    fn param(&self) -> ConnParam {
        let mut param = ConnParam::default();
        param.qpn = self.qp.qpn();
        param
    }

    fn call(&self, call: Call, id: CmId) -> Result<()> {
        match call {
            Call::Accept => self.manager.accept(id, &self.param()),
            Call::Reject => self.manager.reject(id, b"no"),
            Call::Establish => self.manager.establish(id),
            Call::Notify => self.manager.notify_established(id),
            Call::Disconnect => self.manager.disconnect(id),
            Call::Prepare => [QpState::Init, QpState::Rtr, QpState::Rts]
                .into_iter()
                .try_for_each(|state| self.qp.modify(&self.manager.qp_attr(id, state)?)),
            Call::Destroy => self.manager.destroy_id(id),
        }
    }

    fn compose(&self, kind: Kind, local_id: u32, remote_id: u32) -> Message {
        let Intruder { address, victim_address, .. } = self.intruder;
        let qpn = Qpn::new(self.intruder.qpn.get() + local_id / 2);
        let service = |space: PortSpace| Service { space: space as u16, port: PORT }.id();
        let header = IpHeader { source: SocketAddr::new(address, 9), destination: victim_address };
        match kind {
            Kind::Req => {
                let mut request = Req {
                    local_id,
                    service_id: service(PortSpace::Tcp),
                    qpn,
                    pkey: 0xffff,
                    mtu: 3,
                    max_cm_retries: 2,
                    local_gid: address.into(),
                    remote_gid: victim_address.into(),
                    ..Req::default()
                };
                request.private_data[..IP_HEADER_LEN].copy_from_slice(&header.to_bytes());
                request.into()
            }
            Kind::SidrReq => {
                let (request_id, service_id) = (local_id, service(PortSpace::Udp));
                let mut request =
                    SidrReq { request_id, service_id, pkey: 0xffff, ..SidrReq::default() };
                request.private_data[..IP_HEADER_LEN].copy_from_slice(&header.to_bytes());
                request.into()
            }
            Kind::Mra => Mra { local_id, remote_id, ..Mra::default() }.into(),
            Kind::Rej => Rej { local_id, remote_id, ..Rej::default() }.into(),
            Kind::Rep => Rep { local_id, remote_id, qpn, ..Rep::default() }.into(),
            Kind::Rtu => Rtu { local_id, remote_id, ..Rtu::default() }.into(),
            Kind::Dreq => {
                Dreq { local_id, remote_id, remote_qpn: self.qp.qpn(), ..Dreq::default() }.into()
            }
            Kind::Drep => Drep { local_id, remote_id, ..Drep::default() }.into(),
            Kind::SidrRep => SidrRep { request_id: remote_id, qpn, ..SidrRep::default() }.into(),
        }
    }

    fn send(&self, datagram: &[u8]) {
        let bth = Bth::new(Opcode::from_byte(UD_SEND).unwrap(), Qpn::MANAGEMENT, Psn::new(0));
        let deth = Some(Deth { qkey: QKEY, source_qp: Qpn::MANAGEMENT });
        self.intruder.send(&Headers { deth, ..Headers::new(bth) }, datagram);
    }

    fn listen(&mut self, events: usize) {
        self.intruder.listen(events, |_, data| {
            let mad = Mad::parse(data).unwrap();
            // Every message of the connection manager starts with its sender's ID.
            let sender = u32::from_be_bytes(*mad.data.first_chunk().unwrap());
            self.heard.push((mad.transaction, sender));
        });
        while let Some(event) = self.manager.next_event(self.channel).unwrap() {
            if event.kind == CmEventKind::ConnectRequest {
                self.ids.push(event.id);
            }
        }
    }
}
