//! Storage-style transfers, and the depth that a device can hold.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use softrnic::storage::{Transfer, TransferQueue, Workload, max_depth};
use softrnic::{
    Builder, Check, Device, Fabric, Features, Integrity, IntegrityFields, Key, Protection,
    QpOptions, QueuePair, Region, Request, Result, Slice, Status, Transport,
};
use softrnic_rxe::profile::Profile;

const TIMEOUT: Duration = Duration::from_secs(60);

fn simulated(builder: Builder) -> Result<Device> {
    Fabric::new(3).add_host().open(&builder.check(Check::Off))
}

/// A device with these limits, as a profile's file has them.
fn limited(limits: &str, transport: Transport) -> Result<Device> {
    let file = tempfile::Builder::new().suffix(".toml").tempfile()?;
    std::fs::write(&file, limits)?;
    Builder::new().transport(transport).profile(file.path().to_string_lossy()).open()
}

fn connected(
    device: &Device,
    workload: &Workload,
    depth: u32,
) -> Result<(TransferQueue, QueuePair)> {
    let (pd, options) = (device.alloc_pd()?, QpOptions::default().ack_timeout(14));
    let queue = TransferQueue::new(&pd, workload, depth, &options)?;
    let peer = pd.create_qp(&options.depth(depth).sges(1))?;
    queue.qp().pair_with(&peer)?;
    Ok((queue, peer))
}

/// All of `region` as `count` slices of random lengths in random order, and their ranges.
fn scatter(
    region: &Region,
    count: usize,
    random: &mut StdRng,
) -> (Vec<Slice>, Vec<(usize, usize)>) {
    let mut cuts = rand::seq::index::sample(random, region.len() - 1, count - 1).into_vec();
    cuts.iter_mut().for_each(|cut| *cut += 1);
    cuts.extend([0, region.len()]);
    cuts.sort_unstable();
    let mut ranges: Vec<_> = cuts.windows(2).map(|pair| (pair[0], pair[1])).collect();
    ranges.shuffle(random);
    (ranges.iter().map(|&(start, end)| region.slice(start..end)).collect(), ranges)
}

fn gathered(region: &Region, ranges: &[(usize, usize)]) -> Result<Vec<u8>> {
    let bytes = region.to_vec()?;
    Ok(ranges.iter().flat_map(|&(start, end)| &bytes[start..end]).copied().collect())
}

fn noise(length: usize, random: &mut StdRng) -> Vec<u8> {
    let mut data = vec![0; length];
    random.fill(&mut data[..]);
    data
}

/// The greatest depth can be created and kept full of the largest transfers, and no greater one.
fn depth_is_exact(device: &Device, blocks: usize, segments: usize, integrity: bool) -> Result<()> {
    let mut random = StdRng::seed_from_u64((blocks * segments) as u64);
    let workload = Workload::new(blocks * 512, segments as u32).integrity(integrity);
    let (depth, pd) = (max_depth(device, &workload)?, device.alloc_pd()?);
    let refusal = TransferQueue::new(&pd, &workload, depth + 1, &QpOptions::default()).unwrap_err();
    assert!(
        refusal.to_string().contains(&format!("limit for this workload is {depth}:")),
        "{refusal}"
    );

    let (mut queue, peer) = connected(device, &workload, depth)?;
    let pd = peer.pd();
    let (source, sink) =
        (pd.region_from(&noise(blocks * 512, &mut random))?, pd.region(blocks * 512)?);
    let theirs = pd.region(blocks * 520)?;
    let (from, from_ranges) = scatter(&source, segments, &mut random);
    let (into, into_ranges) = scatter(&sink, segments, &mut random);
    let start = |queue: &mut TransferQueue, id: u64| {
        let transfer = match id % 2 {
            0 => Transfer::write(from.clone(), theirs.remote(0)),
            _ => Transfer::read(into.clone(), theirs.remote(0)),
        };
        let protected = integrity.then_some(Integrity::new(512, Protection::Wire, 9));
        queue.start(id, protected.into_iter().fold(transfer, Transfer::integrity))?;
        peer.post_recv(0, [])?;
        queue.send(id, Request::send([]))
    };

    let depth = u64::from(depth);
    (0..depth).try_for_each(|id| start(&mut queue, id))?;
    // Each transfer that ends makes room for exactly one more.
    for id in 0..8 {
        assert_eq!(start(&mut queue, 0).unwrap_err().errno(), libc::ENOMEM);
        assert_eq!((queue.wait(TIMEOUT)?.ok()?, queue.wait(TIMEOUT)?.ok()?), (id, id));
        peer.wait_recv()?;
        start(&mut queue, depth + id)?;
    }
    assert!(gathered(&sink, &into_ranges)? == gathered(&source, &from_ranges)?);
    Ok(())
}

