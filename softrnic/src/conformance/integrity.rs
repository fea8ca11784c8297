//! T10 protection information, inserted, checked and stripped in transfer.

use super::check::*;
use super::rig::*;
use crate::{
    Features, Integrity, IntegrityFields, Mismatch, Mtu, Protection, QpOptions, QueuePair, Region,
    Request, Status,
};

cases![
    every_operation_converts_between_memory_and_wire,
    a_block_may_come_in_pieces,
    the_first_mismatch_is_reported_once,
    unchecked_fields_and_escaped_blocks_pass,
    it_needs_a_queue_pair_made_for_it,
    it_needs_whole_blocks_of_a_known_size,
];

const BLOCKS: usize = 5;
const PLACES: [Protection; 3] = [Protection::Wire, Protection::Memory, Protection::Both];

/// The guard, bit by bit as the standard defines it.
fn guard(data: &[u8]) -> u16 {
    let shift = |crc: u16, _| if crc & 0x8000 == 0 { crc << 1 } else { crc << 1 ^ 0x8bb7 };
    data.iter().fold(0, |crc, &byte| (0..8).fold(crc ^ u16::from(byte) << 8, shift))
}

/// The reference tag wraps inside the transfer.
fn settings(block_size: u32, protection: Protection) -> Integrity {
    let mut integrity = Integrity::new(block_size, protection, u32::MAX - 1);
    integrity.application_tag = 0xa55a;
    integrity
}

/// The same blocks as they are in memory and on the wire.
fn images(integrity: &Integrity) -> (Vec<u8>, Vec<u8>) {
    let (bare, mut protected) = (pattern(BLOCKS * integrity.block_size as usize), Vec::new());
    for (index, block) in (0..).zip(bare.chunks(integrity.block_size as usize)) {
        protected.extend(block);
        protected.extend(guard(block).to_be_bytes());
        protected.extend(integrity.application_tag.to_be_bytes());
        protected.extend(integrity.reference_tag.wrapping_add(index).to_be_bytes());
    }
    match integrity.protection {
        Protection::Wire => (bare, protected),
        Protection::Memory => (protected, bare),
        Protection::Both => (protected.clone(), protected),
    }
}

/// A pair whose `a` has `region`, with integrity, over `memory`.
struct Scene {
    a: QueuePair,
    b: QueuePair,
    memory: Region,
    region: Region,
}

impl Scene {
    fn new(rig: &Rig, integrity: Integrity, contents: &[u8]) -> Checked<Self> {
        rig.need(Features::INTEGRITY)?;
        let (a, b) = rig.pair_with(&QpOptions::default().integrity().mtu(Mtu::Mtu256))?;
        ping(&a, &b)?;
        let (memory, region) = (rig.pd.region_from(contents)?, rig.pd.alloc_region(3)?);
        // The pieces end inside a block, and inside the first tuple if there is one.
        let cut = integrity.block_size as usize + 3;
        let pieces = [memory.slice(..100), memory.slice(100..cut), memory.slice(cut..)];
        run(&a, Request::protect(&region, pieces, READ_WRITE, integrity))?;
        Ok(Self { a, b, memory, region })
    }

    /// Moves everything from `region` to `wire`, by the `way`th of three operations.
    fn emit(&self, wire: &Region, way: usize) -> Checked {
        transfer((&self.a, &self.region), (&self.b, wire), way)
    }

    fn absorb(&self, wire: &Region, way: usize) -> Checked {
        transfer((&self.b, wire), (&self.a, &self.region), way)
    }
}

fn transfer(from: (&QueuePair, &Region), to: (&QueuePair, &Region), way: usize) -> Checked {
    match way {
        0 => {
            to.0.post_recv(0, to.1)?;
            run(from.0, Request::send(from.1))?;
            received(to.0).map(drop)
        }
        1 => run(from.0, Request::write(from.1, to.1.remote(0))).and_then(|_| ping(from.0, to.0)),
        _ => run(to.0, Request::read(to.1, from.1.remote(0))).map(drop),
    }
}

