//! Puts MPA's frames and the messages in them into fields and words.

use softrnic_wire::Malformed;
use softrnic_wire::iwarp::{
    AtomicOp, AtomicRequest, AtomicResponse, Opcode, Placement, ReadRequest, Segment, Setup,
    SetupKind, Terminate,
};
use softrnic_wire::roce::Position;

use crate::cli::decode::packet::{Arrow, Header, Kind, Packet, Role};
use crate::cli::decode::text;

pub(super) fn setup(setup: &Setup<'_>, packet: &mut Packet) {
    let (kind, arrow) = match setup.kind {
        SetupKind::Request => ("request", Arrow::new(Role::Control, "MPA request: connect")),
        SetupKind::Accept => ("accept", Arrow::new(Role::Control, "MPA reply: accept")),
        SetupKind::Reject => {
            packet.note(Kind::Reject, "rejected: the listener refused the connection");
            ("reject", Arrow::new(Role::Refusal, "MPA reply: reject"))
        }
    };
    let mut fields = Header::nested("MPA", "mpa")
        .with("kind", kind)
        .with("revision", setup.revision)
        .with("crc", setup.crc)
        .with("markers", setup.markers);
    let mut terms = vec![format!("revision {}", setup.revision)];
    terms.push(if setup.crc { "CRC" } else { "no CRC" }.into());
    terms.extend(setup.markers.then(|| "markers".into()));
    if let Some(enhanced) = setup.enhanced {
        fields = fields.with("ird", enhanced.ird).with("ord", enhanced.ord);
        fields = fields.with("peer_to_peer", enhanced.peer_to_peer);
        terms.push(format!("IRD {}, ORD {}", enhanced.ird, enhanced.ord));
        terms.extend(enhanced.peer_to_peer.then(|| "peer-to-peer".into()));
    }
    packet.headers.push(fields.with("private_data", text::hex(setup.private_data)));
    packet.arrows.push(arrow.detail(terms.join(", ")).private_data(setup.private_data));
}

/// The bytes and segments so far of the unfinished Send, Write and Read response of one direction.
#[derive(Default)]
pub(super) struct Messages([Option<(u64, u64)>; 3]);

impl Messages {
    /// Adds a ULPDU of `len` bytes, which start with `ulpdu`. False if it has no valid header.
    pub(super) fn describe(
        &mut self,
        ulpdu: &[u8],
        len: usize,
        crc_ok: Option<bool>,
        packet: &mut Packet,
    ) -> bool {
        let segment = Segment::parse(ulpdu);
        let mut arrow = match segment {
            Ok(segment) => self.message(&segment, len - segment.header.wire_len(), packet),
            Err(cause) => {
                packet.note(Kind::Malformed, format!("not understood: {cause}"));
                Arrow::new(Role::Control, "unknown FPDU")
            }
        };
        arrow
            .headers
            .insert(0, Header::new("MPA").with("ulpdu_length", len).with("crc_ok", crc_ok));
        packet.arrows.push(arrow);
        if crc_ok == Some(false) {
            packet
                .note(Kind::BadCrc, "bad MPA CRC: the FPDU is damaged, which ends the connection");
        }
        segment.is_ok()
    }