fn depth_is_exact_under_every_profile(open: impl Fn(&str) -> Result<Device>) -> Result<()> {
    let mut random = StdRng::seed_from_u64(7);
    for profile in Profile::built_in_names() {
        let device = open(profile)?;
        let has_integrity = device.query()?.features.contains(Features::INTEGRITY);
        for integrity in [false, true] {
            let (blocks, segments) = (random.random_range(1..=2), random.random_range(1..=70));
            println!("{profile}: {blocks} blocks in {segments} segments, integrity {integrity}");
            match depth_is_exact(&device, blocks, segments, integrity) {
                Err(error) if integrity && !has_integrity => {
                    assert_eq!(error.errno(), libc::EOPNOTSUPP)
                }
                outcome => outcome?,
            }
        }
    }
    Ok(())
}

#[test]
fn depth_is_exact_on_roce() -> Result<()> {
    depth_is_exact_under_every_profile(|profile| simulated(Builder::new().profile(profile)))
}

#[test]
fn depth_is_exact_on_iwarp() -> Result<()> {
    depth_is_exact_under_every_profile(|profile| {
        Builder::new().transport(Transport::Iwarp).profile(profile).open()
    })
}

const SMALL: &str = "version = 1
[limits]
max_qp_wr = 400
max_sge = 3
max_sge_rd = 2
max_fast_reg_segments = 10
max_msg_sz = 1500";

#[test]
fn the_depth_counts_every_request_of_a_chain() -> Result<()> {
    let workload = Workload::new(1024, 10);
    let (roce, iwarp) = (limited(SMALL, Transport::Roce)?, limited(SMALL, Transport::Iwarp)?);
    // Four Writes or five Reads, and the Send.
    assert_eq!(max_depth(&roce, &workload.reads(false))?, 400 / 5);
    assert_eq!(max_depth(&roce, &workload)?, 400 / 6);
    assert_eq!(max_depth(&roce, &workload.sends(3))?, 400 / 8);
    // A registration, one Read, an invalidation and the Send.
    assert_eq!(max_depth(&iwarp, &workload.writes(false))?, 400 / 4);
    assert_eq!(max_depth(&roce, &Workload::new(1024, 1).integrity(true))?, 400 / 4);

    let refusal = |workload: Workload| max_depth(&roce, &workload).unwrap_err().to_string();
    assert!(refusal(Workload::new(1024, 1000)).contains("501 requests, and max_qp_wr is 400"));
    assert!(refusal(Workload::new(1024, 11).integrity(true)).contains("the device takes 10"));
    assert!(refusal(Workload::new(usize::MAX, u32::MAX)).contains("limit for this workload is 0"));
    assert!(refusal(Workload::new(0, 1)).contains("at least 1 byte"));
    Ok(())
}

#[test]
fn depth_is_exact_where_every_limit_splits_transfers() -> Result<()> {
    let mut random = StdRng::seed_from_u64(11);
    for transport in [Transport::Roce, Transport::Iwarp] {
        let device = limited(SMALL, transport)?;
        for round in 0..30 {
            let integrity = round % 3 == 0;
            let segments = random.random_range(1..=if integrity { 10 } else { 40 });
            depth_is_exact(&device, random.random_range(1..=20), segments, integrity)?;
        }
    }
    Ok(())
}

