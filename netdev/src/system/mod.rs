//! The links of a real host.

use std::io;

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

/// Opens the RoCEv2 link of a device: the same-host link, and the attachment's beside it.
///
/// The error's text names the cause and what to do about it.
pub fn open(attachment: &Attachment) -> io::Result<Box<dyn Link>> {
    Err(io::Error::other(format!("{attachment:?} is not built yet")))
}