    fn message(&mut self, segment: &Segment<'_>, data_len: usize, packet: &mut Packet) -> Arrow {
        let Segment { header, payload } = *segment;
        let (role, title, lane) = match header.opcode {
            Opcode::Write => (Role::Request, "Write", Some(0)),
            Opcode::ReadResponse => (Role::Response, "Read response", Some(1)),
            Opcode::ReadRequest => (Role::Request, "Read request", None),
            Opcode::AtomicRequest => (Role::Request, "Atomic request", None),
            Opcode::AtomicResponse => (Role::Response, "Atomic response", None),
            Opcode::Terminate => (Role::Refusal, "Terminate", None),
            Opcode::Immediate | Opcode::ImmediateSolicited => {
                (Role::Request, "Immediate data", Some(2))
            }
            _ => (Role::Request, "Send", Some(2)),
        };
        let mut arrow = Arrow { is_new: true, completes: header.last, ..Arrow::new(role, title) };
        let mut starts = lane.is_none_or(|lane| self.0[lane].is_none());
        let mut rdmap = Header::new("RDMAP").with("opcode", header.opcode as u8);
        rdmap = rdmap.with("opcode_name", header.opcode.to_string());
        let ddp = Header::new("DDP").with("tagged", header.opcode.queue().is_none());
        let ddp = ddp.with("last", header.last);
        arrow.headers.push(match header.placement {
            Placement::Tagged(place) => {
                let target = format!("to {:#x}, STag {:#x}", place.offset, place.stag.0);
                arrow.details.extend(starts.then_some(target));
                ddp.with("stag", place.stag).with("tagged_offset", place.offset)
            }
            Placement::Untagged { msn, offset, invalidate } => {
                starts = offset == 0;
                if header.opcode.invalidates() {
                    rdmap = rdmap.with("invalidate_stag", invalidate);
                    let detail = format!("invalidates STag {:#x}", invalidate.0);
                    arrow.details.extend(header.last.then_some(detail));
                }
                let queue = header.opcode.queue().map_or(0, |queue| queue as u8);
                ddp.with("queue", queue).with("msn", msn).with("message_offset", offset)
            }
        });
        arrow.headers.push(rdmap);

        let Some(lane) = lane else {
            match body(header.opcode, payload, &mut arrow, packet) {
                Ok(fields) => arrow.headers.push(fields),
                Err(_) if payload.len() < data_len => {}
                Err(problem) => packet.note(Kind::Malformed, format!("not understood: {problem}")),
            }
            return arrow;
        };
        let position = match (starts, header.last) {
            (true, true) => Position::Only,
            (true, false) => Position::First,
            (false, false) => Position::Middle,
            (false, true) => Position::Last,
        };
        let data = arrow.carry(position, payload, data_len);
        arrow.headers.push(data);
        let before = if starts { Some((0, 0)) } else { self.0[lane] };
        self.0[lane] = before.map(|(bytes, segments)| (bytes + arrow.bytes, segments + 1));
        arrow.whole = self.0[lane].take_if(|_| header.last);
        arrow
    }
}

/// Reads a message that has fields where others have data.
fn body(
    opcode: Opcode,
    payload: &[u8],
    arrow: &mut Arrow,
    packet: &mut Packet,
) -> Result<Header, Malformed> {
    let details = &mut arrow.details;
    Ok(match opcode {
        Opcode::ReadRequest => {
            let ReadRequest { sink, length, source } = ReadRequest::parse(payload)?;
            details
                .push(format!("{length} B from {:#x}, STag {:#x}", source.offset, source.stag.0));
            (Header::new("Read request").with("read_length", length))
                .with("source_stag", source.stag)
                .with("source_offset", source.offset)
                .with("sink_stag", sink.stag)
                .with("sink_offset", sink.offset)
        }
        Opcode::AtomicRequest => {
            let AtomicRequest { id, target, op } = AtomicRequest::parse(payload)?;
            details.push(format!("at {:#x}, STag {:#x}", target.offset, target.stag.0));
            let fields = Header::new("Atomic request").with("request_id", id);
            let fields =
                fields.with("target_stag", target.stag).with("target_offset", target.offset);
            match op {
                AtomicOp::FetchAdd { add, .. } => {
                    details.push(format!("add {add}"));
                    fields.with("add", add)
                }
                AtomicOp::CompareSwap { compare, swap, .. } => {
                    details.push(format!("if it holds {compare}, store {swap}"));
                    fields.with("compare", compare).with("swap", swap)
                }
            }
        }
        Opcode::AtomicResponse => {
            let AtomicResponse { id, original } = AtomicResponse::parse(payload)?;
            details.push(format!("it held {original}"));
            Header::new("Atomic response").with("request_id", id).with("original", original)
        }
        _ => {
            let terminate = Terminate::parse(payload)?;
            let cause = terminate.cause;
            details.extend(terminate.offender().map(|header| format!("about a {}", header.opcode)));
            packet.note(Kind::Terminate, format!("the connection is terminated: {cause}"));
            let fields = Header::new("Terminate").with("error_layer", cause.layer);
            fields.with("error_type", cause.error_type).with("error_code", cause.code)
        }
    })
}
