use std::convert::Infallible;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::iwarp::{Header, Opcode, Segment, Setup, Terminate};

const BOTH: Framing = Framing { crc: true, markers: true };

fn stream_of(framing: Framing, ulpdus: &[Vec<u8>]) -> Vec<u8> {
    let mut framer = Framer::new(framing);
    let mut stream = Vec::new();
    for ulpdu in ulpdus {
        let mut fpdu = vec![0xee; framer.fpdu_len(ulpdu.len())];
        let fill = |room: &mut [u8]| {
            room.copy_from_slice(ulpdu);
            Ok::<_, Infallible>(())
        };
        assert_eq!(framer.frame(&mut fpdu, ulpdu.len(), fill), Ok(fpdu.len()));
        stream.extend(fpdu);
    }
    stream
}

/// The ULPDUs up to the first damaged one.
fn deframe<'a>(framing: Framing, pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<Vec<u8>> {
    let mut deframer = Deframer::new(framing);
    let mut ulpdus = Vec::new();
    for mut piece in pieces {
        while let Some(fpdu) = deframer.next(&mut piece) {
            if !(fpdu.crc_ok && fpdu.markers_ok) {
                return ulpdus;
            }
            ulpdus.push(fpdu.ulpdu.to_vec());
        }
        assert!(piece.is_empty());
    }
    ulpdus
}

fn send_of_zeros(msn: u32, ulpdu_len: usize) -> Vec<u8> {
    let mut ulpdu = vec![0; ulpdu_len];
    Header::whole(Opcode::Send, msn).emit(&mut ulpdu);
    ulpdu
}

#[test]
fn figures_5_and_6_of_rfc_5044_come_out() {
    let first = stream_of(BOTH, &[send_of_zeros(1, 42)]);
    assert_eq!(first[..8], [0, 0, 0, 0, 0, 0x2a, 0x41, 0x43]);
    assert_eq!(first[0x30..], [0x52, 0x23, 0x99, 0x83]);

    let second = stream_of(BOTH, &[send_of_zeros(1, 482), send_of_zeros(2, 42)]);
    assert_eq!(second[0x1ec..0x1f0], [0, 0x2a, 0x41, 0x43]);
    assert_eq!(second[0x200..0x204], [0, 0, 0, 0x14]);
    assert_eq!(second[0x21c..], [0x84, 0x92, 0x58, 0x98]);
}

#[test]
fn markers_at_the_edges_of_an_fpdu_point_to_its_length_field() {
    // The second marker falls between FPDUs, and the third between padding and CRC.
    let ulpdus = [vec![1; 502], vec![2; 506]];
    let stream = stream_of(BOTH, &ulpdus);
    assert_eq!(stream[512..518], [0, 0, 0, 0, 0x01, 0xfa]);
    assert_eq!(stream[1024..1028], 508_u32.to_be_bytes());
    assert_eq!(stream[1028..], crc_of(&stream[512..1028]));
    assert_eq!(deframe(BOTH, [&stream[..]]), ulpdus);
}

#[test]
fn a_wrong_marker_is_found_without_a_crc() {
    let framing = Framing { crc: false, markers: true };
    let mut stream = stream_of(framing, &[vec![1; MAX_ULPDU]]);
    assert_eq!(deframe(framing, [&stream[..]]).len(), 1);
    stream[515] ^= 4;
    assert_eq!(deframe(framing, [&stream[..]]).len(), 0);
}

fn framings() -> impl Strategy<Value = Framing> {
    any::<(bool, bool)>().prop_map(|(crc, markers)| Framing { crc, markers })
}

fn ulpdus() -> impl Strategy<Value = Vec<Vec<u8>>> {
    vec(prop_oneof![vec(any::<u8>(), 0..40), vec(any::<u8>(), 480..1100)], 1..6)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(5044),
        ..Default::default()
    })]

    #[test]
    fn the_stream_may_be_cut_at_every_offset(framing in framings(), ulpdus in ulpdus()) {
        let stream = stream_of(framing, &ulpdus);
        for cut in 0..=stream.len() {
            prop_assert_eq!(&deframe(framing, [&stream[..cut], &stream[cut..]]), &ulpdus);
        }
        for size in [1, 2, 3, 5, 511] {
            prop_assert_eq!(&deframe(framing, stream.chunks(size)), &ulpdus);
        }
    }

    #[test]
    fn no_flipped_bit_gets_through(markers: bool, ulpdus in ulpdus(), bit: usize) {
        let framing = Framing { crc: true, markers };
        let mut stream = stream_of(framing, &ulpdus);
        let place = bit / 8 % stream.len();
        stream[place] ^= 1 << (bit % 8);
        let found = deframe(framing, [&stream[..]]);
        prop_assert!(found.len() < ulpdus.len() && ulpdus.starts_with(&found));
    }

    #[test]
    fn the_longest_ulpdu_fits_its_room(framing in framings(), room in 200..70_000_usize) {
        for until_marker in (0..MARKER_INTERVAL).step_by(4) {
            let layout = Cursor { framing, until_marker }.layout(framing.max_ulpdu(room));
            prop_assert!(layout.len() <= room);
        }
    }

    #[test]
    fn noise_is_taken_without_a_panic(framing in framings(), noise in vec(0..4_u8, 0..3000)) {
        let (mut deframer, mut input) = (Deframer::new(framing), &noise[..]);
        while let Some(Fpdu { ulpdu, .. }) = deframer.next(&mut input) {
            let _ = (Segment::parse(ulpdu), Terminate::parse(ulpdu), Setup::parse(ulpdu));
        }
        prop_assert!(input.is_empty());
    }
}
