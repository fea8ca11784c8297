//! Registration by work request.

use super::check::*;
use super::rig::*;
use crate::{Access, Features, QpState, Region, Request, Status, WcOpcode};

cases![
    pieces_become_one_region,
    it_serves_local_requests_posted_right_after,
    it_grants_nothing_until_registered,
    invalidation_revokes_it_until_the_next_registration,
    a_send_invalidates_it,
    it_must_be_free_to_be_registered,
    it_cannot_exceed_its_pieces,
];

fn allocate(rig: &Rig, segments: u32) -> Checked<Region> {
    rig.need(Features::FAST_REGISTRATION)?;
    Ok(rig.pd.alloc_region(segments)?)
}

fn pieces_become_one_region(rig: &Rig) -> Checked {
    let (fast, (a, b)) = (allocate(rig, 16)?, rig.pair()?);
    let (backing, (source, data)) =
        (rig.pd.register(16 * 500, Access::LOCAL_WRITE)?, rig.filled(16 * 499)?);
    // More pieces than a request has entries, back to front.
    let pieces: Vec<_> = (0..16).rev().map(|n| backing.slice(n * 500..n * 500 + 499)).collect();
    let done = run(&a, Request::fast_register(&fast, pieces, READ_WRITE))?;
    ensure_eq!(done.opcode, WcOpcode::FastRegister);

    let copy = rig.blank(1000)?;
    ping(&a, &b)?;
    run(&b, Request::write(&source, fast.remote(0)))?;
    run(&b, Request::read(&copy, fast.remote(700)))?;
    let expected: Vec<u8> =
        data.chunks(499).rev().flat_map(|piece| [piece, &[0]].concat()).collect();
    holds(&backing, 0, &expected)?;
    holds(&copy, 0, &data[700..1700])?;
    rig.rejected(&b, Request::write(&source, fast.remote(1)), Status::RemoteAccess)
}

fn it_serves_local_requests_posted_right_after(rig: &Rig) -> Checked {
    let (fast, (a, b)) = (allocate(rig, 2)?, rig.pair()?);
    let ((source, data), inbox) = (rig.filled(100)?, rig.blank(100)?);
    b.post_recv(0, &inbox)?;
    let pieces = [source.slice(60..), source.slice(..60)];
    a.post_list([
        Request::fast_register(&fast, pieces, Access::empty()).unsignaled(),
        Request::send(&fast),
    ])?;
    sent(&a)?;
    received(&b)?;
    holds(&inbox, 0, &[&data[60..], &data[..60]].concat())
}

fn it_grants_nothing_until_registered(rig: &Rig) -> Checked {
    let (fast, (a, _b)) = (allocate(rig, 1)?, rig.pair()?);
    rig.rejected(&a, Request::write_inline(&[1], fast.remote(0)), Status::RemoteAccess)
}

fn invalidation_revokes_it_until_the_next_registration(rig: &Rig) -> Checked {
    let (fast, (a, b)) = (allocate(rig, 1)?, rig.pair()?);
    // The tag wraps around.
    for round in 0..300u32 {
        let backing = rig.blank(4)?;
        run(&a, Request::fast_register(&fast, &backing, READ_WRITE))?;
        run(&a, Request::write_inline(&round.to_ne_bytes(), fast.remote(0)))?;
        ping(&a, &b)?;
        run(&a, Request::invalidate(fast.lkey()))?;
        holds(&backing, 0, &round.to_ne_bytes())?;
    }
    let (old, backing) = (fast.remote(0), rig.blank(4)?);
    rig.rejected(&a, Request::write_inline(&[1], old), Status::RemoteAccess)?;

    let (a, _b) = rig.pair()?;
    run(&a, Request::fast_register(&fast, &backing, READ_WRITE))?;
    rig.rejected(&a, Request::write_inline(&[1], old), Status::RemoteAccess)?;
    untouched(&backing)
}

fn a_send_invalidates_it(rig: &Rig) -> Checked {
    let (fast, (a, b), backing) = (allocate(rig, 1)?, rig.pair()?, rig.blank(4)?);
    run(&a, Request::fast_register(&fast, &backing, READ_WRITE))?;
    b.post_recv(0, [])?;
    run(&a, Request::send([]).invalidating(fast.lkey()))?;
    ensure_eq!(received(&b)?.invalidated, Some(fast.lkey()));
    rig.rejected(&a, Request::write_inline(&[1], fast.remote(0)), Status::RemoteAccess)?;
    untouched(&backing)
}

fn it_must_be_free_to_be_registered(rig: &Rig) -> Checked {
    let (fast, (a, _b), backing) = (allocate(rig, 1)?, rig.pair()?, rig.blank(4)?);
    run(&a, Request::fast_register(&fast, &backing, READ_WRITE))?;
    fails(&a, Request::fast_register(&fast, &backing, READ_WRITE), Status::WindowBind)?;
    reaches(&a, QpState::Error)
}

fn it_cannot_exceed_its_pieces(rig: &Rig) -> Checked {
    allocate(rig, 1)?;
    refused(rig.pd.alloc_region(rig.limits.max_fast_reg_segments + 1), libc::EINVAL)?;
    let (good, read_only) = (rig.blank(8)?, rig.pd.register(8, Access::empty())?);
    let foreign = rig.device.alloc_pd()?.region(8)?;
    for (flaw, pieces) in [
        ("too many pieces", vec![good.slice(..); 3]),
        ("past the end", vec![good.slice(..9)]),
        ("no LOCAL_WRITE", vec![read_only.slice(..)]),
        ("another domain", vec![foreign.slice(..)]),
    ] {
        let (fast, (a, _b)) = (allocate(rig, 2)?, rig.pair()?);
        if a.post(Request::fast_register(&fast, pieces, READ_WRITE)).is_ok() {
            let status = a.send_cq().wait(PATIENCE)?.status;
            ensure!(status != Status::Success, "{flaw}: it succeeded");
        }
    }
    Ok(())
}
