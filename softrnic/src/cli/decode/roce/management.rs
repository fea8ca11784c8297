//! Management datagrams, and above all the connection manager's messages.

use std::net::IpAddr;

use softrnic_netdev::capture::Recent;
use softrnic_wire::mad::cm::{Message, lookup, reason};
use softrnic_wire::mad::{IpHeader, Mad, Service, class};
use softrnic_wire::{Malformed, Qpn};

use super::flows::{FlowId, Flows};
use crate::cli::decode::packet::{Arrow, Header, Kind, Packet, Role, Value};
use crate::cli::decode::text;

#[derive(Default)]
pub(super) struct Management {
    /// The QP and path MTU of each request, by its sender and communication ID.
    requests: Recent<(IpAddr, u32), (Qpn, Option<u32>), { 1 << 14 }>,
    /// Whether a message was seen: by sender, attribute, transaction and communication ID.
    seen: Recent<(IpAddr, u16, u64, u32), bool, { 1 << 14 }>,
}

impl Management {
    pub(super) fn decode(
        &mut self,
        packet: &mut Packet,
        data: &[u8],
        flows: &mut Flows,
    ) -> Result<Arrow, Malformed> {
        let mad = Mad::parse(data)?;
        packet.headers.push(
            Header::nested("MAD", "mad")
                .with("class", mad.class)
                .with("method", mad.method)
                .with("status", mad.status)
                .with("transaction", mad.transaction)
                .with("attribute", Value::Hex(mad.attribute.into())),
        );
        if mad.class != class::CONNECTION {
            packet.rightward = !mad.is_response();
            let Mad { class, method, attribute, .. } = mad;
            let what = format!("class {class:#x}, method {method:#x}, attribute {attribute:#x}");
            return Ok(Arrow::new(Role::Control, "Management datagram").detail(what));
        }

        let message = Message::parse(&mad)?;
        let local_id = ids(&message).0;
        let key = (packet.source, mad.attribute, mad.transaction, local_id);
        if !packet.is_echo() && std::mem::replace(self.seen.entry(key), true) {
            packet.note(Kind::Retransmission, "retransmission: this was sent before");
        } else if let Message::Req(req) = &message {
            *self.requests.entry((packet.source, local_id)) = (req.qpn, path_mtu(req.mtu));
        } else if let Message::Rep(rep) = &message
            && let Some(&(client, mtu)) = self.requests.get((packet.destination, rep.remote_id))
            && !packet.is_echo()
        {
            flows.connect(FlowId::of(packet, client).back_to(rep.qpn), client, mtu);
        }
        packet.rightward = match message {
            Message::SidrReq(_) => true,
            Message::Rep(_) | Message::SidrRep(_) => false,
            _ => self.requests.get((packet.source, local_id)).is_some(),
        };
        Ok(describe(&message, packet))
    }
}

fn path_mtu(code: u8) -> Option<u32> {
    (1..=5).contains(&code).then(|| 128 << code)
}

/// The sender's ID, the receiver's if the message has it, and the private data.
fn ids(message: &Message) -> (u32, Option<u32>, &[u8]) {
    match message {
        Message::Req(m) => (m.local_id, None, &m.private_data),
        Message::Mra(m) => (m.local_id, Some(m.remote_id), &m.private_data),
        Message::Rej(m) => (m.local_id, Some(m.remote_id), &m.private_data),
        Message::Rep(m) => (m.local_id, Some(m.remote_id), &m.private_data),
        Message::Rtu(m) => (m.local_id, Some(m.remote_id), &m.private_data),
        Message::Dreq(m) => (m.local_id, Some(m.remote_id), &m.private_data),
        Message::Drep(m) => (m.local_id, Some(m.remote_id), &m.private_data),
        Message::SidrReq(m) => (m.request_id, None, &m.private_data),
        Message::SidrRep(m) => (m.request_id, None, &m.private_data),
    }
}

fn describe(message: &Message, packet: &mut Packet) -> Arrow {
    let (local_id, remote_id, mut private_data) = ids(message);
    let mut fields = Header::nested("CM", "cm").with("message", message.name());
    fields = fields.with("local_id", Value::Hex(local_id));
    fields.fields.extend(remote_id.map(|id| ("remote_id", Value::Hex(id))));
    let mut service = String::new();
    if let Some(id) = match message {
        Message::Req(req) => Some(req.service_id),
        Message::SidrReq(req) => Some(req.service_id),
        _ => None,
    } {
        fields = fields.with("service_id", id);
        service = format!("service {id:#x}");
        if let Some(Service { port, .. }) = Service::from_id(id) {
            fields = fields.with("port", port);
            service = format!("port {port}");
            private_data = IpHeader::parse(private_data).map_or(private_data, |(_, rest)| rest);
        }
    }

    let arrow = |meaning: &str| Arrow::new(Role::Control, format!("{}: {meaning}", message.name()));
    let arrow = match message {
        Message::Req(req) => {
            let mtu = path_mtu(req.mtu);
            fields = (fields.with("qp", req.qpn).with("starting_psn", req.starting_psn))
                .with("mtu", mtu.map_or(Value::Unknown, Value::from))
                .with("responder_resources", req.responder_resources)
                .with("initiator_depth", req.initiator_depth)
                .with("retry_count", req.retry_count)
                .with("rnr_retry_count", req.rnr_retry_count)
                .with("ack_timeout", req.ack_timeout);
            let (qp, psn) = (req.qpn.get(), req.starting_psn);
            let mtu = mtu.map(|mtu| format!(", MTU {mtu}")).unwrap_or_default();
            arrow(&format!("connect to {service}")).detail(format!("my QP {qp:#x}, PSN {psn}{mtu}"))
        }
        Message::Rep(rep) => {
            fields = (fields.with("qp", rep.qpn).with("starting_psn", rep.starting_psn))
                .with("responder_resources", rep.responder_resources)
                .with("initiator_depth", rep.initiator_depth)
                .with("rnr_retry_count", rep.rnr_retry_count);
            arrow("accept").detail(format!("my QP {:#x}, PSN {}", rep.qpn.get(), rep.starting_psn))
        }
        Message::Rej(rej) => {
            fields = fields.with("reason", rej.reason);
            let why = reason::text(rej.reason);
            packet.note(Kind::Reject, format!("rejected: {why} (reason {})", rej.reason));
            Arrow { role: Role::Refusal, ..arrow("reject") }
        }
        Message::SidrRep(rep) => {
            fields = fields.with("status", rep.status).with("qp", rep.qpn);
            fields = fields.with("qkey", Value::Hex(rep.qkey));
            if rep.status == lookup::FOUND {
                arrow(&format!("use QP {:#x}, Q_Key {:#x}", rep.qpn.get(), rep.qkey))
            } else {
                packet.note(Kind::Reject, format!("rejected: {}", lookup::text(rep.status)));
                Arrow { role: Role::Refusal, ..arrow("reject") }
            }
        }
        Message::SidrReq(_) => arrow(&format!("which QP serves {service}?")),
        Message::Mra(_) => arrow("wait longer"),
        Message::Rtu(_) => arrow("ready to use"),
        Message::Dreq(_) => arrow("disconnect"),
        Message::Drep(_) => arrow("disconnected"),
    };
    packet.headers.push(fields.with("private_data", text::hex(private_data)));
    arrow.private_data(private_data)
}
