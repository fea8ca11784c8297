//! Sends, Writes and Reads on connected queue pairs, with every byte compared.

use std::sync::atomic::Ordering;

use super::check::*;
use super::rig::*;
use crate::verbs::{SendFlags, SendOp, SendWr, Sge};
use crate::{
    Features, Key, Mtu, Psn, QpOptions, QpType, QueuePair, Region, Remote, Request, Slice, Status,
    WcOpcode,
};

cases![
    rc_at_every_packet_boundary,
    uc_at_every_packet_boundary,
    long_messages,
    sequence_numbers_wrap,
    unequal_lists_scatter_and_gather,
    inline_data_of_every_size,
    inline_data_is_copied_when_posted,
    empty_writes_and_reads_need_no_key,
    operations_take_effect_in_order,
    a_fence_waits_for_reads,
    reads_beyond_the_depth_wait_their_turn,
    both_directions_at_once,
    writes_land_while_nobody_polls,
    uc_drops_what_finds_no_receive,
];

const IMMEDIATE: u32 = 0x1234_5678;
/// Untouched bytes around each message, which also make its address odd.
const MARGIN: usize = 13;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    Send,
    SendWithImmediate,
    Write,
    WriteWithImmediate,
    Read,
}

fn operations(rig: &Rig, qp_type: QpType) -> Vec<Operation> {
    use Operation::*;
    match qp_type {
        // Immediate data is an extension of iWARP that no feature advertises.
        QpType::Rc if rig.is_iwarp() => vec![Send, Write, Read],
        QpType::Rc => vec![Send, SendWithImmediate, Write, WriteWithImmediate, Read],
        _ => vec![Send, SendWithImmediate, Write, WriteWithImmediate],
    }
}

/// Moves `length` bytes, and checks them, their margins and the completions.
fn transfer(
    rig: &Rig,
    (a, b): &(QueuePair, QueuePair),
    operation: Operation,
    length: usize,
) -> Checked {
    use Operation::*;
    let (source, all) = rig.filled(3 + length + MARGIN)?;
    let target = rig.blank(MARGIN + length + MARGIN)?;
    let (data, remote) = (source.slice(3..3 + length), target.remote(MARGIN));
    let (request, opcode) = match operation {
        Send => (Request::send(data), WcOpcode::Send),
        SendWithImmediate => (Request::send(data).immediate(IMMEDIATE), WcOpcode::Send),
        Write => (Request::write(data, remote), WcOpcode::Write),
        WriteWithImmediate => (Request::write(data, remote).immediate(IMMEDIATE), WcOpcode::Write),
        Read => {
            (Request::read(target.slice(MARGIN..MARGIN + length), source.remote(3)), WcOpcode::Read)
        }
    };
    match operation {
        Send | SendWithImmediate => b.post_recv(2, target.slice(MARGIN..))?,
        WriteWithImmediate => b.post_recv(2, [])?,
        Write | Read => {}
    }
    let done = run(a, request.id(1))?;
    ensure_eq!((done.wr_id, done.opcode, done.qpn), (1, opcode, a.qpn()));
    match operation {
        Read => ensure_eq!(done.byte_len as usize, length),
        Write => ping(a, b)?,
        _ => {
            let arrival = received(b)?;
            let is_write = operation == WriteWithImmediate;
            let opcode = if is_write { WcOpcode::ReceiveWrite } else { WcOpcode::Receive };
            ensure_eq!((arrival.wr_id, arrival.opcode, arrival.qpn), (2, opcode, b.qpn()));
            ensure_eq!(arrival.byte_len as usize, length);
            ensure_eq!(arrival.immediate, (operation != Send).then_some(IMMEDIATE));
            ensure_eq!(arrival.invalidated, None);
        }
    }
    holds(&target, MARGIN, &all[3..3 + length])
}

