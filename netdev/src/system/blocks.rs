//! A set of blocks of QP numbers in shared memory.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::mapping::Mapping;
use crate::BLOCK_SIZE;

/// How many blocks there are, counting the two that are never claimed.
pub(super) const BLOCKS: u16 = ((1 << 24) / BLOCK_SIZE) as u16;

/// One bit for each block.
pub(super) struct BlockSet<'a>(&'a [AtomicU64]);

impl<'a> BlockSet<'a> {
    pub(super) const LEN: usize = BLOCKS as usize / 8;

    pub(super) fn at(memory: &'a Mapping, offset: usize) -> Self {
        Self(memory.longs(offset, Self::LEN / 8))
    }

    pub(super) fn contains(&self, block: u16) -> bool {
        self.0.get(usize::from(block / 64)).is_some_and(|word| word.load(SeqCst) & bit(block) != 0)
    }

    pub(super) fn set(&self, block: u16, is_member: bool) {
        match self.0.get(usize::from(block / 64)) {
            Some(word) if is_member => word.fetch_or(bit(block), SeqCst),
            Some(word) => word.fetch_and(!bit(block), SeqCst),
            None => 0,
        };
    }

    /// Makes `blocks` the members. One that stays is never missing in between.
    pub(super) fn assign(&self, blocks: &[u16]) {
        for (index, word) in (0..).zip(self.0) {
            let members = blocks.iter().filter(|&block| block / 64 == index);
            word.store(members.fold(0, |bits, &block| bits | bit(block)), SeqCst);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = u16> + use<'a> {
        let words = (0..).zip(self.0).map(|(index, word)| (index * 64, word.load(SeqCst)));
        words.filter(|&(_, bits)| bits != 0).flat_map(|(first, bits)| {
            (first..first + 64).filter(move |&block| bits & bit(block) != 0)
        })
    }
}

fn bit(block: u16) -> u64 {
    1 << (block % 64)
}
