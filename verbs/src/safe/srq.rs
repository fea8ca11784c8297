//! Shared receive queues.

use std::sync::Arc;

use super::ledger::ReceiveLedger;
use super::{Device, ProtectionDomain, Slices, debug_as};
use crate::{Queue, QueueLevel, Result, SrqAttr, SrqHandle};

/// A receive queue that several queue pairs take from.
#[derive(Clone)]
pub struct SharedReceiveQueue(Arc<Srq>);

struct Srq {
    pd: ProtectionDomain,
    handle: SrqHandle,
    receives: Arc<ReceiveLedger>,
}

debug_as!(SharedReceiveQueue, handle);

impl ProtectionDomain {
    /// Creates a shared receive queue of at least `depth` requests with `sges` entries each.
    pub fn create_srq(&self, depth: u32, sges: u32) -> Result<SharedReceiveQueue> {
        let handle = self.verbs().create_srq(self.handle(), &SrqAttr::new(depth, sges))?;
        Ok(SharedReceiveQueue(Arc::new(Srq { pd: self.clone(), handle, receives: Arc::default() })))
    }
}

impl SharedReceiveQueue {
    /// Its name in events and for [`Device::verbs`].
    pub fn handle(&self) -> SrqHandle {
        self.0.handle
    }

    /// Posts a receive, whose completion shows `id`.
    pub fn post_recv(&self, id: u64, into: impl Into<Slices>) -> Result<()> {
        let device = self.device();
        let post = |list: &[crate::RecvWr<'_>]| device.verbs().post_srq_recv(self.handle(), list);
        self.0.receives.post(device, id, into.into(), post)
    }

    /// Its sizes and limit.
    pub fn query(&self) -> Result<SrqAttr> {
        self.0.pd.verbs().query_srq(self.handle())
    }

    /// Its head, tail and capacity.
    pub fn level(&self) -> Result<QueueLevel> {
        self.0.pd.verbs().query_queue(Queue::Shared(self.handle()))
    }

    /// Gives it room for at least `depth` requests.
    pub fn resize(&self, depth: u32) -> Result<()> {
        self.0.pd.verbs().modify_srq(self.handle(), Some(depth), None)
    }

    /// Asks for one event when fewer than `limit` requests remain.
    pub fn arm(&self, limit: u32) -> Result<()> {
        self.0.pd.verbs().modify_srq(self.handle(), None, Some(limit))
    }

    pub(super) fn device(&self) -> &Device {
        self.0.pd.device()
    }

    pub(super) fn ledger(&self) -> Arc<ReceiveLedger> {
        self.0.receives.clone()
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        let _ = self.pd.verbs().destroy_srq(self.handle);
    }
}
