//! Work queues and completion queues, the same for every transport.
//!
//! As on hardware, a work queue's slot is free again only once its completion has been polled.

mod completion;
mod receive;
mod send;
mod shared_receive;

pub(crate) use completion::{COMP_VECTORS, Channel, Cq, Frees};
pub(crate) use receive::{ReceiveQueue, RecvWqe};
pub(crate) use send::{Data, Datagram, Failure, SendQueue, SendWqe};
pub(crate) use shared_receive::Srq;
