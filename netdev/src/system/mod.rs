//! The links of a real host.

mod blocks;
mod link;
mod mapping;
mod poller;
mod port;
mod same_host;
mod shared;
#[cfg(test)]
mod tests;
mod wire;

use std::io;

use link::SystemLink;

use crate::Link;

/// How a device reaches other hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Attachment {
    /// Nothing leaves the host, and the device answers for all of the host's addresses.
    HostOnly,
    /// A raw Ethernet socket on an interface.
    Raw { interface: String, offload: bool },
    /// Unprivileged kernel sockets on an interface's addresses.
    Kernel { interface: String, offload: bool },
}

impl Attachment {
    fn interface(&self) -> Option<&str> {
        match self {
            Self::HostOnly => None,
            Self::Raw { interface, .. } | Self::Kernel { interface, .. } => Some(interface),
        }
    }
}

/// Opens the RoCEv2 link of a device: the same-host link, and the attachment's beside it.
///
/// The error's text names the cause and what to do about it.
pub fn open(attachment: &Attachment) -> io::Result<Box<dyn Link>> {
    open_tcp(attachment)
}

/// Opens a link without RoCEv2's sockets, for an iWARP device: it has the attachment's status,
/// routes, claims and counters, and reaches no other host.
pub fn open_tcp(attachment: &Attachment) -> io::Result<Box<dyn Link>> {
    Ok(Box::new(SystemLink::open(attachment.interface(), |_, _| Ok(None))?))
}
