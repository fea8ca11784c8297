//! DDP's segment headers, with the fields that they carry for RDMAP.

use super::fields::{Fields, join};
use super::{Cause, Opcode, Tagged};
use crate::Key;

/// The length of a tagged segment's header.
pub const TAGGED_LEN: usize = 14;
/// The length of an untagged segment's header.
pub const UNTAGGED_LEN: usize = 18;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const VERSION: u8 = 1;

/// The queues of untagged buffers. Each numbers its messages from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueNumber {
    Send = 0,
    /// Read Requests and Atomic Requests.
    Request = 1,
    Terminate = 2,
    AtomicResponse = 3,
}

/// Where a segment's payload goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Into memory that the receiver advertised.
    Tagged(Tagged),
    /// Into buffer `msn` of the opcode's queue. `invalidate` counts only if the opcode says so.
    Untagged { msn: u32, offset: u32, invalidate: Key },
}

/// A segment's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub opcode: Opcode,
    /// Whether the segment ends its message.
    pub last: bool,
    /// Tagged exactly if the opcode has no [queue](Opcode::queue).
    pub placement: Placement,
}

impl Header {
    /// The header of an untagged message that has one segment.
    pub fn whole(opcode: Opcode, msn: u32) -> Self {
        let placement = Placement::Untagged { msn, offset: 0, invalidate: Key(0) };
        Self { opcode, last: true, placement }
    }

    /// The length of a header that starts with this byte.
    pub(super) fn len_from(control: u8) -> usize {
        if control & TAGGED != 0 { TAGGED_LEN } else { UNTAGGED_LEN }
    }

    /// The header's length.
    pub fn wire_len(&self) -> usize {
        match self.placement {
            Placement::Tagged(_) => TAGGED_LEN,
            Placement::Untagged { .. } => UNTAGGED_LEN,
        }
    }

    /// Writes the header at the start of `out`.
    pub fn emit(&self, out: &mut [u8]) {
        let control = if self.last { LAST | VERSION } else { VERSION };
        let rdmap = VERSION << 6 | self.opcode as u8;
        match self.placement {
            Placement::Tagged(place) => out[..TAGGED_LEN].copy_from_slice(&join::<TAGGED_LEN>(&[
                &[control | TAGGED, rdmap],
                &place.to_bytes(),
            ])),
            Placement::Untagged { msn, offset, invalidate } => {
                let queue = self.opcode.queue().map_or(0, |queue| queue as u32);
                let words = [invalidate.0, queue, msn, offset].map(u32::to_be_bytes);
                let bytes = join::<UNTAGGED_LEN>(&[&[control, rdmap], words.as_flattened()]);
                out[..UNTAGGED_LEN].copy_from_slice(&bytes);
            }
        }
    }
}

/// What one FPDU carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment<'a> {
    pub header: Header,
    pub payload: &'a [u8],
}

impl<'a> Segment<'a> {
    /// Reads a whole ULPDU. The error is what a Terminate would say about it.
    pub fn parse(ulpdu: &'a [u8]) -> Result<Self, Cause> {
        let cut_short = |_| Cause::STREAM_FAILED;
        let mut fields = Fields::new(ulpdu, "DDP header");
        let [control, rdmap] = fields.array().map_err(cut_short)?;
        let is_tagged = control & TAGGED != 0;
        if control & 3 != VERSION {
            return Err(if is_tagged { Cause::TAGGED_VERSION } else { Cause::UNTAGGED_VERSION });
        }
        let (placement, queue) = if is_tagged {
            (Placement::Tagged(fields.tagged().map_err(cut_short)?), None)
        } else {
            let mut word = || fields.u32().map_err(cut_short);
            let (invalidate, queue, msn, offset) = (Key(word()?), word()?, word()?, word()?);
            (Placement::Untagged { msn, offset, invalidate }, Some(queue))
        };
        if queue > Some(QueueNumber::AtomicResponse as u32) {
            return Err(Cause::INVALID_QUEUE);
        }
        if rdmap >> 6 != VERSION {
            return Err(Cause::RDMAP_VERSION);
        }
        let opcode = Opcode::from_number(rdmap & 0xf)
            .filter(|opcode| opcode.queue().is_none() == is_tagged)
            .ok_or(Cause::UNEXPECTED_OPCODE)?;
        if queue != opcode.queue().map(|queue| queue as u32) {
            return Err(Cause::INVALID_QUEUE);
        }
        let header = Header { opcode, last: control & LAST != 0, placement };
        Ok(Self { header, payload: fields.rest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send_with(index: usize, byte: u8) -> Result<Header, Cause> {
        let mut bytes = [0; UNTAGGED_LEN];
        Header::whole(Opcode::Send, 1).emit(&mut bytes);
        bytes[index] = byte;
        Segment::parse(&bytes).map(|segment| segment.header)
    }

    #[test]
    fn each_bad_field_has_its_own_cause() {
        assert_eq!(send_with(0, 0x42), Err(Cause::UNTAGGED_VERSION));
        assert_eq!(send_with(0, 0xc0), Err(Cause::TAGGED_VERSION));
        assert_eq!(send_with(0, 0xc1), Err(Cause::UNEXPECTED_OPCODE));
        assert_eq!(send_with(1, 0x83), Err(Cause::RDMAP_VERSION));
        assert_eq!(send_with(1, 0x4c), Err(Cause::UNEXPECTED_OPCODE));
        assert_eq!(send_with(9, 1), Err(Cause::INVALID_QUEUE));
        assert_eq!(send_with(9, 4), Err(Cause::INVALID_QUEUE));
        assert_eq!(Segment::parse(&[0x41, 0x43, 0]), Err(Cause::STREAM_FAILED));
    }

    #[test]
    fn reserved_bits_are_ignored() {
        assert_eq!(send_with(0, 0x7d), Ok(Header::whole(Opcode::Send, 1)));
        assert_eq!(send_with(1, 0x73), Ok(Header::whole(Opcode::Send, 1)));
    }
}
