//! A decoded packet: all that the writers know.

use std::net::IpAddr;

use softrnic_netdev::capture::SECOND_RECORD;
use softrnic_wire::roce::Position;
use softrnic_wire::{Key, Psn, Qpn};

use super::input::Frame;
use super::text;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Roce,
    Iwarp,
}

pub(super) struct Packet {
    pub frame: u64,
    pub time: f64,
    pub length: u64,
    pub protocol: Protocol,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The QP or port at the arrow's head.
    pub receiver: String,
    /// Whether the sender is the ladder's left column.
    pub rightward: bool,
    /// Whether the snap length cut it short.
    pub truncated: bool,
    pub headers: Vec<Header>,
    /// One for RoCE. For iWARP, one for each frame that this segment completes.
    pub arrows: Vec<Arrow>,
    pub notes: Vec<Note>,
    pub comments: Vec<String>,
}

impl Packet {
    pub(super) fn new(frame: &Frame<'_>, protocol: Protocol, ends: (IpAddr, IpAddr)) -> Self {
        let mut packet = Self {
            frame: frame.number,
            time: frame.time,
            length: frame.length,
            protocol,
            source: ends.0,
            destination: ends.1,
            receiver: String::new(),
            rightward: true,
            truncated: false,
            headers: Vec::new(),
            arrows: Vec::new(),
            notes: Vec::new(),
            comments: frame.comments.clone(),
        };
        for comment in &frame.comments {
            match comment.strip_prefix("softrnic: ") {
                Some(_) if comment == SECOND_RECORD => {
                    packet.note(Kind::Comment, "an earlier packet again, as it arrived");
                }
                Some(fault) => packet.note(Kind::Fault, fault),
                None => packet.note(Kind::Comment, format!("comment: {comment}")),
            }
        }
        packet
    }

    pub(super) fn note(&mut self, kind: Kind, text: impl Into<String>) {
        self.notes.push(Note { kind, text: text.into() });
    }

    /// Whether a rule did this to the packet: "dropped", "duplicated" and so on.
    pub(super) fn was(&self, fault: &str) -> bool {
        self.notes.iter().any(|note| note.kind == Kind::Fault && note.text.starts_with(fault))
    }

    /// Whether the sender did not send this frame: a rule or the capture repeated it.
    pub(super) fn is_echo(&self) -> bool {
        self.was("duplicated") || self.comments.iter().any(|comment| comment == SECOND_RECORD)
    }

    /// The addresses of the ladder's left and right columns.
    pub(super) fn columns(&self) -> (IpAddr, IpAddr) {
        match self.rightward {
            true => (self.source, self.destination),
            false => (self.destination, self.source),
        }
    }
}

/// What an arrow is for, which gives it its colour.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Role {
    Request,
    Response,
    Acknowledgement,
    #[default]
    Control,
    Refusal,
}

/// A RoCE packet, or one of iWARP's frames.
#[derive(Clone, Default)]
pub(super) struct Arrow {
    pub role: Role,
    /// "Send", "ACK up to".
    pub title: String,
    /// Where it stands in its message, if it is of a kind that carries data.
    pub position: Option<Position>,
    pub bytes: u64,
    pub psn: Option<Psn>,
    pub details: Vec<String>,
    pub sample: Option<String>,
    /// Whether a message that the capture has not shown before ends here.
    pub completes: bool,
    /// Whether the capture has not shown its data before.
    pub is_new: bool,
    /// That message's bytes and packets, if all of them were seen.
    pub whole: Option<(u64, u64)>,
    /// iWARP's, since a segment can hold many.
    pub headers: Vec<Header>,
}

impl Arrow {
    pub(super) fn new(role: Role, title: impl Into<String>) -> Self {
        Self { role, title: title.into(), ..Self::default() }
    }

    pub(super) fn detail(mut self, detail: impl Into<String>) -> Self {
        self.details.push(detail.into());
        self
    }

