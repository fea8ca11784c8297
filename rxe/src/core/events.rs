//! Events waiting for a program to fetch them.

use std::collections::VecDeque;

use crate::driver::Doorbell;

/// A queue whose doorbell is readable exactly while it holds an event.
pub(crate) struct EventQueue<T> {
    events: VecDeque<T>,
    doorbell: Doorbell,
}

impl<T> EventQueue<T> {
    pub(crate) fn new(doorbell: Doorbell) -> Self {
        Self { events: VecDeque::new(), doorbell }
    }

    /// Rings for every event, since a program may wait with edge-triggered epoll.
    pub(crate) fn push(&mut self, event: T) {
        self.events.push_back(event);
        self.doorbell.ring();
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let event = self.events.pop_front();
        self.silence_if_empty();
        event
    }

    pub(crate) fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        self.events.retain(keep);
        self.silence_if_empty();
    }

    fn silence_if_empty(&mut self) {
        if self.events.is_empty() {
            self.doorbell.silence();
        }
    }
}
