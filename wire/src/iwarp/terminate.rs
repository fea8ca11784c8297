//! The Terminate message, with which either side says why it ends a connection.

use std::fmt;

use super::fields::Fields;
use super::{Header, Opcode, ReadRequest, Segment, UNTAGGED_LEN};
use crate::Malformed;

const HAS_LENGTH: u8 = 0x80;
const HAS_DDP_HEADER: u8 = 0x40;
const HAS_RDMAP_HEADER: u8 = 0x20;

/// Which layer found what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cause {
    /// 0 for RDMAP, 1 for DDP, 2 for MPA.
    pub layer: u8,
    pub error_type: u8,
    pub code: u8,
}

macro_rules! causes {
    ($($name:ident = ($layer:literal, $error_type:literal, $code:literal), $text:literal;)*) => {
        impl Cause {
            $(pub const $name: Self = Self { layer: $layer, error_type: $error_type, code: $code };)*

            /// What it means, if an RFC defines it.
            pub fn meaning(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some($text),)*
                    _ => None,
                }
            }
        }
    };
}

causes! {
    LOCAL_FAILURE = (0, 0, 0), "local catastrophic error";
    INVALID_STAG = (0, 1, 0), "invalid STag";
    BOUNDS = (0, 1, 1), "base or bounds violation";
    ACCESS_RIGHTS = (0, 1, 2), "access rights violation";
    FOREIGN_STAG = (0, 1, 3), "STag not associated with this connection";
    OFFSET_WRAP = (0, 1, 4), "tagged offset wraps";
    INVALIDATION_DENIED = (0, 1, 9), "STag cannot be invalidated";
    PROTECTION = (0, 1, 0xff), "unspecified protection error";
    RDMAP_VERSION = (0, 2, 5), "invalid RDMAP version";
    UNEXPECTED_OPCODE = (0, 2, 6), "unexpected opcode";
    STREAM_FAILED = (0, 2, 7), "catastrophic error on this connection";
    DEVICE_FAILED = (0, 2, 8), "catastrophic error on all connections";
    CANNOT_INVALIDATE = (0, 2, 9), "STag cannot be invalidated";
    OPERATION = (0, 2, 0xff), "unspecified operation error";
    DDP_FAILURE = (1, 0, 0), "local catastrophic error";
    TAGGED_INVALID_STAG = (1, 1, 0), "invalid STag";
    TAGGED_BOUNDS = (1, 1, 1), "base or bounds violation";
    TAGGED_FOREIGN_STAG = (1, 1, 2), "STag not associated with this connection";
    TAGGED_OFFSET_WRAP = (1, 1, 3), "tagged offset wraps";
    TAGGED_VERSION = (1, 1, 4), "invalid DDP version";
    INVALID_QUEUE = (1, 2, 1), "invalid queue number";
    NO_BUFFER = (1, 2, 2), "no buffer available";
    MSN_RANGE = (1, 2, 3), "message sequence number out of range";
    INVALID_OFFSET = (1, 2, 4), "invalid message offset";
    TOO_LONG = (1, 2, 5), "message too long for the buffer";
    UNTAGGED_VERSION = (1, 2, 6), "invalid DDP version";
    CONNECTION_LOST = (2, 0, 1), "TCP connection closed or lost";
    CRC = (2, 0, 2), "CRC error";
    MARKER = (2, 0, 3), "marker and length disagree";
    INVALID_SETUP = (2, 0, 4), "invalid request or reply frame";
    MPA_FAILURE = (2, 0, 5), "local catastrophic error";
    INSUFFICIENT_IRD = (2, 0, 6), "insufficient IRD resources";
    NO_MATCHING_RTR = (2, 0, 7), "no matching ready-to-receive option";
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layer = ["RDMAP", "DDP", "MPA"].get(usize::from(self.layer)).unwrap_or(&"unknown");
        let meaning = self.meaning().unwrap_or("undefined error");
        write!(f, "{meaning} ({layer} layer, type {}, code {:#04x})", self.error_type, self.code)
    }
}

