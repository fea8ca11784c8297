//! What has been written to a stream and TCP has had no room for.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Open,
    /// The end of the stream waits behind the bytes.
    Finishing,
    Finished,
}

/// In each method, `send` offers bytes to TCP and returns how many it took.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    bytes: VecDeque<u8>,
    phase: Phase,
}

impl Backlog {
    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(super) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub(super) fn is_finished(&self) -> bool {
        self.phase == Phase::Finished
    }

    /// Keeps what `send` does not take.
    pub(super) fn write(&mut self, bytes: &[u8], send: impl FnOnce(&[u8]) -> usize) {
        if self.phase != Phase::Finished {
            let taken = if self.bytes.is_empty() { send(bytes) } else { 0 };
            self.bytes.extend(&bytes[taken..]);
        }
    }

    pub(super) fn drain(&mut self, mut send: impl FnMut(&[u8]) -> usize) {
        while let front @ [_, ..] = self.bytes.as_slices().0 {
            let (offered, taken) = (front.len(), send(front));
            self.bytes.drain(..taken);
            if taken < offered {
                break;
            }
        }
    }

    pub(super) fn finish(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Finishing;
        }
    }

    /// True once, when the end of the stream is next to be sent.
    pub(super) fn take_end(&mut self) -> bool {
        let is_due = self.phase == Phase::Finishing && self.bytes.is_empty();
        if is_due {
            self.phase = Phase::Finished;
        }
        is_due
    }

    /// For a connection that can carry nothing more.
    pub(super) fn discard(&mut self) {
        *self = Self { bytes: VecDeque::new(), phase: Phase::Finished };
    }
}