fn transfer_each(
    rig: &Rig,
    qp_type: QpType,
    pair: &(QueuePair, QueuePair),
    lengths: &[usize],
) -> Checked {
    for operation in operations(rig, qp_type) {
        for &length in lengths {
            during(format_args!("{operation:?} of {length}"), || {
                transfer(rig, pair, operation, length)
            })?;
        }
    }
    Ok(())
}

fn at_every_packet_boundary(rig: &Rig, qp_type: QpType) -> Checked {
    for &mtu in Mtu::ALL.iter().filter(|&&mtu| mtu <= rig.port.active_mtu) {
        let pair = rig.pair_with(&QpOptions::new(qp_type).mtu(mtu))?;
        let around =
            |packets: usize| [0, 1, 2].map(|step| packets * mtu.bytes() as usize + step - 1);
        let lengths = [[0, 1, 2], [3, 4, 5], around(1), around(2), around(3)].concat();
        during(format_args!("MTU {mtu}"), || transfer_each(rig, qp_type, &pair, &lengths))?;
    }
    Ok(())
}

fn rc_at_every_packet_boundary(rig: &Rig) -> Checked {
    at_every_packet_boundary(rig, QpType::Rc)
}

fn uc_at_every_packet_boundary(rig: &Rig) -> Checked {
    rig.need(Features::UC)?;
    at_every_packet_boundary(rig, QpType::Uc)
}

fn long_messages(rig: &Rig) -> Checked {
    transfer_each(rig, QpType::Rc, &rig.pair()?, &[65_535, 65_536, 65_537, (1 << 20) + 3])
}

fn sequence_numbers_wrap(rig: &Rig) -> Checked {
    rig.need_infiniband()?;
    for qp_type in rig.types().filter(|&qp_type| qp_type != QpType::Ud) {
        let options = QpOptions::new(qp_type).mtu(Mtu::Mtu256).psn(Psn::new(0xff_fffd));
        for operation in operations(rig, qp_type) {
            let pair = rig.pair_with(&options)?;
            during(format_args!("{qp_type} {operation:?}"), || {
                transfer(rig, &pair, operation, 2000)?;
                transfer(rig, &pair, operation, 300)
            })?;
        }
    }
    Ok(())
}

/// Slices of these lengths, laid out in `region` back to front with gaps.
fn pieces(region: &Region, lengths: &[usize]) -> (Vec<Slice>, Vec<std::ops::Range<usize>>) {
    let mut end = region.len();
    let ranges: Vec<_> = (lengths.iter())
        .map(|length| {
            end -= length + MARGIN;
            end..end + length
        })
        .collect();
    (ranges.iter().map(|range| region.slice(range.clone())).collect(), ranges)
}

fn unequal_lists_scatter_and_gather(rig: &Rig) -> Checked {
    const ROOM: usize = 20_000;
    let most = rig.limits.max_sge.min(16) as usize;
    let (a, b) = rig.pair_with(&QpOptions::default().sges(most as u32).depth(4))?;
    let split = |count: usize, step: usize| {
        let mut lengths: Vec<_> = (1..count).map(|index| index * step % 601).collect();
        lengths.insert(count / 2, 10_000 - lengths.iter().sum::<usize>());
        lengths
    };
    let (source, all) = rig.filled(ROOM)?;
    let (gather, ranges) = pieces(&source, &split(most, 257));
    let message: Vec<u8> = ranges.into_iter().flat_map(|range| all[range].to_vec()).collect();
    let scattered = |target: &Region, ranges: Vec<std::ops::Range<usize>>| {
        let (mut expected, mut rest) = (vec![0; ROOM], &message[..]);
        for range in ranges {
            let (piece, later) = rest.split_at(range.len());
            expected[range].copy_from_slice(piece);
            rest = later;
        }
        same_bytes(&target.to_vec()?, &expected)
    };

    let target = rig.blank(ROOM)?;
    let (scatter, ranges) = pieces(&target, &split(most.max(2) - 1, 1));
    b.post_recv(0, scatter)?;
    run(&a, Request::send(gather.clone()))?;
    ensure_eq!(received(&b)?.byte_len as usize, message.len());
    during("Send", || scattered(&target, ranges))?;

    let flat = rig.blank(ROOM)?;
    run(&a, Request::write(gather, flat.remote(1)))?;
    ping(&a, &b)?;
    during("Write", || holds(&flat, 1, &message))?;

    let target = rig.blank(ROOM)?;
    let (scatter, ranges) = pieces(&target, &split(most.min(rig.limits.max_sge_rd as usize), 199));
    run(&a, Request::read(scatter, flat.remote(1)))?;
    during("Read", || scattered(&target, ranges))
}

