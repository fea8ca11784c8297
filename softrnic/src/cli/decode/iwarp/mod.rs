//! Decodes iWARP, on whichever TCP connections turn out to carry it.

mod describe;
mod reassembly;
mod stream;

use std::collections::HashMap;
use std::net::SocketAddr;

use softrnic_netdev::capture::tcp::{self, ACK, FIN, RST, SYN, Segment};

use self::reassembly::{Reassembly, Standing};
use self::stream::Stream;
use super::input::Frame;
use super::packet::{Arrow, Header, Kind, Packet, Protocol, Role};
use super::sides::Sides;
use super::text::count;

/// Beyond this much memory the connections that were silent longest are forgotten.
const BUDGET: usize = 48 << 20;

#[derive(Default)]
struct Direction {
    reassembly: Reassembly,
    stream: Stream,
    /// The sequence number of its SYN.
    syn: Option<u32>,
}

struct Connection {
    /// Whoever sent the first segment seen, and so direction 0.
    opener: SocketAddr,
    directions: [Direction; 2],
    ended: bool,
    last_frame: u64,
}

#[derive(Default)]
pub(super) struct Decoder {
    /// By both ends, the lesser first.
    connections: HashMap<(SocketAddr, SocketAddr), Box<Connection>>,
    size: usize,
}

impl Decoder {
    /// `None` unless the IP packet `bytes` has data of an iWARP connection, ends one, or was hit by
    /// a fault.
    pub(super) fn decode(
        &mut self,
        frame: &Frame<'_>,
        bytes: &[u8],
        sides: &mut Sides,
    ) -> Option<Packet> {
        let segment = Segment::parse(bytes)?;
        let Segment { source, destination, sequence, flags, .. } = segment;
        let mut packet = Packet::new(frame, Protocol::Iwarp, (source.ip(), destination.ip()));
        packet.truncated = segment.data.len() < segment.data_len;
        packet.receiver = format!("port {}", destination.port());
        packet.headers.push(
            (Header::new("TCP").with("source_port", source.port()))
                .with("destination_port", destination.port())
                .with("tcp_sequence", sequence)
                .with("tcp_length", segment.data_len)
                .with("fin", flags & FIN != 0)
                .with("reset", flags & RST != 0),
        );

        let key = (source.min(destination), source.max(destination));
        let old = self.connections.remove(&key).inspect(|old| self.size -= old.size());
        let reopens = |old: &Connection| {
            let is_repeat = old.directions[old.way(source)].syn == Some(sequence) && !old.ended;
            flags & (SYN | ACK) == SYN && !is_repeat
        };
        let mut connection = old.filter(|old| !reopens(old)).unwrap_or_else(|| {
            Box::new(Connection {
                opener: source,
                directions: Default::default(),
                ended: false,
                last_frame: 0,
            })
        });
        connection.last_frame = frame.number;
        connection.ended |= flags & (FIN | RST) != 0;
        // Offloads leave checksums unfinished, so a bad one counts only beside a fault's comment.
        if packet.was("corrupted") && !packet.truncated && !tcp::verify(bytes) {
            packet.note(Kind::BadCrc, "bad TCP checksum: the receiver drops the segment");
        } else if !packet.is_echo() {
            connection.follow(&segment, &mut packet);
        }
        let (is_iwarp, from_opener) = (connection.is_iwarp(), connection.opener == source);
        self.size += connection.size();
        self.connections.insert(key, connection);
        self.keep_to_budget();

        let matters = segment.data_len > 0 || flags & (FIN | RST) != 0;
        if !(is_iwarp && matters || packet.notes.iter().any(|note| note.kind == Kind::Fault)) {
            return None;
        }
        packet.rightward =
            sides.rightward(packet.source, packet.destination).unwrap_or(from_opener);
        add_tcp_arrow(&segment, &mut packet);
        Some(packet)
    }

    fn keep_to_budget(&mut self) {
        while self.size > BUDGET {
            let mut ages: Vec<_> = self.connections.values().map(|c| c.last_frame).collect();
            let middle = (ages.len() - 1) / 2;
            let median = *ages.select_nth_unstable(middle).1;
            self.connections.retain(|_, connection| connection.last_frame > median);
            self.size = self.connections.values().map(|connection| connection.size()).sum();
        }
    }
}

/// Gives the segment an arrow of its own if it ends the connection, or has findings but no frame.
fn add_tcp_arrow(segment: &Segment<'_>, packet: &mut Packet) {
    let arrow = match segment.flags {
        flags if flags & RST != 0 => {
            packet.note(Kind::Reset, "the connection is reset");
            Arrow::new(Role::Refusal, "TCP reset")
        }
        flags if flags & FIN != 0 => Arrow::new(Role::Control, "TCP close"),
        _ if !packet.arrows.is_empty() || packet.notes.is_empty() => return,
        flags if flags & SYN != 0 => Arrow::new(Role::Control, "TCP open"),
        _ if segment.data_len == 0 => Arrow::new(Role::Acknowledgement, "TCP ACK"),
        _ => Arrow::new(Role::Control, format!("TCP segment, {} B", segment.data_len)),
    };
    packet.arrows.push(arrow);
}

impl Connection {
    fn way(&self, source: SocketAddr) -> usize {
        usize::from(source != self.opener)
    }

    fn is_iwarp(&self) -> bool {
        self.directions.iter().any(|direction| direction.stream.wishes.is_some())
    }

    fn size(&self) -> usize {
        let buffers = self.directions.iter().map(|d| d.reassembly.size() + d.stream.size());
        2 * size_of::<Self>() + buffers.sum::<usize>()
    }

    fn follow(&mut self, segment: &Segment<'_>, packet: &mut Packet) {
        let way = self.way(segment.source);
        let [first, second] = &mut self.directions;
        let (ours, theirs) = if way == 0 { (first, second) } else { (second, first) };
        if segment.flags & ACK != 0 {
            theirs.reassembly.acknowledge(segment.acknowledged);
        }
        let mut sequence = segment.sequence;
        if segment.flags & SYN != 0 {
            ours.syn = Some(sequence);
            sequence = sequence.wrapping_add(1);
            ours.reassembly.start(sequence);
        }
        if segment.data_len > 0 {
            match ours.reassembly.add(sequence, segment.data, segment.data_len) {
                Standing::Next => {}
                Standing::AfterGap { missing } => {
                    let missing = count(missing, "byte");
                    packet.note(Kind::Gap, format!("gap: {missing} of the stream missing"));
                }
                Standing::Late => {
                    packet.note(Kind::OutOfOrder, "out of order: this fills an earlier gap");
                }
                Standing::Repeated => {
                    packet.note(Kind::Retransmission, "TCP retransmission: this was sent before");
                }
            }
        } else if segment.flags & (FIN | RST) == 0 {
            return;
        }
        while let Some(piece) = ours.reassembly.take() {
            ours.stream.feed(piece, theirs.stream.wishes, packet);
        }
    }
}
