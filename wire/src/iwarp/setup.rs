//! MPA's request and reply, which open a connection.

use super::fields::Fields;
use crate::Malformed;

/// The most bytes that may follow the fixed part, RFC 6581's four included.
pub const MAX_PRIVATE_DATA: usize = 512;

const REQUEST_KEY: &[u8; 16] = b"MPA ID Req Frame";
const REPLY_KEY: &[u8; 16] = b"MPA ID Rep Frame";
const FIXED_LEN: usize = 20;
const ENHANCED_LEN: usize = 4;

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECT: u8 = 0x20;
const ENHANCED: u8 = 0x10;

/// Which of the opening frames this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetupKind {
    Request,
    Accept,
    Reject,
}

/// The empty messages with which an initiator may say that it is ready to receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadyToReceive {
    pub send: bool,
    pub write: bool,
    pub read: bool,
}

/// What RFC 6581 adds to revision 2.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Enhanced {
    /// Reads and atomics that the frame's sender answers at once: 14 bits.
    pub ird: u16,
    /// Reads and atomics that it has outstanding at once: 14 bits.
    pub ord: u16,
    pub peer_to_peer: bool,
    pub ready: ReadyToReceive,
}

impl Enhanced {
    /// As a depth, this leaves the matter to the programs.
    pub const UNNEGOTIATED: u16 = 0x3fff;

    fn parse(fields: &mut Fields<'_>) -> Result<Self, Malformed> {
        let (first, second) = (fields.u16()?, fields.u16()?);
        Ok(Self {
            ird: first & Self::UNNEGOTIATED,
            ord: second & Self::UNNEGOTIATED,
            peer_to_peer: first & 0x8000 != 0,
            ready: ReadyToReceive {
                send: first & 0x4000 != 0,
                write: second & 0x8000 != 0,
                read: second & 0x4000 != 0,
            },
        })
    }

    fn emit(self, out: &mut Vec<u8>) {
        for (high, low, depth) in [
            (self.peer_to_peer, self.ready.send, self.ird),
            (self.ready.write, self.ready.read, self.ord),
        ] {
            let word = u16::from(high) << 15 | u16::from(low) << 14 | depth & Self::UNNEGOTIATED;
            out.extend(word.to_be_bytes());
        }
    }
}

/// An MPA request or reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setup<'a> {
    pub kind: SetupKind,
    pub revision: u8,
    /// Whether the frame's sender wants markers in what it *receives*.
    pub markers: bool,
    /// Whether it wants CRCs. They are used in both directions if either side does.
    pub crc: bool,
    pub enhanced: Option<Enhanced>,
    pub private_data: &'a [u8],
}

impl<'a> Setup<'a> {
    /// Reads the frame that `bytes` starts with; it is [`Self::wire_len`] long.
    ///
    /// The error is [`Malformed::Truncated`] only if more bytes can still make a valid frame.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let key = &bytes[..bytes.len().min(REQUEST_KEY.len())];
        if !REQUEST_KEY.starts_with(key) && !REPLY_KEY.starts_with(key) {
            let shown = key.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
            return Err(Malformed::Field("MPA key's end", shown));
        }
        let mut fields = Fields::new(bytes, "MPA frame");
        let is_request = fields.array()? == *REQUEST_KEY;
        let [flags, revision] = fields.array()?;
        if !(1..=2).contains(&revision) {
            return Err(Malformed::Field("MPA revision", revision.into()));
        }
        let is_enhanced = revision == 2 && flags & ENHANCED != 0;
        let len = usize::from(fields.u16()?);
        if len > MAX_PRIVATE_DATA || is_enhanced && len < ENHANCED_LEN {
            return Err(Malformed::Field("MPA private data length", len as u64));
        }
        let mut private = Fields::new(fields.bytes(len)?, "MPA frame");
        Ok(Self {
            kind: match (is_request, flags & REJECT != 0) {
                (true, _) => SetupKind::Request,
                (false, false) => SetupKind::Accept,
                (false, true) => SetupKind::Reject,
            },
            revision,
            markers: flags & MARKERS != 0,
            crc: flags & CRC != 0,
            enhanced: is_enhanced.then(|| Enhanced::parse(&mut private)).transpose()?,
            private_data: private.rest,
        })
    }

    /// The frame's length.
    pub fn wire_len(&self) -> usize {
        FIXED_LEN + self.enhanced.map_or(0, |_| ENHANCED_LEN) + self.private_data.len()
    }

    /// The frame as it is sent.
    pub fn to_bytes(&self) -> Vec<u8> {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let mut out = Vec::with_capacity(self.wire_len());
        out.extend(if self.kind == SetupKind::Request { REQUEST_KEY } else { REPLY_KEY });
        out.push(
            flag(self.markers, MARKERS)
                | flag(self.crc, CRC)
                | flag(self.kind == SetupKind::Reject, REJECT)
                | flag(self.enhanced.is_some(), ENHANCED),
        );
        out.push(self.revision);
        out.extend(((self.wire_len() - FIXED_LEN) as u16).to_be_bytes());
        if let Some(enhanced) = self.enhanced {
            enhanced.emit(&mut out);
        }
        out.extend(self.private_data);
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: &[u8] = b"MPA ID Req Frame\x50\x02\x00\x06\x80\x03\xc0\x05hi";

    #[test]
    fn an_enhanced_request_has_its_bits_where_rfc_6581_puts_them() {
        let ready = ReadyToReceive { send: false, write: true, read: true };
        let request = Setup {
            kind: SetupKind::Request,
            revision: 2,
            markers: false,
            crc: true,
            enhanced: Some(Enhanced { ird: 3, ord: 5, peer_to_peer: true, ready }),
            private_data: b"hi",
        };
        assert_eq!(Setup::parse(REQUEST), Ok(request));
        assert_eq!(request.to_bytes(), REQUEST);
    }

    #[test]
    fn every_prefix_asks_for_more() {
        for len in 0..REQUEST.len() {
            assert_eq!(Setup::parse(&REQUEST[..len]), Err(Malformed::Truncated("MPA frame")));
        }
    }

    #[test]
    fn what_can_never_become_a_frame_is_refused_at_once() {
        for (bytes, field) in [
            (&b"GET"[..], "MPA key's end"),
            (b"MPA ID Req Frame\x00\x03", "MPA revision"),
            (b"MPA ID Req Frame\x00\x01\x02\x01", "MPA private data length"),
            (b"MPA ID Rep Frame\x10\x02\x00\x03", "MPA private data length"),
        ] {
            assert!(matches!(Setup::parse(bytes), Err(Malformed::Field(name, _)) if name == field));
        }
    }
}
