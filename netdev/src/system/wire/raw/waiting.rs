//! Packets that wait for their next hop's MAC address.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use crate::Time;
use crate::system::STALL;

const MAX_PACKETS: usize = 256;
/// As long as the kernel tries to reach a neighbour.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Waiter {
    pub(super) to: IpAddr,
    pub(super) packet: Vec<u8>,
    since: Time,
}

/// A queue in order of arrival.
#[derive(Default)]
pub(super) struct Waiting(VecDeque<Waiter>);

impl Waiting {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_any_for(&self, to: IpAddr) -> bool {
        self.0.iter().any(|waiter| waiter.to == to)
    }

    /// True if a sender does better to wait: the queue is full, and an answer may well be near.
    pub(super) fn is_congested(&self, now: Time) -> bool {
        self.0.len() >= MAX_PACKETS && now - self.0[0].since < STALL
    }

    /// Returns false if that pushed the oldest packet out.
    pub(super) fn push(&mut self, now: Time, to: IpAddr, packet: &[u8]) -> bool {
        self.0.push_back(Waiter { to, packet: packet.into(), since: now });
        self.0.len() <= MAX_PACKETS || self.0.pop_front().is_none()
    }

    pub(super) fn take(&mut self) -> VecDeque<Waiter> {
        std::mem::take(&mut self.0)
    }

    /// Returns false if the packet has waited too long, and is dropped instead.
    pub(super) fn put_back(&mut self, now: Time, waiter: Waiter) -> bool {
        let is_fresh = now - waiter.since < PATIENCE;
        self.0.extend(is_fresh.then_some(waiter));
        is_fresh
    }
}
