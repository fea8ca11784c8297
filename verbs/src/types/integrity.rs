//! T10 protection information (DIF): eight bytes after each block that vouch for it.

use std::fmt;

use bitflags::bitflags;

/// Where blocks are followed by their protection information. It is checked where it comes from,
/// inserted where it is missing, and stripped where it is not wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// In the transfer, while memory holds bare data.
    Wire,
    /// In memory, while the transfer carries bare data.
    Memory,
    /// In both.
    Both,
}

bitflags! {
    /// The fields of the protection information.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct IntegrityFields: u8 {
        /// The block's CRC-16, with the polynomial 0x8bb7.
        const GUARD = 1 << 0;
        /// A number that is the same for every block.
        const APPLICATION_TAG = 1 << 1;
        /// A number that counts up from block to block.
        const REFERENCE_TAG = 1 << 2;
    }
}

/// How a fast registration protects its blocks. The region's addresses are those of the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Integrity {
    /// The bytes of data in a block: 512 or 4096.
    pub block_size: u32,
    /// Where the protection information is.
    pub protection: Protection,
    /// Every block's application tag.
    pub application_tag: u16,
    /// The first block's reference tag.
    pub reference_tag: u32,
    /// The fields that are checked.
    pub checked: IntegrityFields,
    /// Whether a block whose application tag is 0xffff goes unchecked, as an unwritten one does.
    pub escape: bool,
}

impl Integrity {
    /// The bytes of protection information after a block.
    pub const SIZE: u32 = 8;

    /// Blocks numbered from `reference_tag`, with application tag 0 and every field checked.
    pub fn new(block_size: u32, protection: Protection, reference_tag: u32) -> Self {
        let checked = IntegrityFields::all();
        Self { block_size, protection, application_tag: 0, reference_tag, checked, escape: false }
    }

    /// The bytes that a block takes in memory.
    pub fn memory_stride(&self) -> u64 {
        self.stride(self.protection != Protection::Wire)
    }

    /// The bytes that a block takes in the transfer.
    pub fn wire_stride(&self) -> u64 {
        self.stride(self.protection != Protection::Memory)
    }

    /// The transfer's length for the whole blocks in this much memory.
    pub fn wire_length(&self, memory_length: u64) -> u64 {
        memory_length
            .checked_div(self.memory_stride())
            .unwrap_or(0)
            .saturating_mul(self.wire_stride())
    }

    fn stride(&self, protected: bool) -> u64 {
        u64::from(self.block_size) + if protected { Self::SIZE.into() } else { 0 }
    }
}

/// The first block of a transfer whose protection information was wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// The one field that is reported: the first wrong one of guard, application and reference tag.
    pub field: IntegrityFields,
    /// Where the block starts in the region, counting data alone.
    pub offset: u64,
    /// The data's CRC, or the tag that the registration gave.
    pub expected: u32,
    /// What the protection information held.
    pub actual: u32,
}

impl Mismatch {
    /// For providers.
    pub fn new(field: IntegrityFields, offset: u64, expected: u32, actual: u32) -> Self {
        Self { field, offset, expected, actual }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { field, offset, expected, actual } = *self;
        let field = match field {
            IntegrityFields::GUARD => "guard",
            IntegrityFields::APPLICATION_TAG => "application tag",
            _ => "reference tag",
        };
        write!(f, "the block at offset {offset} has the {field} {actual:#x}, not {expected:#x}")
    }
}

impl std::error::Error for Mismatch {}
