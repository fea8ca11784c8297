//! Follows the packets to each queue pair: their order, their messages, and who sends them.

use std::collections::VecDeque;
use std::net::IpAddr;

use softrnic_netdev::BLOCK_SIZE;
use softrnic_netdev::capture::Recent;
use softrnic_wire::roce::{Headers, Nak, Operation, Position, Service, Syndrome};
use softrnic_wire::{Psn, Qpn};

use super::sequence::{Sequence, Standing};
use crate::cli::decode::packet::{Arrow, Kind, Packet};
use crate::cli::decode::text::count;

/// How many requests wait for the response that shows which queue pair sent them.
const MAX_UNANSWERED: usize = 256;

/// The packets from one host to one queue pair.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct FlowId {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub qp: Qpn,
}

impl FlowId {
    pub(super) fn of(packet: &Packet, qp: Qpn) -> Self {
        Self { source: packet.source, destination: packet.destination, qp }
    }

    /// The flow in the other direction, to `qp`.
    pub(super) fn back_to(self, qp: Qpn) -> Self {
        Self { source: self.destination, destination: self.source, qp }
    }
}

/// A flow's requests, or its responses.
#[derive(Default)]
struct Lane {
    sequence: Sequence,
    /// The bytes and packets so far of a message that was seen from its start.
    message: Option<(u64, u64)>,
}

#[derive(Default)]
struct Flow {
    requests: Lane,
    responses: Lane,
    /// The queue pair that sends these packets, which they do not name.
    sender: Option<Qpn>,
    mtu: Option<u32>,
    /// Whether the receiver has asked for requests again since their last gap.
    asked_again: bool,
    /// For a flow within one host.
    rightward: Option<bool>,
}

#[derive(Default)]
pub(super) struct Flows {
    flows: Recent<FlowId, Flow, { 1 << 15 }>,
    unanswered: VecDeque<(FlowId, Psn)>,
    /// The last queue pair that was given a column by guessing, and whether it is the right one.
    last_guess: Option<(Qpn, bool)>,
}

impl Flows {
    /// Starts both flows of a connection afresh. `to_server` leads to the right.
    pub(super) fn connect(&mut self, to_server: FlowId, client: Qpn, mtu: Option<u32>) {
        for (id, sender) in [(to_server, client), (to_server.back_to(client), to_server.qp)] {
            let rightward = Some(id == to_server);
            *self.flows.entry(id) =
                Flow { sender: Some(sender), mtu, rightward, ..Flow::default() };
        }
    }

    pub(super) fn follow(&mut self, headers: &Headers, packet: &mut Packet, arrow: &mut Arrow) {
        let id = FlowId::of(packet, headers.bth.dest_qp);
        self.find_sender(id, headers);
        packet.rightward = self.rightward(id);
        if packet.is_echo() {
            return;
        }
        let opcode = headers.bth.opcode;
        let reverse = self.flows.entry(id).sender.map(|sender| id.back_to(sender));
        match (opcode.service(), opcode.operation()) {
            (Service::Ud | Service::Cnp, _) => (arrow.is_new, arrow.completes) = (true, true),
            (_, Operation::Acknowledge) => {
                let syndrome = headers.aeth.map(|aeth| aeth.syndrome);
                if let (Some(Syndrome::Nak(Nak::Sequence)), Some(reverse)) = (syndrome, reverse) {
                    self.flows.entry(reverse).asked_again = true;
                }
            }
            _ => {
                let reverse_mtu = reverse.and_then(|id| self.flows.get(id)?.mtu);
                let flow = self.flows.entry(id);
                flow.mtu = match (opcode.position(), arrow.bytes) {
                    (Position::First | Position::Middle, len @ 256..) => Some(len as u32),
                    _ => flow.mtu.or(reverse_mtu),
                };
                flow.place(headers, packet, arrow);
            }
        }
    }

