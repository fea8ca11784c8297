//! From a transfer to its chain of requests.

use crate::{
    Access, Device, Features, Integrity, Region, Remote, Request, Result, Slice, Slices, Transport,
};

/// One Read or Write between any number of local slices and one range of the peer.
#[derive(Clone, Debug)]
#[must_use = "a transfer does nothing until it is started"]
pub struct Transfer {
    pub(super) direction: Direction,
    pub(super) local: Slices,
    pub(super) integrity: Option<Integrity>,
    remote: Remote,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Read,
    Write,
}

impl Transfer {
    /// Fills `into` from the peer's memory.
    pub fn read(into: impl Into<Slices>, from: Remote) -> Self {
        Self { direction: Direction::Read, local: into.into(), integrity: None, remote: from }
    }

    /// Writes `data` to the peer's memory.
    pub fn write(data: impl Into<Slices>, to: Remote) -> Self {
        Self { direction: Direction::Write, local: data.into(), integrity: None, remote: to }
    }

    /// Inserts, checks or strips protection information on the way.
    pub fn integrity(self, integrity: Integrity) -> Self {
        Self { integrity: Some(integrity), ..self }
    }
}

/// What one request of a device can carry.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    message: usize,
    write_entries: usize,
    read_entries: usize,
    pub(super) registration_entries: usize,
    /// iWARP's Read names its buffer to the peer: one range, which peers may write.
    registers_reads: bool,
}

/// What a chain takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Cost {
    pub(super) requests: usize,
    pub(super) regions: usize,
}

impl Shape {
    pub(super) fn of(device: &Device) -> Result<Self> {
        let (limits, at_least_one) = (device.query()?, |limit: u32| limit.max(1) as usize);
        Ok(Self {
            message: at_least_one(device.port()?.max_msg_size),
            write_entries: at_least_one(limits.max_sge),
            read_entries: at_least_one(limits.max_sge.min(limits.max_sge_rd)),
            registration_entries: at_least_one(limits.max_fast_reg_segments),
            registers_reads: limits.transport == Transport::Iwarp
                && limits.features.contains(Features::FAST_REGISTRATION),
        })
    }

    /// The most entries that a chain's Reads and Writes need.
    pub(super) fn entries(&self, segments: u32) -> u32 {
        segments.min(self.write_entries as u32)
    }

    /// The entries that one link of a chain takes, and whether it registers them.
    fn link(&self, direction: Direction) -> (usize, bool) {
        match direction {
            Direction::Write => (self.write_entries, false),
            Direction::Read if self.registers_reads => (self.registration_entries, true),
            Direction::Read => (self.read_entries, false),
        }
    }

    /// The most that a transfer of up to `length` bytes in `segments` slices takes.
    pub(super) fn cost(&self, direction: Direction, length: usize, segments: usize) -> Cost {
        let (entries, registers) = self.link(direction);
        // Every link but the last is full of either bytes or entries.
        let links =
            (length.saturating_sub(1) / self.message).saturating_add(segments.div_ceil(entries));
        match registers {
            true => Cost { requests: links.saturating_mul(3), regions: links },
            false => Cost { requests: links, regions: 0 },
        }
    }

    /// Likewise with integrity, which takes one region so that no block is divided.
    pub(super) fn protected_cost(&self, length: usize) -> Cost {
        let on_wire = length.saturating_add(length / 512 * Integrity::SIZE as usize);
        Cost { requests: on_wire.div_ceil(self.message).saturating_add(2), regions: 1 }
    }

    /// The requests for `transfer`. `regions` are free, and at least as many as it costs.
    pub(super) fn chain(&self, transfer: &Transfer, regions: &[Region]) -> Vec<Request> {
        let mut remote = transfer.remote;
        let mut carry = |slices: Slices| {
            let here = remote;
            remote.address = remote.address.wrapping_add(slices.total_len() as u64);
            match transfer.direction {
                Direction::Read => Request::read(slices, here),
                Direction::Write => Request::write(slices, here),
            }
        };
        let access = match transfer.direction {
            Direction::Read if self.registers_reads => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            Direction::Read => Access::LOCAL_WRITE,
            Direction::Write => Access::empty(),
        };
        // Without the fence the key could be gone before a Read's data is back.
        let revoke = |region: &Region| Request::invalidate(region.lkey()).fenced();

        if let (Some(integrity), [region, ..]) = (transfer.integrity, regions) {
            let register = Request::protect(region, transfer.local.clone(), access, integrity);
            let moves = split(&[region.slice(..)], 1, self.message).into_iter().map(carry);
            return [register].into_iter().chain(moves).chain([revoke(region)]).collect();
        }
        let (entries, registers) = self.link(transfer.direction);
        let links = split(transfer.local.as_slice(), entries, self.message).into_iter();
        if !registers {
            return links.map(carry).collect();
        }
        let registered = |(slices, region): (Slices, &Region)| {
            [Request::fast_register(region, slices, access), carry(region.into()), revoke(region)]
        };
        links.zip(regions).flat_map(registered).collect()
    }
}

/// Cuts `slices` into at least one list of at most `entries` and `bytes` each.
fn split(slices: &[Slice], entries: usize, bytes: usize) -> Vec<Slices> {
    let (mut lists, mut list, mut room) = (Vec::new(), Vec::new(), bytes);
    for slice in slices {
        let mut done = 0;
        while done < slice.len() {
            if room == 0 || list.len() == entries {
                lists.push(std::mem::take(&mut list).into());
                room = bytes;
            }
            let take = room.min(slice.len() - done);
            list.push(slice.slice(done..done + take));
            (done, room) = (done + take, room - take);
        }
    }
    lists.push(list.into());
    lists
}