    /// Adds `len` bytes of data, which begin with `start`, and gives their fields.
    pub(super) fn carry(&mut self, position: Position, start: &[u8], len: usize) -> Header {
        self.position = Some(position);
        self.bytes = len as u64;
        self.sample = text::sample(start, len).filter(|_| position.starts());
        let start = &start[..start.len().min(text::SAMPLE_LEN)];
        Header::new("Data").with("data_length", len).with("data_start", text::hex(start))
    }

    /// Adds what a program has put into a connection's set-up.
    pub(super) fn private_data(self, data: &[u8]) -> Self {
        let data = text::without_padding(data);
        match text::sample(data, data.len()) {
            Some(sample) => self.detail(format!("private data {sample}")),
            None => self,
        }
    }
}

/// The kinds of finding. Their names are in the JSON.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Fault,
    Gap,
    OutOfOrder,
    Retransmission,
    Nak,
    RnrNak,
    Reject,
    Terminate,
    Reset,
    BadCrc,
    Malformed,
    Congestion,
    Restart,
    Comment,
}

impl Kind {
    /// The name in JSON, and the noun for the summary.
    pub(super) fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Fault => ("fault", "injected fault"),
            Self::Gap => ("gap", "gap"),
            Self::OutOfOrder => ("out_of_order", "late packet"),
            Self::Retransmission => ("retransmission", "retransmission"),
            Self::Nak => ("nak", "NAK"),
            Self::RnrNak => ("rnr_nak", "RNR NAK"),
            Self::Reject => ("reject", "refused connection"),
            Self::Terminate => ("terminate", "Terminate"),
            Self::Reset => ("reset", "TCP reset"),
            Self::BadCrc => ("bad_crc", "bad CRC"),
            Self::Malformed => ("malformed", "malformed packet"),
            Self::Congestion => ("congestion", "congestion signal"),
            Self::Restart => ("restart", "restarted sequence"),
            Self::Comment => ("comment", "comment"),
        }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Note {
    pub kind: Kind,
    pub text: String,
}

/// The fields of one protocol header. Their names are in the JSON, and so are kept for ever.
#[derive(Clone)]
pub(super) struct Header {
    pub title: &'static str,
    /// The JSON object of its own that the fields go in, if any.
    pub object: Option<&'static str>,
    pub fields: Vec<(&'static str, Value)>,
}

impl Header {
    pub(super) fn new(title: &'static str) -> Self {
        Self { title, object: None, fields: Vec::new() }
    }

    pub(super) fn nested(title: &'static str, object: &'static str) -> Self {
        Self { object: Some(object), ..Self::new(title) }
    }

    pub(super) fn with(mut self, name: &'static str, value: impl Into<Value>) -> Self {
        self.fields.push((name, value.into()));
        self
    }
}

#[derive(Clone)]
pub(super) enum Value {
    Number(u64),
    /// A number that people read in hexadecimal.
    Hex(u32),
    Flag(bool),
    Text(String),
    Unknown,
}

macro_rules! values {
    ($($type:ty => $convert:expr;)*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                $convert(value)
            }
        }
    )*};
}

values! {
    u8 => |number: u8| Self::Number(number.into());
    u16 => |number: u16| Self::Number(number.into());
    u32 => |number: u32| Self::Number(number.into());
    usize => |number: usize| Self::Number(number as u64);
    // Many JSON readers keep only 53 bits of a number.
    u64 => |number: u64| Self::Text(format!("{number:#018x}"));
    Psn => |psn: Psn| Self::Hex(psn.get());
    Qpn => |qpn: Qpn| Self::Hex(qpn.get());
    Key => |key: Key| Self::Hex(key.0);
    bool => Self::Flag;
    Option<bool> => |flag: Option<bool>| flag.map_or(Self::Unknown, Self::Flag);
    String => Self::Text;
    &str => |text: &str| Self::Text(text.into());
}
