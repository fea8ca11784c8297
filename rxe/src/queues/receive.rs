//! A receive queue, a QP's own or shared.

use std::collections::VecDeque;

use softrnic_verbs::{Error, PdHandle, PostError, Qpn, QueueLevel, RecvWr, Result};

use super::Failure;
use crate::check::Hooks;
use crate::core::within;
use crate::memory::{Sges, total_length};

pub(crate) struct RecvWqe {
    pub(crate) wr_id: u64,
    /// The domain of the queue that it was posted to, which its keys must be in.
    pub(crate) pd: PdHandle,
    pub(crate) sges: Sges,
    pub(crate) capacity: u64,
    /// Set if a fault rule has it fail.
    pub(crate) failure: Option<Box<Failure>>,
}

pub(crate) struct ReceiveQueue {
    pd: PdHandle,
    pub(crate) max_sge: u32,
    pub(crate) level: QueueLevel,
    /// The requests that no message has begun to use.
    pub(crate) wqes: VecDeque<RecvWqe>,
}

impl ReceiveQueue {
    pub(crate) fn new(pd: PdHandle, capacity: u32, max_sge: u32) -> Self {
        Self {
            pd,
            max_sge,
            level: QueueLevel { head: 0, tail: 0, capacity },
            wqes: VecDeque::new(),
        }
    }

    /// `qpn` is the queue's QP, unless it is shared.
    pub(crate) fn post(
        &mut self,
        requests: &[RecvWr<'_>],
        qpn: Option<Qpn>,
        hooks: &mut Hooks,
    ) -> Result<(), PostError> {
        let old_head = self.level.head;
        let mut numbered = requests.iter().enumerate();
        let outcome = numbered
            .try_for_each(|(i, wr)| self.post_one(wr).map_err(|error| PostError::new(i, error)));
        if hooks.is_active {
            hooks.faults.on_receives(qpn, self, old_head);
        }
        outcome
    }

    fn post_one(&mut self, request: &RecvWr<'_>) -> Result<()> {
        let QueueLevel { head, tail, capacity } = self.level;
        if head - tail >= capacity.into() {
            return Err(Error::new(
                libc::ENOMEM,
                format!(
                    "the receive queue is full (head {head}, tail {tail}, capacity {capacity}): a \
                     slot is freed when its completion is polled"
                ),
            ));
        }
        within("num_sge", request.sges.len(), 0..=self.max_sge as usize)?;
        self.wqes.push_back(RecvWqe {
            wr_id: request.wr_id,
            pd: self.pd,
            sges: Sges::from_slice(request.sges),
            capacity: total_length(request.sges),
            failure: None,
        });
        self.level.head += 1;
        Ok(())
    }
}