/// The body of a Terminate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminate<'a> {
    pub cause: Cause,
    /// The length of the offending segment. It is sent only beside its header.
    pub segment_len: Option<u16>,
    /// The offending segment's header; empty if it is not given.
    pub ddp_header: &'a [u8],
    /// The offending Read Request; empty if it is not given.
    pub rdmap_header: &'a [u8],
}

impl<'a> Terminate<'a> {
    /// A message that blames no segment.
    pub fn new(cause: Cause) -> Self {
        Self { cause, segment_len: None, ddp_header: &[], rdmap_header: &[] }
    }

    /// A message that echoes as much of the offending `ulpdu` as RFC 5040 wants for `cause`.
    pub fn about(cause: Cause, ulpdu: &'a [u8]) -> Self {
        let ddp_header = ulpdu.first().and_then(|&control| ulpdu.get(..Header::len_from(control)));
        let blames_segment = cause.layer < 2 && cause.error_type != 0;
        let Some(ddp_header) = ddp_header.filter(|_| blames_segment) else {
            return Self::new(cause);
        };
        let is_read = Segment::parse(ulpdu).is_ok_and(|s| s.header.opcode == Opcode::ReadRequest);
        let rdmap_header = ulpdu
            .get(UNTAGGED_LEN..UNTAGGED_LEN + ReadRequest::LEN)
            .filter(|_| is_read && (cause.layer, cause.error_type) == (0, 1))
            .unwrap_or_default();
        Self { cause, segment_len: u16::try_from(ulpdu.len()).ok(), ddp_header, rdmap_header }
    }

    /// Reads a whole body. Headers that the flags do not announce are ignored: Linux's siw sends
    /// such, because it puts the flags into reserved bits.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields::new(bytes, "Terminate");
        let [kind, code, flags, _] = fields.array()?;
        let mut message = Self::new(Cause { layer: kind >> 4, error_type: kind & 0xf, code });
        if flags & HAS_DDP_HEADER != 0 {
            message.segment_len = Some(fields.u16()?).filter(|_| flags & HAS_LENGTH != 0);
            let control = fields.rest.first().copied().unwrap_or_default();
            message.ddp_header = fields.bytes(Header::len_from(control))?;
        }
        if flags & HAS_RDMAP_HEADER != 0 {
            message.rdmap_header = fields.bytes(ReadRequest::LEN)?;
        }
        Ok(message)
    }

    /// The offending segment's header, if it is given and valid.
    pub fn offender(&self) -> Option<Header> {
        Segment::parse(self.ddp_header).ok().map(|segment| segment.header)
    }

    /// The body as it is sent.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Cause { layer, error_type, code } = self.cause;
        let mut out = vec![layer << 4 | error_type & 0xf, code, 0, 0];
        if !self.ddp_header.is_empty() {
            out[2] |= HAS_DDP_HEADER | self.segment_len.map_or(0, |_| HAS_LENGTH);
            out.extend(self.segment_len.unwrap_or(0).to_be_bytes());
            out.extend(self.ddp_header);
        }
        if !self.rdmap_header.is_empty() {
            out[2] |= HAS_RDMAP_HEADER;
            out.extend(self.rdmap_header);
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_decides_which_headers_are_echoed() {
        let mut read = [7; UNTAGGED_LEN + ReadRequest::LEN];
        let header = Header::whole(Opcode::ReadRequest, 9);
        header.emit(&mut read);
        for (cause, start, len) in [
            (Cause::BOUNDS, [0x01, 1, 0xe0, 0], 52),
            (Cause::MSN_RANGE, [0x12, 3, 0xc0, 0], 24),
            (Cause::CRC, [0x20, 2, 0, 0], 4),
            (Cause::LOCAL_FAILURE, [0, 0, 0, 0], 4),
        ] {
            let message = Terminate::about(cause, &read);
            let bytes = message.to_bytes();
            assert_eq!((&bytes[..4], bytes.len()), (&start[..], len));
            assert_eq!(Terminate::parse(&bytes), Ok(message));
            assert_eq!(message.offender(), (len > 4).then_some(header));
        }
    }
}
