//! What carries packets to and from other hosts.

use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;

use super::poller::Poller;
use crate::{Arrival, Destination, PortCounters, Slot, Time};

/// The part of a link that is attached to an interface. Methods mean what [`crate::Link`]'s do.
pub(super) trait Wire: Send {
    /// Gives the same header values each time until a packet is committed.
    fn reserve(&mut self, now: Time, to: Destination, len: usize) -> Option<Slot<'_>>;

    fn commit(&mut self, now: Time);

    fn flush(&mut self, now: Time);

    fn receive(&mut self, limit: usize, deliver: &mut dyn FnMut(Arrival<'_>));

    fn deadline(&self) -> Option<Time>;

    /// Whether packets wait, given that the wire's descriptor is readable.
    fn confirm_readable(&mut self) -> bool;

    /// Attends to `fd` if it is the wire's. Packets that every process on the device must see, and
    /// that only this one got, go to `relay`.
    fn service(&mut self, now: Time, fd: RawFd, control: &Poller, relay: &mut dyn FnMut(&[u8]));

    /// Whether `service` ever relays.
    fn relays(&self) -> bool;

    /// Whether packets for `block` could be brought to this process.
    fn can_steer(&self, block: u16) -> bool;

    /// Brings this process the packets for `blocks` and `groups`.
    fn steer(&mut self, blocks: &[u16], groups: &[IpAddr]) -> io::Result<()>;

    /// Adds the packets lost since the last call to `counters`.
    fn take_losses(&mut self, counters: &mut PortCounters);
}
