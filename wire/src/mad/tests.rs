use proptest::prelude::*;

use super::cm::{self, Message};
use super::*;
use crate::envelope::Envelope;
use crate::roce::Headers;
use crate::{Psn, Qpn};

/// The payloads for QP1 in one of the captures of Linux's rxe.
fn captured(name: &str) -> Vec<Vec<u8>> {
    let path = format!("{}/../tests/data/captures/rxe-cm-{name}.pcap", env!("CARGO_MANIFEST_DIR"));
    let file = std::fs::read(path).unwrap();
    let (mut rest, mut payloads) = (&file[24..], Vec::new());
    while let Some((record, after)) = rest.split_first_chunk::<16>() {
        let frame;
        (frame, rest) = after.split_at(u16::from_le_bytes([record[8], record[9]]).into());
        let (headers, data) = Headers::parse(Envelope::parse(&frame[14..]).unwrap().body).unwrap();
        if headers.bth.dest_qp == Qpn::MANAGEMENT {
            assert_eq!(headers.deth.unwrap().qkey, QKEY);
            payloads.push(data.to_vec());
        }
    }
    payloads
}

fn messages(name: &str) -> Vec<Message> {
    captured(name)
        .iter()
        .map(|bytes| Message::parse(&Mad::parse(bytes).unwrap()).unwrap())
        .collect()
}

#[test]
fn linux_messages_are_emitted_again_byte_for_byte() {
    let mut names = Vec::new();
    for bytes in ["rping", "reject", "sidr"].into_iter().flat_map(captured) {
        let mad = Mad::parse(&bytes).unwrap();
        let message = Message::parse(&mad).unwrap();
        assert_eq!(message.to_mad(mad.transaction).to_bytes()[..], bytes);
        names.push(message.name());
    }
    assert_eq!(names.join(" "), "REQ REP RTU DREQ DREP REQ REJ SIDR_REQ SIDR_REP");
}

#[test]
fn a_connection_has_the_values_that_rping_asked_for() {
    let [Message::Req(req), Message::Rep(rep), _, Message::Dreq(dreq), _] = &messages("rping")[..]
    else {
        panic!("not a whole connection");
    };
    assert_eq!(Service::from_id(req.service_id), Some(Service { space: 0x106, port: 7174 }));
    assert_eq!((req.qpn, req.starting_psn), (Qpn::new(0x1a), Psn::new(0x12_1a62)));
    assert_eq!((req.responder_resources, req.initiator_depth, req.mtu), (1, 1, 3));
    assert_eq!((req.retry_count, req.rnr_retry_count, req.max_cm_retries), (7, 7, 15));
    assert_eq!((req.local_response_timeout, req.remote_response_timeout), (20, 20));
    assert_eq!((req.flow_label, req.hop_limit, req.ack_timeout), (0x100c4, 64, 17));
    let (header, _) = IpHeader::parse(&req.private_data).unwrap();
    assert_eq!(header.source, "10.77.0.2:35714".parse().unwrap());
    assert_eq!((header.source.ip(), header.destination), (req.local_gid.ip(), req.remote_gid.ip()));
    assert_eq!(header.to_bytes(), req.private_data[..IP_HEADER_LEN]);
    assert_eq!((rep.remote_id, rep.starting_psn), (req.local_id, Psn::new(0xc4_4dc6)));
    assert_eq!((rep.target_ack_delay, rep.rnr_retry_count), (15, 7));
    assert_eq!((dreq.remote_id, dreq.remote_qpn), (rep.local_id, rep.qpn));
}

#[test]
fn a_refusal_and_a_lookup_have_linux_values() {
    let Message::Rej(rej) = &messages("reject")[1] else { panic!("not a REJ") };
    assert_eq!((rej.reason, rej.about), (cm::reason::INVALID_SERVICE_ID, cm::about::REQ));
    let Message::SidrRep(rep) = &messages("sidr")[1] else { panic!("not a SIDR_REP") };
    assert_eq!((rep.status, rep.qpn, rep.qkey), (cm::lookup::FOUND, Qpn::new(0x1b), 0x0123_4567));
    assert_eq!(rep.service_id, Service { space: 0x111, port: 7174 }.id());
}

#[test]
fn responses_have_the_method_of_their_request() {
    use method::*;
    for (asked, answered) in [(GET, 0x81), (SET, 0x81), (TRAP, TRAP_REPRESS), (REPORT, 0x86)] {
        let request = Mad::new(class::VENDOR, 1, asked, 1);
        let response = request.response(status::OK);
        assert_eq!(response.method, answered);
        assert!(response.is_response() && !request.is_response());
    }
}

proptest! {
    #[test]
    fn any_bytes_parse_or_are_refused(
        bytes in prop::collection::vec(any::<u8>(), 254..259),
        attribute in 0x0f_u16..0x1a,
    ) {
        let _ = IpHeader::parse(&bytes[usize::from(attribute) * 9..]);
        let Ok(mad) = Mad::parse(&bytes) else {
            prop_assert_ne!(bytes.len(), MAD_LEN);
            return Ok(());
        };
        if let Ok(message) = Message::parse(&Mad { attribute, class_version: 2, ..mad }) {
            prop_assert_eq!(Message::parse(&message.to_mad(1)), Ok(message));
        }
    }
}
