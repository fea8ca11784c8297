//! RDMAP's operations, and the Read Request.

use std::fmt;

use super::QueueNumber;
use super::fields::{Fields, join};
use crate::{Key, Malformed};

/// The length of an Immediate Data message.
pub const IMMEDIATE_LEN: usize = 8;

/// What a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    Write = 0,
    ReadRequest = 1,
    ReadResponse = 2,
    Send = 3,
    SendInvalidate = 4,
    SendSolicited = 5,
    SendSolicitedInvalidate = 6,
    Terminate = 7,
    Immediate = 8,
    ImmediateSolicited = 9,
    AtomicRequest = 10,
    AtomicResponse = 11,
}

/// Each opcode with its name and, unless it is tagged, its queue.
const TABLE: [(Opcode, &str, Option<QueueNumber>); 12] = [
    (Opcode::Write, "Write", None),
    (Opcode::ReadRequest, "Read Request", Some(QueueNumber::Request)),
    (Opcode::ReadResponse, "Read Response", None),
    (Opcode::Send, "Send", Some(QueueNumber::Send)),
    (Opcode::SendInvalidate, "Send with Invalidate", Some(QueueNumber::Send)),
    (Opcode::SendSolicited, "Send with Solicited Event", Some(QueueNumber::Send)),
    (
        Opcode::SendSolicitedInvalidate,
        "Send with Solicited Event and Invalidate",
        Some(QueueNumber::Send),
    ),
    (Opcode::Terminate, "Terminate", Some(QueueNumber::Terminate)),
    (Opcode::Immediate, "Immediate Data", Some(QueueNumber::Send)),
    (Opcode::ImmediateSolicited, "Immediate Data with Solicited Event", Some(QueueNumber::Send)),
    (Opcode::AtomicRequest, "Atomic Request", Some(QueueNumber::Request)),
    (Opcode::AtomicResponse, "Atomic Response", Some(QueueNumber::AtomicResponse)),
];

impl Opcode {
    /// The opcode with this number.
    pub fn from_number(number: u8) -> Option<Self> {
        TABLE.get(usize::from(number)).map(|row| row.0)
    }

    /// One of the four Sends.
    pub fn send(solicited: bool, invalidate: bool) -> Self {
        match (solicited, invalidate) {
            (false, false) => Self::Send,
            (false, true) => Self::SendInvalidate,
            (true, false) => Self::SendSolicited,
            (true, true) => Self::SendSolicitedInvalidate,
        }
    }

    /// The queue that it goes to, or `None` if it is tagged.
    pub fn queue(self) -> Option<QueueNumber> {
        TABLE[self as usize].2
    }

    /// Whether it raises a solicited event.
    pub fn is_solicited(self) -> bool {
        matches!(
            self,
            Self::SendSolicited | Self::SendSolicitedInvalidate | Self::ImmediateSolicited
        )
    }

    /// Whether it names an STag to invalidate.
    pub fn invalidates(self) -> bool {
        matches!(self, Self::SendInvalidate | Self::SendSolicitedInvalidate)
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(TABLE[*self as usize].1)
    }
}

/// A place in a tagged buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tagged {
    pub stag: Key,
    pub offset: u64,
}

impl Tagged {
    /// The place `bytes` further on.
    pub fn plus(self, bytes: u32) -> Self {
        Self { offset: self.offset.wrapping_add(bytes.into()), ..self }
    }

    pub(super) fn to_bytes(self) -> [u8; 12] {
        join(&[&self.stag.0.to_be_bytes(), &self.offset.to_be_bytes()])
    }
}

/// The body of a Read Request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadRequest {
    /// Where the response goes.
    pub sink: Tagged,
    pub length: u32,
    pub source: Tagged,
}

impl ReadRequest {
    pub const LEN: usize = 28;

    /// Reads the request that `bytes` starts with.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut fields = Fields::new(bytes, "Read Request");
        Ok(Self { sink: fields.tagged()?, length: fields.u32()?, source: fields.tagged()? })
    }

    /// The request as it is sent.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        join(&[&self.sink.to_bytes(), &self.length.to_be_bytes(), &self.source.to_bytes()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_in_the_order_of_the_numbers() {
        for number in 0..16 {
            let found = Opcode::from_number(number).map(|opcode| opcode as u8);
            assert_eq!(found, (number < 12).then_some(number));
        }
    }
}
