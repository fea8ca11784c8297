//! A random stream of RC operations in which every byte, value and completion is checked.

use std::collections::VecDeque;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use softrnic::{Completion, QueuePair, Region, Request, Slice, Status, WcOpcode};

/// How many requests are outstanding at most. Both QPs' queues must be this deep.
pub const DEPTH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Send,
    SendWithImmediate,
    Write,
    WriteWithImmediate,
    Read,
    FetchAdd,
    CompareSwap,
}

#[derive(Clone, Copy, Debug)]
struct Message {
    number: u64,
    kind: Kind,
    length: usize,
    /// What an atomic must find.
    counter_before: u64,
}

/// The requests from one QP to its peer. It panics at the first thing that is wrong.
pub struct Traffic {
    requester: QueuePair,
    responder: QueuePair,
    random: StdRng,
    max_length: usize,
    /// Each has one slot for every outstanding message.
    local: Region,
    remote: Region,
    inbox: Region,
    counter: Region,
    counter_expected: u64,
    total: u64,
    posted: u64,
    outstanding: VecDeque<Message>,
    undelivered: VecDeque<Message>,
    receives_posted: u64,
    receives_completed: u64,
    /// How many requests have succeeded.
    pub completed: u64,
    /// The status that ended the stream early.
    pub error: Option<Status>,
}

/// Bytes that differ from those of every other message and offset.
fn contents(number: u64, length: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(length + 8);
    for word in 0..length.div_ceil(8) as u64 {
        bytes.extend((number << 32 | word).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes());
    }
    bytes.truncate(length);
    bytes
}

impl Traffic {
    /// `total` messages of up to `max_length` bytes, which must be 8 or more.
    pub fn new(
        requester: &QueuePair,
        responder: &QueuePair,
        seed: u64,
        total: u64,
        max_length: usize,
    ) -> Self {
        let slots = |qp: &QueuePair| qp.pd().region(DEPTH * max_length).unwrap();
        Self {
            requester: requester.clone(),
            responder: responder.clone(),
            random: StdRng::seed_from_u64(seed),
            max_length,
            local: slots(requester),
            remote: slots(responder),
            inbox: slots(responder),
            counter: responder.pd().region(8).unwrap(),
            counter_expected: 0,
            total,
            posted: 0,
            outstanding: VecDeque::new(),
            undelivered: VecDeque::new(),
            receives_posted: 0,
            receives_completed: 0,
            completed: 0,
            error: None,
        }
    }

    /// Polls and posts. False once every request has completed, one way or the other.
    pub fn advance(&mut self) -> bool {
        while let Some(completion) = self.requester.send_cq().poll().unwrap() {
            self.check_deliveries();
            self.check_completion(completion);
        }
        self.check_deliveries();
        // Receives come late now and then, so that the peer finds none.
        if self.error.is_none() && self.random.random_bool(0.3) {
            while self.receives_posted - self.receives_completed < DEPTH as u64 {
                let start = self.slot(self.receives_posted);
                let buffer = self.inbox.slice(start..start + self.max_length);
                self.responder.post_recv(self.receives_posted, buffer).unwrap();
                self.receives_posted += 1;
            }
        }
        while self.error.is_none() && self.posted < self.total && self.outstanding.len() < DEPTH {
            self.post_next();
        }
        if self.outstanding.is_empty() && self.error.is_none() {
            assert_eq!(self.counter.to_vec().unwrap(), self.counter_expected.to_ne_bytes());
        }
        !self.outstanding.is_empty()
    }

    fn slot(&self, number: u64) -> usize {
        number as usize % DEPTH * self.max_length
    }

    fn holds(&self, region: &Region, slot_number: u64, expected: &[u8]) -> bool {
        let mut found = vec![0; expected.len()];
        region.read(self.slot(slot_number), &mut found).unwrap();
        found == expected
    }

    fn post_next(&mut self) {
        use Kind::*;
        let kinds =
            [Send, SendWithImmediate, Write, WriteWithImmediate, Read, FetchAdd, CompareSwap];
        let kind = kinds[self.random.random_range(0..kinds.len())];
        let longest = self.max_length >> self.random.random_range(0..8);
        let is_atomic = matches!(kind, FetchAdd | CompareSwap);
        let length = if is_atomic { 8 } else { self.random.random_range(0..=longest) };
        let (number, before) = (self.posted, self.counter_expected);
        let start = self.slot(number);
        let source = if kind == Read { &self.remote } else { &self.local };
        source.write(start, &contents(number, length)).unwrap();
        let cut = start + self.random.random_range(0..=length);
        let data: Vec<Slice> =
            vec![self.local.slice(start..cut), self.local.slice(cut..start + length)];
        let (there, word) = (self.remote.remote(start), self.counter.remote(0));
        self.counter_expected += if is_atomic { number } else { 0 };
        let request = match kind {
            Send => Request::send(data),
            SendWithImmediate => Request::send(data).immediate(number as u32),
            Write => Request::write(data, there),
            WriteWithImmediate => Request::write(data, there).immediate(number as u32),
            Read => Request::read(data, there),
            FetchAdd => Request::fetch_add(data, word, number),
            CompareSwap => Request::compare_swap(data, word, before, self.counter_expected),
        };
        let request = if self.random.random_bool(0.05) { request.fenced() } else { request };
        self.requester.post(request.id(number)).unwrap();
        let message = Message { number, kind, length, counter_before: before };
        self.outstanding.push_back(message);
        if matches!(kind, Send | SendWithImmediate | WriteWithImmediate) {
            self.undelivered.push_back(message);
        }
        self.posted += 1;
    }

    fn check_completion(&mut self, completion: Completion) {
        let message = self.outstanding.pop_front().expect("a completion without a request");
        let Message { number, kind, length, counter_before } = message;
        assert_eq!(completion.wr_id, number, "completions are out of order");
        if self.error.is_some() {
            return assert_eq!(completion.status, Status::Flushed, "{message:?}");
        }
        if completion.status != Status::Success {
            self.error = Some(completion.status);
            return;
        }
        let is_done = match kind {
            Kind::Write => self.holds(&self.remote, number, &contents(number, length)),
            Kind::Read => self.holds(&self.local, number, &contents(number, length)),
            Kind::FetchAdd | Kind::CompareSwap => {
                self.holds(&self.local, number, &counter_before.to_ne_bytes())
            }
            _ => self.undelivered.front().is_none_or(|next| next.number > number),
        };
        assert!(is_done, "{message:?} completed without its effect");
        self.completed += 1;
    }

    fn check_deliveries(&mut self) {
        while let Some(completion) = self.responder.recv_cq().poll().unwrap() {
            let receive = self.receives_completed;
            self.receives_completed += 1;
            assert_eq!(completion.wr_id, receive, "receives are out of order");
            if completion.status == Status::Flushed {
                continue;
            }
            let message = self.undelivered.pop_front().expect("a message was delivered twice");
            let Message { number, kind, length, .. } = message;
            let (opcode, region, slot) = match kind {
                Kind::WriteWithImmediate => (WcOpcode::ReceiveWrite, &self.remote, number),
                _ => (WcOpcode::Receive, &self.inbox, receive),
            };
            let immediate = (kind != Kind::Send).then_some(number as u32);
            assert_eq!(
                (completion.status, completion.opcode, completion.byte_len, completion.immediate),
                (Status::Success, opcode, length as u32, immediate),
                "{message:?}"
            );
            assert!(self.holds(region, slot, &contents(number, length)), "{message:?} is damaged");
        }
    }
}
