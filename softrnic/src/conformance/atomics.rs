//! Atomics, the atomic write and flush.

use std::sync::atomic::Ordering::SeqCst;

use super::check::*;
use super::rig::*;
use crate::{Access, Features, QpState, Request, Status, WcOpcode};

cases![
    fetch_and_add,
    compare_and_swap,
    a_misaligned_word_is_an_invalid_request,
    queue_pairs_never_see_the_same_count,
    atomic_write,
    atomic_write_needs_write_access,
    flush,
    flush_needs_its_access,
];

fn fetch_and_add(rig: &Rig) -> Checked {
    rig.need(Features::ATOMICS)?;
    let ((a, _b), old, words) = (rig.pair()?, rig.blank(8)?, rig.blank(24)?);
    for (start, add) in
        [(100, 5), (0xffff_ffff, 1), (u64::MAX, 3), (0x0102_0304_0506_0708, 1 << 60)]
    {
        words.atomic(8)?.store(start, SeqCst);
        let done = run(&a, Request::fetch_add(&old, words.remote(8), add))?;
        ensure_eq!((done.opcode, done.byte_len), (WcOpcode::FetchAdd, 8));
        ensure_eq!(old.atomic(0)?.load(SeqCst), start);
        holds(&words, 8, &start.wrapping_add(add).to_ne_bytes())?;
    }
    Ok(())
}

fn compare_and_swap(rig: &Rig) -> Checked {
    const START: u64 = 0x0102_0304_0506_0708;
    rig.need(Features::ATOMICS)?;
    let ((a, _b), old, words) = (rig.pair()?, rig.blank(8)?, rig.blank(24)?);
    words.atomic(8)?.store(START, SeqCst);
    for (compare, end) in [(START ^ 1, START), (START ^ 1 << 63, START), (START, !START)] {
        let done = run(&a, Request::compare_swap(&old, words.remote(8), compare, !START))?;
        ensure_eq!((done.opcode, done.byte_len), (WcOpcode::CompareSwap, 8));
        ensure_eq!(old.atomic(0)?.swap(0, SeqCst), START);
        holds(&words, 8, &end.to_ne_bytes())?;
    }
    Ok(())
}

fn a_misaligned_word_is_an_invalid_request(rig: &Rig) -> Checked {
    rig.need(Features::ATOMICS)?;
    let ((a, b), old, words) = (rig.pair()?, rig.blank(8)?, rig.blank(24)?);
    rig.rejected(&a, Request::fetch_add(&old, words.remote(4), 1), Status::RemoteInvalidRequest)?;
    reaches(&b, QpState::Error)?;
    untouched(&words)
}

fn queue_pairs_never_see_the_same_count(rig: &Rig) -> Checked {
    const EACH: usize = 50;
    rig.need(Features::ATOMICS)?;
    let pairs = [rig.pair()?, rig.pair()?, rig.pair()?];
    let (counter, seen) = (rig.blank(8)?, rig.blank(pairs.len() * EACH * 8)?);
    for (n, (a, _)) in pairs.iter().cycle().take(pairs.len() * EACH).enumerate() {
        a.post(Request::fetch_add(seen.slice(n * 8..n * 8 + 8), counter.remote(0), 1))?;
    }
    for (a, _) in &pairs {
        complete_in_order(a.send_cq(), [0; EACH], Status::Success)?;
    }
    let seen = seen.to_vec()?;
    let mut counts: Vec<_> =
        seen.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
    counts.sort_unstable();
    ensure_eq!(counts, Vec::from_iter(0..(pairs.len() * EACH) as u64));
    ensure_eq!(counter.atomic(0)?.load(SeqCst), counts.len() as u64);
    Ok(())
}

fn atomic_write(rig: &Rig) -> Checked {
    const VALUE: u64 = 0x0102_0304_0506_0708;
    rig.need(Features::ATOMIC_WRITE)?;
    let ((a, _b), words) = (rig.pair()?, rig.pd.register(24, READ_WRITE)?);
    ensure_eq!(
        run(&a, Request::atomic_write(words.remote(8), VALUE))?.opcode,
        WcOpcode::AtomicWrite
    );
    holds(&words, 8, &VALUE.to_ne_bytes())?;
    rig.rejected(&a, Request::atomic_write(words.remote(4), 1), Status::RemoteInvalidRequest)?;
    holds(&words, 8, &VALUE.to_ne_bytes())
}

fn atomic_write_needs_write_access(rig: &Rig) -> Checked {
    rig.need(Features::ATOMIC_WRITE)?;
    let ((a, _b), word) = (rig.pair()?, rig.pd.register(8, READ_WRITE - Access::REMOTE_WRITE)?);
    rig.rejected(&a, Request::atomic_write(word.remote(0), 1), Status::RemoteAccess)?;
    untouched(&word)
}

fn flush(rig: &Rig) -> Checked {
    rig.need(Features::FLUSH)?;
    let (a, _b) = rig.pair()?;
    for length in [Some(5000), None] {
        let (source, data) = rig.filled(5000)?;
        let target = rig.pd.register(5000, READ_WRITE | Access::FLUSH_GLOBAL)?;
        a.post(Request::write(&source, target.remote(0)).unsignaled())?;
        let done = run(&a, Request::flush(target.remote(0), length, Access::FLUSH_GLOBAL))?;
        ensure_eq!(done.opcode, WcOpcode::Flush);
        holds(&target, 0, &data)?;
    }
    Ok(())
}

fn flush_needs_its_access(rig: &Rig) -> Checked {
    rig.need(Features::FLUSH)?;
    let target = rig.pd.register(64, READ_WRITE | Access::FLUSH_GLOBAL)?;
    for (length, placement) in [(64, Access::FLUSH_PERSISTENT), (65, Access::FLUSH_GLOBAL)] {
        let (a, _b) = rig.pair()?;
        let request = Request::flush(target.remote(0), Some(length), placement);
        rig.rejected(&a, request, Status::RemoteAccess)?;
    }
    Ok(())
}
