use std::time::Duration;

use softrnic_wire::envelope::Envelope;
use softrnic_wire::icrc;

use super::bench::{Bench, TO, packet, psn_of, send_only};
use super::held::CAPACITY;
use crate::Time;
use crate::capture::tcp;

/// Sends PSNs from 1 to `count`, and lets time pass until nothing is held.
fn run(rules: &[&str], seed: u64, count: u32) -> Bench {
    let mut bench = Bench::new(rules, seed, None);
    (1..=count).for_each(|psn| bench.send(&send_only(psn)));
    while let Some(deadline) = bench.link.deadline() {
        bench.now = deadline;
        bench.link.flush(deadline);
    }
    bench
}

#[test]
fn each_action_does_the_same_in_both_directions() {
    for (rule, expected) in [
        ("drop,nth=2+4-", &[1, 3][..]),
        ("duplicate,nth=2", &[1, 2, 2, 3, 4, 5]),
        ("reorder,nth=2", &[1, 3, 2, 4, 5]),
        ("reorder,nth=1-2,by=2", &[3, 4, 1, 2, 5]),
        ("reorder,nth=4,by=9", &[1, 2, 3, 5, 4]),
        ("delay=1ms,nth=2-3", &[1, 4, 5, 2, 3]),
    ] {
        assert_eq!(run(&[rule], 0, 5).psns_sent(), expected, "{rule}");

        let mut bench = Bench::new(&[&format!("{rule},dir=in")], 0, None);
        (1..=5).for_each(|psn| bench.send(&send_only(psn)));
        assert_eq!(bench.psns_sent(), [1, 2, 3, 4, 5]);
        let mut delivered = bench.receive((1..=5).map(send_only).collect());
        bench.now = bench.link.deadline().unwrap_or_default();
        delivered.extend(bench.receive(Vec::new()));
        let psns: Vec<_> = delivered.iter().map(|(packet, _)| psn_of(packet)).collect();
        assert_eq!(psns, expected, "{rule},dir=in");
    }
}

#[test]
fn a_seed_gives_the_same_faults_in_every_release() {
    let sent = run(&["drop=20%"], 7, 40).psns_sent();
    let dropped: Vec<_> = (1..=40).filter(|psn| !sent.contains(psn)).collect();
    assert_eq!(dropped, [4, 6, 7, 10, 16, 31, 34, 35, 40]);

    let rules = ["drop=5%", "duplicate=5%", "reorder=5%", "corrupt=5%", "delay=5%"];
    let sent = |seed| run(&rules, seed, 500).far().sent.clone();
    assert!(sent(1) == sent(1) && sent(1) != sent(2));
}

#[test]
fn chances_are_kept() {
    // Four standard deviations either side of 400.
    let lost = 20_000 - run(&["drop=2%"], 1, 20_000).far().sent.len();
    assert!((320..480).contains(&lost), "{lost}");
}

#[test]
fn a_late_packet_takes_its_new_slots_header_values() {
    let bench = run(&["duplicate=20%", "reorder=20%,by=3", "delay=20%"], 3, 200);
    let far = bench.far();
    assert!(far.sent.len() > 200);
    for (index, packet) in (0..).zip(&far.sent) {
        let envelope = Envelope::parse(packet).unwrap().envelope;
        assert_eq!((envelope.ip_id, envelope.source_port), (index, index));
        assert!(icrc::verify(packet));
    }
}

#[test]
fn damage_is_detectable_on_every_link() {
    for omits_icrc in [false, true] {
        let mut bench = Bench::new(&["corrupt,dir=both"], 5, None);
        bench.far().omits_icrc = omits_icrc;
        let mut packets: Vec<_> = (0..200).map(|psn| packet(4, 17, psn, psn as usize)).collect();
        packets.iter().for_each(|packet| bench.send(packet));
        assert_eq!(bench.far().sent.len(), 200);
        for packet in &bench.far().sent {
            assert!(if omits_icrc {
                Envelope::parse(packet).is_err()
            } else {
                !icrc::verify(packet)
            });
        }
        packets.iter_mut().filter(|_| !omits_icrc).for_each(|packet| icrc::seal(packet));
        let delivered = bench.receive(packets);
        assert_eq!(delivered.len(), 200);
        assert!(delivered.iter().all(|(packet, check)| *check && !icrc::verify(packet)));
    }
}

