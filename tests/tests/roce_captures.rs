//! The RoCEv2 formats against frames that Linux's rxe sent.

use std::fs::File;
use std::path::Path;

use pcap_file::pcap::PcapReader;
use softrnic_wire::envelope::Envelope;
use softrnic_wire::ethernet::{Ethernet, HEADER_LEN};
use softrnic_wire::icrc;
use softrnic_wire::roce::{Headers, Nak, Syndrome};

fn frames(path: &Path) -> Vec<Vec<u8>> {
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    std::iter::from_fn(|| reader.next_packet().map(|packet| packet.unwrap().data.to_vec()))
        .collect()
}

fn capture(name: &str) -> Vec<Vec<u8>> {
    frames(&Path::new(env!("CARGO_MANIFEST_DIR")).join("data/captures").join(name))
}

fn all_roce_frames() -> Vec<Vec<u8>> {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/data/captures")).unwrap();
    let names = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> = names.filter(|name| name.starts_with("rxe-")).collect();
    assert_eq!(names.len(), 12);
    names.iter().flat_map(|name| capture(name)).collect()
}

fn headers(frame: &[u8]) -> Headers {
    Headers::parse(Envelope::parse(&frame[HEADER_LEN..]).unwrap().body).unwrap().0
}

#[test]
fn every_frame_parses_and_is_emitted_again_byte_for_byte() {
    for frame in all_roce_frames() {
        let (ethernet, rest) = Ethernet::parse(&frame).unwrap();
        let opened = Envelope::parse(rest).unwrap();
        let (headers, data) = Headers::parse(opened.body).unwrap();

        let header_len = opened.envelope.header_len();
        let mut packet = vec![0xaa; header_len + headers.body_len(data.len())];
        opened.envelope.emit(&mut packet);
        headers.emit(&mut packet[header_len..], data.len()).copy_from_slice(data);
        icrc::seal(&mut packet);
        assert_eq!([&ethernet.to_bytes()[..], &packet].concat(), frame, "{headers:?}");
    }
}

#[test]
fn the_icrc_covers_every_bit_but_those_that_routers_change() {
    for (name, ip_len, variant) in [
        ("rxe-rc-atomic.pcap", 20, &[(1, 0xff), (8, 0xff), (10, 0xff), (11, 0xff)][..]),
        ("rxe-rc-ipv6.pcap", 40, &[(0, 0x0f), (1, 0xff), (2, 0xff), (3, 0xff), (7, 0xff)]),
    ] {
        let packet = &capture(name)[0][HEADER_LEN..];
        let udp_checksum_and_congestion = [6, 7, 12].map(|offset| (ip_len + offset, 0xff));
        let variant = [variant, &udp_checksum_and_congestion].concat();
        for (at, bit) in (0..packet.len()).flat_map(|at| (0..8).map(move |bit| (at, 1u8 << bit))) {
            let mut changed = packet.to_vec();
            changed[at] ^= bit;
            let is_variant = variant.iter().any(|&(byte, mask)| byte == at && mask & bit != 0);
            assert_eq!(icrc::verify(&changed), is_variant, "{name}: byte {at}, bit {bit:#x}");
        }
    }
}

#[test]
fn fields_have_the_values_that_the_captured_programs_used() {
    let atomics: Vec<_> =
        capture("rxe-rc-atomic.pcap").iter().map(|frame| headers(frame)).collect();
    let operands = atomics.iter().filter_map(|h| h.atomic).map(|a| (a.swap_or_add, a.compare));
    assert_eq!(operands.collect::<Vec<_>>(), [(5, 0), (7, 105), (7, 105)]);
    assert_eq!(atomics.iter().filter_map(|h| h.original).collect::<Vec<_>>(), [100, 105, 7]);

    let syndromes = |name| -> Vec<_> {
        capture(name).iter().filter_map(|frame| headers(frame).aeth).map(|a| a.syndrome).collect()
    };
    let not_ready = Syndrome::RnrNak { timer: 26 };
    assert_eq!(syndromes("rxe-rc-rnr-nak.pcap"), [not_ready, not_ready, not_ready, Syndrome::ACK]);
    assert_eq!(
        syndromes("rxe-rc-access-nak.pcap"),
        [Syndrome::ACK, Syndrome::Nak(Nak::RemoteAccess)]
    );

    let last_datagram = headers(capture("rxe-ud.pcap").last().unwrap());
    assert_eq!(last_datagram.deth.unwrap().qkey, 0x1111_1111);
    assert_eq!(last_datagram.immediate, Some(0x1234_5678));
}

#[test]
fn a_frame_cut_anywhere_is_refused() {
    for frame in all_roce_frames().iter().filter(|frame| frame.len() < 200) {
        for length in HEADER_LEN..frame.len() {
            assert!(Envelope::parse(&frame[HEADER_LEN..length]).is_err());
        }
        let body = Envelope::parse(&frame[HEADER_LEN..]).unwrap().body;
        for length in 0..headers(frame).body_len(0) {
            assert!(Headers::parse(&body[..length]).is_err());
        }
    }
}
