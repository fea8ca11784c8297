//! InfiniBand's transport services over RoCEv2.

mod arrival;
mod datagrams;
mod inbound;
mod outbound;
mod reliable;
mod scheduler;
#[cfg(test)]
mod tests;
mod unreliable;
mod window;

pub(crate) use datagrams::Datagrams;
pub(crate) use outbound::Flow;
pub(crate) use reliable::Reliable;
pub(crate) use scheduler::Scheduler;
pub(crate) use unreliable::Unreliable;

/// How many packets a message of `length` bytes takes.
fn packet_count(length: u32, mtu: u32) -> u32 {
    length.div_ceil(mtu).max(1)
}

/// Where packet `index` of such a message starts, and how many bytes it carries.
fn packet_span(length: u32, mtu: u32, index: u32) -> (u32, usize) {
    let offset = index * mtu;
    (offset, (length - offset).min(mtu) as usize)
}

/// How many packets a QP sends before the next one's turn: about what one offloaded frame holds.
fn burst(mtu: u32) -> u32 {
    (64 * 1024 / mtu).min(64)
}

/// Why a QP's turn to send ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Turn {
    /// Until a request, packet or timer comes, or the window has room.
    Idle,
    /// It has more to send.
    Spent,
    /// The link has no room.
    Congested,
}
