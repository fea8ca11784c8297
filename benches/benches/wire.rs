//! The cost of one packet's headers and checksum.

#![expect(missing_docs, reason = "criterion's macros make public functions")]

use std::convert::Infallible;
use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use softrnic_benches::PAYLOAD_LENS;
use softrnic_wire::envelope::Envelope;
use softrnic_wire::iwarp::{Deframer, Framer, Framing};
use softrnic_wire::roce::{Bth, Headers, Opcode};
use softrnic_wire::{Psn, Qpn, icrc};

const RC_SEND_ONLY: u8 = 0x04;

fn send(address: &str, payload_len: usize) -> (Envelope, Headers, Vec<u8>) {
    let address = address.parse().unwrap();
    let envelope = Envelope {
        source: address,
        destination: address,
        source_port: 0xc000,
        traffic_class: 0,
        hop_limit: 64,
        flow_label: 0,
        ip_id: 1,
    };
    let opcode = Opcode::from_byte(RC_SEND_ONLY).unwrap();
    let headers = Headers::new(Bth::new(opcode, Qpn::new(0x1001), Psn::new(1)));
    let mut packet = vec![0x5a; envelope.header_len() + headers.body_len(payload_len)];
    envelope.emit(&mut packet);
    headers.emit(&mut packet[envelope.header_len()..], payload_len);
    icrc::seal(&mut packet);
    (envelope, headers, packet)
}

fn roce_headers(criterion: &mut Criterion) {
    for (family, address) in [("ipv4", "10.0.0.1"), ("ipv6", "fd00::1")] {
        let (envelope, headers, mut packet) = send(address, 64);
        criterion.bench_function(&format!("parse/{family}"), |bencher| {
            bencher.iter(|| Headers::parse(Envelope::parse(black_box(&packet)).unwrap().body));
        });
        criterion.bench_function(&format!("emit/{family}"), |bencher| {
            bencher.iter(|| {
                black_box(&envelope).emit(&mut packet);
                black_box(black_box(&headers).emit(&mut packet[envelope.header_len()..], 64));
            });
        });
    }
}

fn checksums(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("crc");
    for len in PAYLOAD_LENS {
        group.throughput(Throughput::Bytes(len as u64));
        let (.., packet) = send("10.0.0.1", len);
        group.bench_function(BenchmarkId::new("icrc", len), |bencher| {
            bencher.iter(|| assert!(icrc::verify(black_box(&packet))));
        });

        let framing = Framing { crc: true, markers: false };
        let (mut framer, mut deframer) = (Framer::new(framing), Deframer::new(framing));
        let mut fpdu = vec![0x5a; framer.fpdu_len(len)];
        framer.frame(&mut fpdu, len, |_| Ok::<_, Infallible>(())).unwrap();
        group.bench_function(BenchmarkId::new("mpa", len), |bencher| {
            bencher.iter(|| assert!(deframer.next(&mut black_box(&fpdu[..])).unwrap().crc_ok));
        });
    }
    group.finish();
}

criterion_group!(benches, roce_headers, checksums);
criterion_main!(benches);