    /// Pairs two queue pairs when one's response bears the PSN of a request to the other.
    fn find_sender(&mut self, id: FlowId, headers: &Headers) {
        let psn = headers.bth.psn;
        if let Some(deth) = headers.deth {
            return self.pair(id.back_to(deth.source_qp), id, false);
        }
        if self.flows.entry(id).sender.is_some() {
            return;
        }
        if !headers.bth.opcode.operation().is_response() {
            self.unanswered.truncate(MAX_UNANSWERED);
            return self.unanswered.push_front((id, psn));
        }
        // A NAK may name the one PSN that the capture lacks.
        let answered = |slack: u32| {
            self.unanswered.iter().rev().find(|&&(asked, asked_psn)| {
                asked != id && asked == id.back_to(asked.qp) && psn.since(asked_psn) <= slack
            })
        };
        if let Some(&(asked, _)) = answered(0).or_else(|| answered(1)) {
            self.unanswered.retain(|&(other, _)| other != asked && other != id);
            self.pair(asked, id, true);
        }
    }

    /// Puts `second` opposite to `first`, if `first` has its column and `second` may move.
    fn pair(&mut self, first: FlowId, second: FlowId, may_move: bool) {
        let first_flow = self.flows.entry(first);
        first_flow.sender = Some(second.qp);
        let opposite = first_flow.rightward.map(|rightward| !rightward);
        let flow = self.flows.entry(second);
        flow.sender = Some(first.qp);
        flow.rightward = if may_move { opposite } else { flow.rightward.or(opposite) };
    }

    /// Until its peer is known, a queue pair goes with others of its block, which is its process.
    fn rightward(&mut self, id: FlowId) -> bool {
        *self.flows.entry(id).rightward.get_or_insert_with(|| {
            let same_block = |qp: Qpn| qp.get() / BLOCK_SIZE == id.qp.get() / BLOCK_SIZE;
            let guess = self.last_guess.is_none_or(|(qp, rightward)| rightward == same_block(qp));
            self.last_guess = Some((id.qp, guess));
            guess
        })
    }
}

impl Flow {
    fn place(&mut self, headers: &Headers, packet: &mut Packet, arrow: &mut Arrow) {
        let (opcode, psn) = (headers.bth.opcode, headers.bth.psn);
        let (position, is_response) = (opcode.position(), opcode.operation().is_response());
        let read = headers.reth.filter(|_| opcode.operation() == Operation::ReadRequest);
        let lane = if is_response { &mut self.responses } else { &mut self.requests };
        let may_skip = is_response && position.starts();
        let standing = lane.sequence.place(psn, read.map_or(0, |r| r.length), self.mtu, may_skip);

        let was_held = packet.was("reordered") || packet.was("delayed");
        let is_reliable = opcode.service() == Service::Rc;
        match standing {
            Standing::Next => {}
            Standing::AfterGap { missing } => {
                self.asked_again = false;
                let (packets, first) =
                    (count(missing.into(), "packet"), psn.get().wrapping_sub(missing));
                packet.note(
                    Kind::Gap,
                    format!("gap: {packets} missing, from PSN {}", Psn::new(first)),
                );
            }
            Standing::Late if self.asked_again && !was_held => {
                packet.note(Kind::Retransmission, "retransmission: this fills the gap");
            }
            Standing::Late => {
                packet.note(Kind::OutOfOrder, "out of order: this fills an earlier gap");
            }
            Standing::Repeated if is_reliable => {
                packet.note(Kind::Retransmission, "retransmission: this was sent before");
            }
            Standing::Repeated => {
                packet.note(Kind::OutOfOrder, "out of order: this PSN was used before");
            }
            Standing::Restarted => {
                packet.note(Kind::Restart, "the PSNs start anew: the QP was set up again");
            }
        }
        arrow.is_new = standing != Standing::Repeated;
        arrow.completes = arrow.is_new && position.ends();
        if !matches!(standing, Standing::Late | Standing::Repeated) {
            let before = match position.starts() {
                true => Some((0, 0)),
                false => lane.message.filter(|_| standing == Standing::Next),
            };
            lane.message = before.map(|(bytes, packets)| (bytes + arrow.bytes, packets + 1));
            arrow.whole = lane.message.take_if(|_| position.ends());
        }
    }
}
