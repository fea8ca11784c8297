//! One request from its post to its completion, between two QPs of a device, on one thread.

#![expect(missing_docs, reason = "criterion's macros make public functions")]

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use softrnic::{Builder, CompletionQueue, Request};
use softrnic_benches::PAYLOAD_LENS;

/// Spins, since a wait would measure waking a thread.
fn complete(queue: &CompletionQueue) {
    loop {
        if let Some(completion) = queue.poll().unwrap() {
            completion.ok().unwrap();
            return;
        }
    }
}

fn requests(criterion: &mut Criterion) {
    let device = Builder::new().open().unwrap();
    let (a, b) = device.connected_pair().unwrap();
    let mut group = criterion.benchmark_group("rc");
    for len in PAYLOAD_LENS.into_iter().chain([64 << 10]) {
        group.throughput(Throughput::Bytes(len as u64));
        let (local, remote) = (a.pd().region(len).unwrap(), b.pd().region(len).unwrap());
        let run = |request| {
            a.post(request).unwrap();
            complete(a.send_cq());
        };
        group.bench_function(BenchmarkId::new("write", len), |bencher| {
            bencher.iter(|| run(Request::write(&local, remote.remote(0))));
        });
        group.bench_function(BenchmarkId::new("read", len), |bencher| {
            bencher.iter(|| run(Request::read(&local, remote.remote(0))));
        });
        group.bench_function(BenchmarkId::new("send", len), |bencher| {
            bencher.iter(|| {
                b.post_recv(0, &remote).unwrap();
                run(Request::send(&local));
                complete(b.recv_cq());
            });
        });
    }
    group.finish();
}

criterion_group!(benches, requests);
criterion_main!(benches);
