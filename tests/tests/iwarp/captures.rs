//! What Linux's siw sent parses, and comes out of our own emitters byte for byte.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::File;

use pcap_file::pcap::PcapReader;
use softrnic_netdev::capture::tcp;
use softrnic_wire::ethernet::HEADER_LEN;
use softrnic_wire::iwarp::Opcode::{ReadResponse, Send, Write};
use softrnic_wire::iwarp::{
    Cause, Deframer, Framer, Framing, Opcode, ReadRequest, Segment, Setup, SetupKind, Terminate,
};

/// What the server and the client sent.
fn streams(name: &str) -> [Vec<u8>; 2] {
    let path = format!("{}/data/captures/{name}.pcap", env!("CARGO_MANIFEST_DIR"));
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    let mut by_sender = BTreeMap::<_, Vec<u8>>::new();
    while let Some(frame) = reader.next_packet() {
        let frame = frame.unwrap();
        let segment = tcp::Segment::parse(&frame.data[HEADER_LEN..]).unwrap();
        by_sender.entry(segment.source).or_default().extend(segment.data);
    }
    by_sender.into_values().collect::<Vec<_>>().try_into().unwrap()
}

/// The ULPDUs of one direction, which must also re-emit as they were sent.
fn ulpdus(stream: &[u8]) -> Vec<Vec<u8>> {
    let setup = Setup::parse(stream).unwrap();
    let mut rebuilt = setup.to_bytes();
    let framing = Framing { crc: setup.crc, markers: false };
    let (mut deframer, mut framer) = (Deframer::new(framing), Framer::new(framing));
    let (mut input, mut found) = (&stream[setup.wire_len()..], Vec::new());
    while let Some(fpdu) = deframer.next(&mut input) {
        assert!(fpdu.crc_ok);
        let Segment { header, payload } = Segment::parse(fpdu.ulpdu).unwrap();
        if header.opcode == Opcode::ReadRequest {
            assert_eq!(ReadRequest::parse(payload).unwrap().to_bytes(), payload);
        }
        let mut bytes = vec![0; framer.fpdu_len(fpdu.ulpdu.len())];
        let Ok(_) = framer.frame(&mut bytes, fpdu.ulpdu.len(), |ulpdu| {
            header.emit(ulpdu);
            ulpdu[header.wire_len()..].copy_from_slice(payload);
            Ok::<_, Infallible>(())
        });
        rebuilt.extend(bytes);
        found.push(fpdu.ulpdu.to_vec());
    }
    assert_eq!(rebuilt, stream);
    found
}

/// The opcode and length of each message, from the server and from the client.
fn messages(name: &str) -> [Vec<(Opcode, usize)>; 2] {
    streams(name).map(|stream| {
        let (mut messages, mut len) = (Vec::new(), 0);
        for ulpdu in ulpdus(&stream) {
            let Segment { header, payload } = Segment::parse(&ulpdu).unwrap();
            len += payload.len();
            if header.last {
                messages.push((header.opcode, std::mem::take(&mut len)));
            }
        }
        messages
    })
}

const READ: (Opcode, usize) = (Opcode::ReadRequest, ReadRequest::LEN);

#[test]
fn sends_writes_and_reads() {
    let [server, client] = messages("siw-send-write-read");
    assert_eq!(client, [(Send, 61), (Send, 4000), (Write, 61), (Write, 4000), READ, READ]);
    assert_eq!(server, [(ReadResponse, 61), (ReadResponse, 4000)]);
}

#[test]
fn rping() {
    let [server, client] = messages("siw-rping");
    assert_eq!(client, [(Send, 16), (ReadResponse, 100), (Send, 16)].repeat(2));
    assert_eq!(server, [READ, (Send, 16), (Write, 100), (Send, 16)].repeat(2));
}

#[test]
fn revision_1_with_crcs() {
    assert_eq!(messages("siw-mpa-v1-crc"), [[(Send, 16)], [(Send, 16)]]);
    let [server, _] = streams("siw-mpa-v1-crc");
    let reply = Setup::parse(&server).unwrap();
    assert_eq!((reply.revision, reply.crc, reply.enhanced), (1, true, None));
}

#[test]
fn a_rejected_request_for_markers() {
    assert_eq!(messages("siw-mpa-reject"), [[], []]);
    let [server, client] = streams("siw-mpa-reject");
    assert!(Setup::parse(&client).unwrap().markers);
    assert_eq!(Setup::parse(&server).unwrap().kind, SetupKind::Reject);
}

#[test]
fn a_terminate_for_a_wrong_stag() {
    let [server, _] = streams("siw-terminate");
    let [ulpdu] = &ulpdus(&server)[..] else { panic!("not one FPDU") };
    let segment = Segment::parse(ulpdu).unwrap();
    assert_eq!(segment.header.opcode, Opcode::Terminate);
    assert_eq!(Terminate::parse(segment.payload).unwrap().cause, Cause::TAGGED_INVALID_STAG);
}