#[test]
fn filters_narrow_what_counts() {
    let (send, uc_write_last, acknowledge) = (4, 0x28, 17);
    let mut nak = packet(acknowledge, 17, 5, 4);
    nak[40] = 0x60;
    let packets = [
        packet(send, 17, 1, 8),
        packet(send, 18, 2, 8),
        packet(uc_write_last, 18, 3, 8),
        packet(acknowledge, 17, 4, 4),
        nak,
        packet(0x64, 1, 6, 264),
    ];
    for (filter, dropped) in [
        ("opcode=send", &[1, 2][..]),
        ("opcode=write+cm", &[3, 6]),
        ("opcode=ack", &[4]),
        ("opcode=nak", &[5]),
        ("opcode=ACKNOWLEDGE", &[4, 5]),
        ("qp=18", &[2, 3]),
        ("qp=17,nth=2", &[4]),
    ] {
        let mut bench = Bench::new(&[&format!("drop,{filter}")], 0, None);
        packets.iter().for_each(|packet| bench.send(packet));
        let expected: Vec<_> = (1..=6).filter(|psn| !dropped.contains(psn)).collect();
        assert_eq!(bench.psns_sent(), expected, "{filter}");
    }
}

#[test]
fn tcp_segments_are_told_apart_and_damaged() {
    let ends = ("[fd00::1]:1".parse().unwrap(), "[fd00::2]:2".parse().unwrap());
    let segment = |data: &[u8]| tcp::synthesise(ends, (1, 1), tcp::ACK, data);
    let [ack, request, send, write] =
        [&b""[..], b"MPA ID Req Frame", b"\0\x20\x41\x43...", b"\0\x20\xc1\x40"].map(segment);
    let mut bench = Bench::new(&["drop,opcode=cm", "corrupt,opcode=ack+send"], 0, None);
    [&ack, &request, &send, &write].iter().for_each(|packet| bench.send(packet));
    let verdicts: Vec<_> = bench.far().sent.iter().map(|p| (p.len(), tcp::verify(p))).collect();
    assert_eq!(verdicts, [(ack.len(), false), (send.len(), false), (write.len(), true)]);
}

#[test]
fn a_held_packet_waits_for_its_time_and_for_room() {
    let mut bench = Bench::new(&["delay=5ms"], 0, None);
    bench.send(&send_only(1));
    let due = Time::default() + Duration::from_millis(5);
    assert_eq!(bench.link.deadline(), Some(due));
    bench.link.flush(Time::from_nanos(due.nanos() - 1));
    bench.far().congested = true;
    bench.link.flush(due);
    assert_eq!(bench.psns_sent(), []);
    let retry = bench.link.deadline().filter(|&retry| retry > due).unwrap();
    assert!(bench.link.reserve(due, TO, 100).is_none());
    bench.far().congested = false;
    bench.link.flush(retry);
    assert_eq!((bench.psns_sent(), bench.link.deadline()), (vec![1], None));
}

#[test]
fn draining_sends_what_is_held() {
    let mut bench = Bench::new(&["delay=1000s"], 0, None);
    bench.send(&send_only(1));
    bench.link.drain(bench.now);
    assert_eq!(bench.psns_sent(), [1]);
}

#[test]
fn memory_is_bounded_by_letting_the_oldest_go() {
    let count = CAPACITY as u32 / 4096 + 500;
    let mut bench = Bench::new(&["delay=1000s,dir=both"], 0, None);
    let packets: Vec<_> = (0..count).map(|psn| packet(4, 17, psn, 4096)).collect();
    packets.iter().for_each(|packet| bench.send(packet));
    let early = bench.psns_sent();
    assert!((500..1000).contains(&early.len()) && early.iter().copied().eq(0..early.len() as u32));
    assert_eq!(bench.receive(packets).len(), early.len());
}