#[test]
fn protected_transfers_survive_loss_and_report_damage() -> Result<()> {
    let (device, mut random) =
        (simulated(Builder::new().fault("drop=5%"))?, StdRng::seed_from_u64(5));
    let (mut queue, peer) = connected(&device, &Workload::new(64 * 4096, 50).integrity(true), 2)?;
    let (pd, integrity) = (peer.pd(), Integrity::new(4096, Protection::Wire, 1000));
    let (source, sink) = (pd.region_from(&noise(64 * 4096, &mut random))?, pd.region(64 * 4096)?);
    let (theirs, (pieces, ranges)) = (pd.region(64 * 4104)?, scatter(&source, 50, &mut random));
    queue.start(1, Transfer::write(pieces, theirs.remote(0)).integrity(integrity))?;
    queue.start(2, Transfer::read(&sink, theirs.remote(0)).integrity(integrity))?;
    assert_eq!((queue.wait(TIMEOUT)?.ok()?, queue.wait(TIMEOUT)?.ok()?), (1, 2));
    assert!(sink.to_vec()? == gathered(&source, &ranges)?);

    theirs.write(41 * 4104 - 4, &7u32.to_be_bytes())?;
    queue.start(3, Transfer::read(&sink, theirs.remote(0)).integrity(integrity))?;
    let finished = queue.wait(TIMEOUT)?;
    let found = finished.mismatch.map(|m| (m.field, m.offset, m.expected, m.actual));
    assert_eq!(found, Some((IntegrityFields::REFERENCE_TAG, 40 * 4096, 1040, 7)));
    assert_eq!(finished.ok().unwrap_err().errno(), libc::EILSEQ);
    Ok(())
}

#[test]
fn a_failed_chain_ends_once_with_its_cause() -> Result<()> {
    let (mut queue, peer) = connected(&simulated(Builder::new())?, &Workload::new(100, 100), 2)?;
    let (local, theirs) = (peer.pd().region(100)?, peer.pd().region(100)?);
    let bytes: Vec<_> = (0..100).map(|at| local.slice(at..=at)).collect();
    let mut broken = bytes.clone();
    broken[40] = local.slice(..1).with_key(Key(1));
    queue.start(1, Transfer::write(broken, theirs.remote(0)))?;
    queue.start(2, Transfer::write(bytes, theirs.remote(0)))?;
    let ends = [queue.wait(TIMEOUT)?, queue.wait(TIMEOUT)?].map(|end| (end.id, end.status));
    assert_eq!(ends, [(1, Status::LocalProtection), (2, Status::Flushed)]);
    assert_eq!(queue.poll()?, None);
    Ok(())
}

#[test]
fn a_transfer_beyond_the_workload_is_refused_and_costs_nothing() -> Result<()> {
    let workload = Workload::new(1024, 2).reads(false).integrity(true);
    let (mut queue, peer) = connected(&simulated(Builder::new())?, &workload, 1)?;
    let region = peer.pd().region(1025)?;
    let (remote, blocks) = (region.remote(0), Integrity::new(512, Protection::Memory, 0));
    for (transfer, words) in [
        (Transfer::write(&region, remote), "1025 bytes, but max_length is 1024"),
        (Transfer::write(vec![region.slice(..1); 3], remote), "3 slices, but max_segments is 2"),
        (Transfer::read(region.slice(..1), remote), "is a Read"),
        (Transfer::write(region.slice(..512), remote).integrity(blocks), "whole blocks of 520"),
    ] {
        let message = queue.start(0, transfer).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    queue.start(1, Transfer::write([], remote))?;
    assert_eq!(queue.wait(TIMEOUT)?.ok()?, 1);
    Ok(())
}