fn every_operation_converts_between_memory_and_wire(rig: &Rig) -> Checked {
    for integrity in [512, 4096].into_iter().flat_map(|size| PLACES.map(|at| settings(size, at))) {
        let (in_memory, on_wire) = images(&integrity);
        let scene = Scene::new(rig, integrity, &in_memory)?;
        for way in 0..3 {
            during(format_args!("{integrity:?}, way {way}"), || {
                let wire = rig.blank(on_wire.len())?;
                scene.emit(&wire, way)?;
                holds(&wire, 0, &on_wire)?;
                scene.memory.write(0, &vec![0; in_memory.len()])?;
                scene.absorb(&wire, way)?;
                holds(&scene.memory, 0, &in_memory)?;
                ensure_eq!(scene.region.check_integrity()?, None);
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// The pieces of 103 bytes end at several places inside the tuples.
fn a_block_may_come_in_pieces(rig: &Rig) -> Checked {
    for integrity in PLACES.map(|at| settings(512, at)) {
        let (in_memory, on_wire) = images(&integrity);
        let scene = Scene::new(rig, integrity, &vec![0; in_memory.len()])?;
        let (wire, copy) = (rig.pd.region_from(&on_wire)?, rig.blank(on_wire.len())?);
        let pieces = (0..on_wire.len()).step_by(103).map(|at| at..on_wire.len().min(at + 103));
        for piece in pieces.clone() {
            run(
                &scene.b,
                Request::write(wire.slice(piece.clone()), scene.region.remote(piece.start)),
            )?;
        }
        for piece in pieces {
            run(
                &scene.b,
                Request::read(copy.slice(piece.clone()), scene.region.remote(piece.start)),
            )?;
        }
        holds(&scene.memory, 0, &in_memory)?;
        holds(&copy, 0, &on_wire)?;
        ensure_eq!(scene.region.check_integrity()?, None);
    }
    Ok(())
}

/// Flips a bit at `offset` of blocks 2 and 4 on each side that has tuples, moves the blocks from
/// there, and gives what was reported.
fn damage(rig: &Rig, integrity: Integrity, offset: usize) -> Checked<Vec<Option<Mismatch>>> {
    let (mut in_memory, mut on_wire) = images(&integrity);
    let mut reports = Vec::new();
    for (image, is_wire) in [(&mut in_memory, false), (&mut on_wire, true)] {
        if image.len() == BLOCKS * 520 {
            [2, 4].into_iter().for_each(|block| image[block * 520 + offset] ^= 1);
            let scene = match is_wire {
                true => Scene::new(rig, integrity, &images(&integrity).0)?,
                false => Scene::new(rig, integrity, image)?,
            };
            match is_wire {
                true => scene.absorb(&rig.pd.region_from(image)?, 1)?,
                false => scene.emit(&rig.blank(scene.region.len())?, 1)?,
            }
            run(&scene.a, Request::invalidate(scene.region.lkey()))?;
            reports.push(scene.region.check_integrity()?);
            ensure_eq!(scene.region.check_integrity()?, None);
        }
    }
    Ok(reports)
}

fn the_first_mismatch_is_reported_once(rig: &Rig) -> Checked {
    let mut block = pattern(BLOCKS * 512)[1024..1536].to_vec();
    let good = u32::from(guard(&block));
    block[77] ^= 1;
    for (offset, field, expected, actual) in [
        (77, IntegrityFields::GUARD, u32::from(guard(&block)), good),
        (513, IntegrityFields::GUARD, good, good ^ 1),
        (514, IntegrityFields::APPLICATION_TAG, 0xa55a, 0xa45a),
        (519, IntegrityFields::REFERENCE_TAG, 0, 1),
    ] {
        for place in PLACES {
            let sides = if place == Protection::Both { 2 } else { 1 };
            let report = Some(Mismatch::new(field, 1024, expected, actual));
            ensure_eq!(damage(rig, settings(512, place), offset)?, vec![report; sides]);
        }
    }
    Ok(())
}

fn unchecked_fields_and_escaped_blocks_pass(rig: &Rig) -> Checked {
    let mut integrity = settings(512, Protection::Both);
    for (field, offset) in IntegrityFields::all().iter().zip([0, 514, 516]) {
        integrity.checked = IntegrityFields::all() - field;
        ensure_eq!(damage(rig, integrity, offset)?, [None, None]);
    }
    (integrity.checked, integrity.application_tag) = (IntegrityFields::all(), 0xffff);
    ensure!(damage(rig, integrity, 0)?.iter().all(Option::is_some), "0xffff escaped unasked");
    integrity.escape = true;
    ensure_eq!(damage(rig, integrity, 0)?, [None, None]);
    Ok(())
}

fn it_needs_a_queue_pair_made_for_it(rig: &Rig) -> Checked {
    rig.need(Features::INTEGRITY)?;
    let ((a, _b), region) = (rig.pair()?, rig.pd.alloc_region(1)?);
    let request =
        Request::protect(&region, &rig.blank(512)?, READ_WRITE, settings(512, Protection::Wire));
    refused(a.post(request), libc::EINVAL)
}

fn it_needs_whole_blocks_of_a_known_size(rig: &Rig) -> Checked {
    rig.need(Features::INTEGRITY)?;
    for (size, place, length) in [
        (1024, Protection::Wire, 1024),
        (0, Protection::Wire, 512),
        (512, Protection::Wire, 520),
        (512, Protection::Memory, 512),
    ] {
        let ((a, _b), region) =
            (rig.pair_with(&QpOptions::default().integrity())?, rig.pd.alloc_region(1)?);
        let request =
            Request::protect(&region, &rig.blank(length)?, READ_WRITE, settings(size, place));
        fails(&a, request, Status::WindowBind)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_guard_has_the_published_check_value() {
        assert_eq!(super::guard(b"123456789"), 0xd0db);
    }
}