fn inline_data_of_every_size(rig: &Rig) -> Checked {
    let most = rig.limits.max_inline_data.max(64);
    let (a, b) = rig.pair_with(&QpOptions::default().inline(most).mtu(Mtu::Mtu256))?;
    for length in (0..=17).chain([most as usize / 2, most as usize - 1, most as usize]) {
        let (data, inbox, target) =
            (pattern(length), rig.blank(length + 1)?, rig.blank(length + 1)?);
        b.post_recv(0, &inbox)?;
        run(&a, Request::write_inline(&data, target.remote(0)))?;
        run(&a, Request::send_inline(&data))?;
        ensure_eq!(received(&b)?.byte_len as usize, length);
        holds(&inbox, 0, &data)?;
        holds(&target, 0, &data)?;
    }
    Ok(())
}

fn inline_data_is_copied_when_posted(rig: &Rig) -> Checked {
    let ((a, b), inbox) = (rig.pair()?, rig.blank(40)?);
    // Without a receive the Send is repeated, long after its buffer has changed.
    if rig.is_iwarp() {
        b.post_recv(0, &inbox)?;
    }
    let mut data = pattern(40);
    let entry = |part: &[u8]| Sge {
        address: part.as_ptr().expose_provenance() as u64,
        length: part.len() as u32,
        lkey: Key(0xbad),
    };
    let entries = [entry(&data[..7]), entry(&data[7..])];
    let request = SendWr::new(0, SendOp::Send, &entries, SendFlags::SIGNALED | SendFlags::INLINE);
    // SAFETY: the entries are parts of `data`.
    unsafe { rig.verbs().post_send(a.qpn(), &[request]) }?;
    data.fill(0);
    std::hint::black_box(&data);
    if !rig.is_iwarp() {
        rig.device.sleep(QUIET);
        b.post_recv(0, &inbox)?;
    }
    sent(&a)?;
    received(&b)?;
    holds(&inbox, 0, &pattern(40))
}

fn empty_writes_and_reads_need_no_key(rig: &Rig) -> Checked {
    let (a, b) = rig.pair()?;
    let nowhere = Remote { address: 0xdead_0000, rkey: Key(0x0bad_0bad) };
    run(&a, Request::write([], nowhere))?;
    run(&a, Request::read([], nowhere))?;
    ping(&a, &b)
}

fn operations_take_effect_in_order(rig: &Rig) -> Checked {
    const LENGTH: usize = 30_000;
    let (a, b) = rig.pair()?;
    let (source, data) = rig.filled(LENGTH + 1)?;
    let (target, copy) = (rig.blank(LENGTH)?, rig.blank(LENGTH)?);
    b.post_recv(0, [])?;
    a.post_list([
        Request::write(source.slice(..LENGTH), target.remote(0)).id(0),
        Request::write(source.slice(1..), target.remote(0)).id(1),
        Request::read(&copy, target.remote(0)).id(2),
        Request::send([]).id(3),
    ])?;
    received(&b)?;
    holds(&target, 0, &data[1..])?;
    complete_in_order(a.send_cq(), 0..4, Status::Success)?;
    holds(&copy, 0, &data[1..])
}

