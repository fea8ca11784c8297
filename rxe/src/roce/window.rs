//! The send window that all RC QPs of a process share.
//!
//! Ethernet in software has no pause frames, so this is what keeps a sender from overrunning a
//! receiver's socket. Packets that stay unacknowledged stop counting after one to two epochs: a
//! QP whose peer is gone must not hold up the others.

use std::collections::VecDeque;

use softrnic_netdev::Time;
use softrnic_verbs::Qpn;

/// Packets in flight, for all QPs together. A receiver's socket holds eight times as many.
const CAPACITY: u32 = 256;
/// A waiting QP is let in only when it can send this many, so that bursts stay long.
const LEAST_SHARE: u32 = 16;
const EPOCH_NANOS: u64 = 20_000_000;

/// One QP's part of the window.
#[derive(Default)]
pub(super) struct Share {
    packets: u32,
    epoch: u64,
    is_waiting: bool,
}

#[derive(Default)]
pub(super) struct Window {
    epoch: u64,
    /// Packets in flight, by the parity of the epoch in which their QP last moved.
    in_flight: [u32; 2],
    waiting: VecDeque<Qpn>,
}

impl Window {
    pub(super) fn advance(&mut self, now: Time) {
        let epoch = now.nanos() / EPOCH_NANOS;
        for entered in (self.epoch + 1..=epoch).take(2) {
            self.in_flight[entered as usize % 2] = 0;
        }
        self.epoch = self.epoch.max(epoch);
    }

    fn room(&self) -> u32 {
        CAPACITY.saturating_sub(self.in_flight[0] + self.in_flight[1])
    }

    /// Records that a QP now has `packets` in flight.
    pub(super) fn record(&mut self, share: &mut Share, packets: u32) {
        if share.epoch + 1 >= self.epoch {
            self.in_flight[share.epoch as usize % 2] -= share.packets;
        }
        self.in_flight[self.epoch as usize % 2] += packets;
        (share.packets, share.epoch) = (packets, self.epoch);
    }

    /// How many packets a QP may send now. If none, it is queued behind those already waiting.
    pub(super) fn ask(&mut self, share: &mut Share, qpn: Qpn, is_its_turn: bool) -> u32 {
        if is_its_turn || self.waiting.is_empty() && self.room() >= LEAST_SHARE {
            return self.room();
        }
        if !std::mem::replace(&mut share.is_waiting, true) {
            self.waiting.push_back(qpn);
        }
        0
    }

    /// The QP that has waited longest, if there is room for it. It must call [`Share::admit`].
    pub(super) fn next_waiting(&mut self) -> Option<Qpn> {
        if self.room() >= LEAST_SHARE { self.waiting.pop_front() } else { None }
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        let next_epoch = Time::from_nanos((self.epoch + 1) * EPOCH_NANOS);
        self.waiting.front().map(|_| if self.room() >= LEAST_SHARE { now } else { next_epoch })
    }
}

impl Share {
    pub(super) fn admit(&mut self) {
        self.is_waiting = false;
    }
}
