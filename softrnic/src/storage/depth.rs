//! How many transfers a queue can hold.

use super::chain::{Cost, Direction, Shape};
use crate::{Device, Error, Features, QpCaps, QpOptions, Result};

/// What a queue is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Workload {
    pub(super) max_length: usize,
    pub(super) max_segments: u32,
    pub(super) reads: bool,
    pub(super) writes: bool,
    pub(super) integrity: bool,
    pub(super) sends: u32,
}

impl Workload {
    /// Reads and Writes of up to `max_length` bytes of local memory in up to `max_segments`
    /// slices, each with one receive for its command and one Send for its response.
    pub fn new(max_length: usize, max_segments: u32) -> Self {
        Self { max_length, max_segments, reads: true, writes: true, integrity: false, sends: 1 }
    }

    /// Whether there are Reads.
    pub fn reads(self, reads: bool) -> Self {
        Self { reads, ..self }
    }

    /// Whether there are Writes.
    pub fn writes(self, writes: bool) -> Self {
        Self { writes, ..self }
    }

    /// Whether transfers may have integrity. Default: no.
    pub fn integrity(self, integrity: bool) -> Self {
        Self { integrity, ..self }
    }

    /// How many Sends go with each transfer.
    pub fn sends(self, sends: u32) -> Self {
        Self { sends, ..self }
    }
}

/// The greatest depth at which [`TransferQueue::new`](super::TransferQueue::new) accepts
/// `workload`. It is an error if not even one transfer fits.
pub fn max_depth(device: &Device, workload: &Workload) -> Result<u32> {
    Ok(Plan::new(device, workload)?.max_depth)
}

/// A workload on a device.
#[derive(Debug)]
pub(super) struct Plan {
    pub(super) shape: Shape,
    /// Of one transfer, with its Sends.
    pub(super) cost: Cost,
    max_depth: u32,
    /// What sets that depth, in words.
    bound: String,
    entries: u32,
}

impl Plan {
    pub(super) fn new(device: &Device, workload: &Workload) -> Result<Self> {
        let (limits, shape) = (device.query()?, Shape::of(device)?);
        let cost = worst_cost(&shape, workload)?;
        if workload.integrity && !limits.features.contains(Features::INTEGRITY) {
            return Err(Error::unsupported("integrity"));
        }
        // When a queue pair fails, every request completes.
        let bounds = [
            ("max_qp_wr", limits.max_qp_wr, cost.requests, "requests"),
            ("max_cqe", limits.max_cqe, cost.requests, "requests"),
            ("max_mr", limits.max_mr, cost.regions, "regions"),
        ];
        let entries = shape.entries(workload.max_segments);
        let mut plan = Self { shape, cost, max_depth: u32::MAX, bound: String::new(), entries };
        for (name, limit, each, unit) in bounds {
            if let Some(depth) = (limit as usize).checked_div(each)
                && depth < plan.max_depth as usize
            {
                plan.max_depth = depth as u32;
                plan.bound = format!("a transfer takes up to {each} {unit}, and {name} is {limit}");
            }
        }
        plan.fit(device)?;
        plan.check(1).map(|()| plan)
    }

    /// Hardware advertises the depth that it has for small requests, so only trying tells.
    fn fit(&mut self, device: &Device) -> Result<()> {
        let (pd, cq) = (device.alloc_pd()?, device.create_cq(1)?);
        let (mut fits, mut depth, mut refusal) = (0, self.max_depth, None);
        while fits < self.max_depth {
            match pd.create_reset_qp(&QpOptions::default().cq(&cq).caps(self.caps(depth))) {
                Ok(_) => fits = depth,
                Err(error) if matches!(error.errno(), libc::EINVAL | libc::ENOMEM) => {
                    (self.max_depth, refusal) = (depth - 1, Some(error));
                }
                Err(error) => return Err(error),
            }
            depth = fits + (self.max_depth - fits).div_ceil(2);
        }
        if let Some(error) = refusal {
            self.bound = format!("the device refuses a deeper queue pair ({error})");
        }
        Ok(())
    }

    pub(super) fn check(&self, depth: u32) -> Result<()> {
        let (most, bound) = (self.max_depth, &self.bound);
        match depth {
            0 => Err(Error::invalid("the depth is 0, but must be at least 1")),
            _ if depth <= most => Ok(()),
            _ => Err(Error::invalid(format!(
                "the depth is {depth}, but the limit for this workload is {most}: {bound}"
            ))),
        }
    }

    /// For a depth within the limit.
    pub(super) fn caps(&self, depth: u32) -> QpCaps {
        let mut caps = QpCaps::new(depth, 1);
        (caps.max_send_wr, caps.max_send_sge) = (depth * self.cost.requests as u32, self.entries);
        caps
    }
}

fn worst_cost(shape: &Shape, workload: &Workload) -> Result<Cost> {
    let (length, segments) = (workload.max_length, workload.max_segments as usize);
    if length == 0 || segments == 0 || !(workload.reads || workload.writes) {
        return Err(Error::invalid(
            "a workload needs Reads or Writes of at least 1 byte and 1 segment",
        ));
    }
    if workload.integrity && segments > shape.registration_entries {
        return Err(Error::invalid(format!(
            "max_segments is {segments}, but with integrity the device takes {}",
            shape.registration_entries
        )));
    }
    let costs = [
        workload.reads.then(|| shape.cost(Direction::Read, length, segments)),
        workload.writes.then(|| shape.cost(Direction::Write, length, segments)),
        workload.integrity.then(|| shape.protected_cost(length)),
    ];
    let worst = |part: fn(&Cost) -> usize| costs.iter().flatten().map(part).max().unwrap_or(0);
    let requests = worst(|cost| cost.requests).saturating_add(workload.sends as usize);
    Ok(Cost { requests, regions: worst(|cost| cost.regions) })
}