fn a_fence_waits_for_reads(rig: &Rig) -> Checked {
    const LENGTH: usize = 200_000;
    let (a, b) = rig.pair()?;
    let ((source, data), relay, inbox) = (rig.filled(LENGTH)?, rig.blank(LENGTH)?, rig.blank(99)?);
    b.post_recv(0, &inbox)?;
    a.post_list([
        Request::read(&relay, source.remote(0)).unsignaled(),
        Request::send(relay.slice(LENGTH - 99..)).fenced(),
    ])?;
    sent(&a)?;
    received(&b)?;
    holds(&inbox, 0, &data[LENGTH - 99..])
}

fn reads_beyond_the_depth_wait_their_turn(rig: &Rig) -> Checked {
    const EACH: usize = 1500;
    for depth in [1, 2, 4] {
        let (a, _b) = rig.pair_with(&QpOptions::default().read_depth(depth))?;
        let ((source, data), target) = (rig.filled(40 * EACH)?, rig.blank(40 * EACH)?);
        a.post_list((0..40).map(|n| {
            Request::read(target.slice(n * EACH..(n + 1) * EACH), source.remote(n * EACH))
                .id(n as u64)
        }))?;
        complete_in_order(a.send_cq(), 0..40, Status::Success)?;
        holds(&target, 0, &data)?;
    }
    Ok(())
}

fn both_directions_at_once(rig: &Rig) -> Checked {
    const EACH: usize = 20_001;
    let (a, b) = rig.pair()?;
    let (source, data) = rig.filled(30 * EACH)?;
    let targets = [rig.blank(30 * EACH)?, rig.blank(30 * EACH)?];
    for n in 0..30 {
        let range = n * EACH..(n + 1) * EACH;
        for ((from, to), target) in [(&a, &b), (&b, &a)].into_iter().zip(&targets) {
            let request = match n % 3 {
                0 => Request::write(source.slice(range.clone()), target.remote(range.start)),
                1 => Request::read(target.slice(range.clone()), source.remote(range.start)),
                _ => {
                    to.post_recv(n as u64, target.slice(range.clone()))?;
                    Request::send(source.slice(range.clone()))
                }
            };
            from.post(request.id(n as u64))?;
        }
    }
    for qp in [&a, &b] {
        complete_in_order(qp.send_cq(), 0..30, Status::Success)?;
        complete_in_order(qp.recv_cq(), (2..30).step_by(3), Status::Success)?;
    }
    targets.iter().try_for_each(|target| holds(target, 0, &data))
}

/// Programs watch a message's last bytes, and take the rest to be there too.
fn writes_land_while_nobody_polls(rig: &Rig) -> Checked {
    const LENGTH: usize = 100_000;
    let (a, _b) = rig.pair()?;
    let ((source, data), target) = (rig.filled(LENGTH)?, rig.blank(LENGTH)?);
    a.post(Request::write(&source, target.remote(0)))?;
    let last = target.atomic(LENGTH - 8)?;
    let landed = || Ok((last.load(Ordering::Acquire).to_ne_bytes()[7] != 0).then_some(()));
    rig.device.wait_for("last byte", PATIENCE, landed)?;
    holds(&target, 0, &data)
}

fn uc_drops_what_finds_no_receive(rig: &Rig) -> Checked {
    rig.need(Features::UC)?;
    let pair = rig.pair_with(&QpOptions::new(QpType::Uc))?;
    let ((a, b), (source, _), marker) = (&pair, rig.filled(5000)?, rig.blank(8)?);
    run(a, Request::send(&source))?;
    run(a, Request::write(source.slice(..8), marker.remote(0)))?;
    let passed = || Ok((marker.atomic(0)?.load(Ordering::Acquire) != 0).then_some(()));
    rig.device.wait_for("Write after the dropped Send", PATIENCE, passed)?;
    nothing(b.recv_cq().wait(QUIET))?;
    transfer(rig, &pair, Operation::Send, 3000)
}
