//! Puts one packet's transport headers into fields and words.

use softrnic_wire::roce::{Bth, Headers, Nak, Operation, Reth, Service, Syndrome, rnr_delay};

use crate::cli::decode::packet::{Arrow, Header, Kind, Packet, Role, Value};

pub(super) fn flags(header: Header, bth: &Bth) -> Header {
    header
        .with("ack_request", bth.ack_request)
        .with("solicited", bth.solicited)
        .with("pad", bth.pad)
        .with("pkey", Value::Hex(bth.pkey.into()))
        .with("fecn", bth.forward_congestion)
        .with("becn", bth.backward_congestion)
}

pub(super) fn extensions(headers: &Headers, out: &mut Vec<Header>) {
    out.extend(headers.deth.map(|deth| {
        Header::new("DETH").with("qkey", Value::Hex(deth.qkey)).with("source_qp", deth.source_qp)
    }));
    out.extend(headers.feth.map(|feth| {
        Header::new("FETH").with("selectivity", feth.selectivity).with("placement", feth.placement)
    }));
    out.extend(headers.reth.map(|Reth { address, rkey, length }| {
        Header::new("RETH").with("address", address).with("rkey", rkey).with("dma_length", length)
    }));
    out.extend(headers.atomic.map(|atomic| {
        let target = Header::new("AtomicETH").with("address", atomic.address);
        let target = target.with("rkey", atomic.rkey);
        target.with("swap_or_add", atomic.swap_or_add).with("compare", atomic.compare)
    }));
    out.extend(headers.aeth.map(|aeth| {
        Header::new("AETH").with("syndrome", aeth.syndrome.byte()).with("msn", aeth.msn)
    }));
    out.extend(headers.original.map(|value| Header::new("AtomicAckETH").with("original", value)));
    out.extend(
        headers.immediate.map(|imm| Header::new("ImmDt").with("immediate", Value::Hex(imm))),
    );
    out.extend(headers.invalidate.map(|key| Header::new("IETH").with("invalidate_rkey", key)));
}

/// The arrow of a packet with `len` bytes of data, which start with `data`.
pub(super) fn arrow(headers: &Headers, data: &[u8], len: usize, packet: &mut Packet) -> Arrow {
    use Operation::*;
    let bth = headers.bth;
    let operation = bth.opcode.operation();
    let request = |name: &str| match bth.opcode.service() {
        Service::Uc => Arrow::new(Role::Request, format!("UC {name}")),
        Service::Ud => Arrow::new(Role::Request, format!("UD {name}")),
        _ => Arrow::new(Role::Request, name),
    };
    let mut arrow = match operation {
        Send => request("Send"),
        Write => request("Write"),
        ReadRequest => request("Read request"),
        CompareSwap => request("Compare and swap"),
        FetchAdd => request("Fetch and add"),
        Flush => request("Flush"),
        AtomicWrite => request("Atomic write"),
        ReadResponse => Arrow::new(Role::Response, "Read response"),
        AtomicAcknowledge => Arrow::new(Role::Response, "Atomic response"),
        Acknowledge => acknowledgement(headers, packet),
        CongestionNotification => {
            packet.note(Kind::Congestion, "the receiver saw congestion, and asks for a lower rate");
            return Arrow::new(Role::Control, "Congestion notification");
        }
    };
    arrow.psn = Some(bth.psn);
    if matches!(operation, Send | Write | ReadResponse | AtomicWrite) {
        packet.headers.push(arrow.carry(bth.opcode.position(), data, len));
    }

    let details = &mut arrow.details;
    details.extend(
        headers
            .deth
            .map(|deth| format!("from QP {:#x}, Q_Key {:#x}", deth.source_qp.get(), deth.qkey)),
    );
    details.extend(headers.reth.map(|Reth { address, rkey, length }| {
        let way = if operation == ReadRequest { "from" } else { "to" };
        format!("{length} B {way} {address:#x}, rkey {:#x}", rkey.0)
    }));
    if let Some(atomic) = headers.atomic {
        details.push(format!("at {:#x}, rkey {:#x}", atomic.address, atomic.rkey.0));
        details.push(match operation {
            FetchAdd => format!("add {}", atomic.swap_or_add),
            _ => format!("if it holds {}, store {}", atomic.compare, atomic.swap_or_add),
        });
    }
    details.extend(headers.original.map(|value| format!("it held {value}")));
    details.extend(headers.immediate.map(|value| format!("immediate data {value:#x}")));
    details.extend(headers.invalidate.map(|key| format!("invalidates rkey {:#x}", key.0)));
    arrow
}

fn acknowledgement(headers: &Headers, packet: &mut Packet) -> Arrow {
    let psn = headers.bth.psn;
    match headers.aeth.map_or(Syndrome::ACK, |aeth| aeth.syndrome) {
        Syndrome::Ack { .. } => Arrow::new(Role::Acknowledgement, "ACK"),
        Syndrome::RnrNak { timer } => {
            let wait = rnr_delay(timer).as_secs_f64() * 1e3;
            let text = format!("receiver not ready: no receive is posted; retry in {wait:.2} ms");
            packet.note(Kind::RnrNak, text);
            Arrow::new(Role::Refusal, "RNR NAK")
        }
        Syndrome::Nak(nak) => {
            let text = match nak {
                Nak::Sequence => {
                    &format!("sequence error: PSN {psn} did not arrive; send again from there")
                }
                Nak::InvalidRequest => {
                    "invalid request: too long for the receive, misaligned, or not enabled"
                }
                Nak::RemoteAccess => {
                    "remote access error: the rkey is wrong, or does not allow this range or access"
                }
                Nak::RemoteOperation => "remote operation error: the receiver failed on its side",
            };
            packet.note(Kind::Nak, text);
            Arrow::new(Role::Refusal, "NAK")
        }
    }
}
