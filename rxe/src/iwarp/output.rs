//! Building the FPDUs of one write.

use std::convert::Infallible;

use softrnic_wire::iwarp::{Framer, Header, Opcode, Placement};

/// A run of FPDUs in the staging buffer, into which payloads are copied directly.
pub(super) struct Output<'a> {
    framer: &'a mut Framer,
    staging: &'a mut Vec<u8>,
    len: usize,
    max_ulpdu: usize,
    /// How many FPDUs it holds.
    pub(super) count: u64,
}

impl<'a> Output<'a> {
    pub(super) fn new(framer: &'a mut Framer, staging: &'a mut Vec<u8>, max_ulpdu: usize) -> Self {
        Self { framer, staging, len: 0, max_ulpdu, count: 0 }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.staging[..self.len]
    }

    /// Adds the next segment of a message that has `remaining` bytes to go, and returns how many
    /// of them `fill` was asked for.
    pub(super) fn segment<E>(
        &mut self,
        opcode: Opcode,
        placement: Placement,
        remaining: u32,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<u32, E> {
        let mut header = Header { opcode, last: true, placement };
        let share = (self.max_ulpdu - header.wire_len()).min(remaining as usize);
        header.last = share == remaining as usize;
        let ulpdu_len = header.wire_len() + share;
        let end = self.len + self.framer.fpdu_len(ulpdu_len);
        if self.staging.len() < end {
            self.staging.resize(end, 0);
        }
        self.len += self.framer.frame(&mut self.staging[self.len..], ulpdu_len, |ulpdu| {
            header.emit(ulpdu);
            fill(&mut ulpdu[header.wire_len()..])
        })?;
        self.count += 1;
        Ok(share as u32)
    }

    /// Adds a message that is short enough for any segment.
    pub(super) fn message(&mut self, header: Header, body: &[u8]) {
        let Ok(_) = self.segment(header.opcode, header.placement, body.len() as u32, |payload| {
            payload.copy_from_slice(body);
            Ok::<_, Infallible>(())
        });
    }
}

/// The message sequence numbers of one queue, which start at 1 and wrap.
#[derive(Clone, Copy, Default)]
pub(super) struct Sequence {
    last: u32,
}

impl Sequence {
    /// The number of the message that is under way or comes next.
    pub(super) fn current(self) -> u32 {
        self.last.wrapping_add(1)
    }

    /// Ends that message, and gives its number.
    pub(super) fn take(&mut self) -> u32 {
        self.last = self.current();
        self.last
    }
}
