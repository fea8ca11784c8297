//! A queue of packets in shared memory, with one writer and one reader.
//!
//! Each end keeps its own position privately and checks whatever it reads from the other, so no
//! contents of the memory can make it panic, loop or reach outside the ring.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use crate::system::blocks::BlockSet;
use crate::system::mapping::Mapping;

/// The longest packet.
pub(crate) const MAX_PACKET: usize = 16 << 10;
const MIN_CAPACITY: usize = 4 * MAX_PACKET;
const MAX_CAPACITY: usize = 16 << 20;

// The header. Fields that different ends write are in different cache lines.
const WRITTEN: usize = 0;
const READ: usize = 128;
const WATCHED: usize = 256;
const READER_BLOCKS: usize = 512;
const RECORDS: usize = 4096;

const RECORD_ALIGN: usize = 64;
/// A length and a tag, padded so that the payload of a plain IPv4 packet starts a cache line.
const RECORD_HEADER: usize = 24;
/// In place of a record's header: the next record is at the start of the ring.
const WRAP: u64 = u64::MAX;

fn record_len(packet_len: usize) -> usize {
    (RECORD_HEADER + packet_len).next_multiple_of(RECORD_ALIGN)
}

/// The writing end. Positions count bytes since the ring was made.
pub(super) struct Writer {
    memory: Mapping,
    capacity: usize,
    written: u64,
    /// The reader's position when it was last looked at.
    read: u64,
}

impl Writer {
    /// A ring of `capacity` bytes, a power of two, and the descriptor for its reader.
    pub(super) fn create(capacity: usize) -> io::Result<(Self, OwnedFd)> {
        let (memory, file) = Mapping::create("softrnic-ring", RECORDS + capacity)?;
        // The reader may be asleep, and cannot say so before it has the ring.
        memory.word(WATCHED).store(1, Relaxed);
        Ok((Self { memory, capacity, written: 0, read: 0 }, file))
    }

    /// The blocks of QP numbers that the reader says it holds.
    pub(super) fn reader_blocks(&self) -> BlockSet<'_> {
        BlockSet::at(&self.memory, READER_BLOCKS)
    }

    /// Changes whenever the reader is seen to make progress.
    pub(super) fn progress(&self) -> u64 {
        self.read
    }

    fn offset(&self, position: u64) -> usize {
        position as usize & (self.capacity - 1)
    }

    /// Where the next record starts, since none straddles the end of the ring.
    fn start(&self, len: usize) -> u64 {
        let left = self.capacity - self.offset(self.written);
        self.written + if record_len(len) > left { left as u64 } else { 0 }
    }

    pub(super) fn has_room(&mut self, len: usize) -> bool {
        let end = self.start(len) + record_len(len) as u64;
        if end - self.read > self.capacity as u64 {
            self.read = self.memory.long(READ).load(Acquire).clamp(self.read, self.written);
        }
        end - self.read <= self.capacity as u64
    }

    /// The place of the next packet, for which there must be room.
    pub(super) fn slot(&mut self, len: usize) -> &mut [u8] {
        self.memory.bytes(RECORDS + self.offset(self.start(len)) + RECORD_HEADER, len)
    }

    /// Shows the reader the packet in the slot of that length.
    pub(super) fn commit(&mut self, len: usize, tag: u32) {
        let start = self.start(len);
        if start != self.written {
            self.memory.long(RECORDS + self.offset(self.written)).store(WRAP, Relaxed);
        }
        let header = u64::from(tag) << 32 | len as u64;
        self.memory.long(RECORDS + self.offset(start)).store(header, Relaxed);
        self.written = start + record_len(len) as u64;
        self.memory.long(WRITTEN).store(self.written, Release);
    }

    /// Overwrites the start of one of the cache lines, which is where every field is.
    pub(super) fn scribble(&self, line: usize, value: u64) {
        self.memory.long(line * RECORD_ALIGN % self.memory.len()).store(value, Relaxed);
    }

    /// Whether the reader must be woken for what was committed. True once for each sleep.
    pub(super) fn take_watcher(&self) -> bool {
        // With the fence in `watch`: either the reader sees the packets or this sees the flag.
        fence(SeqCst);
        let watched = self.memory.word(WATCHED);
        watched.load(Relaxed) != 0 && watched.swap(0, Relaxed) != 0
    }
}

/// The writer broke the ring's rules.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Corrupt;

/// The reading end.
pub(super) struct Reader {
    memory: Mapping,
    capacity: usize,
    read: u64,
}

impl Reader {
    pub(super) fn adopt(file: impl AsFd) -> io::Result<Self> {
        let memory = Mapping::adopt(file, |len| {
            let capacity = len.saturating_sub(RECORDS);
            capacity.is_power_of_two() && (MIN_CAPACITY..=MAX_CAPACITY).contains(&capacity)
        })?;
        Ok(Self { capacity: memory.len() - RECORDS, memory, read: 0 })
    }

    /// Tells the writer which blocks of QP numbers this ring serves.
    pub(super) fn announce(&self, blocks: &[u16]) {
        BlockSet::at(&self.memory, READER_BLOCKS).assign(blocks);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.memory.long(WRITTEN).load(Acquire) == self.read
    }

    /// Says whether the writer must wake this end, and returns true if packets wait.
    pub(super) fn watch(&self, watched: bool) -> bool {
        self.memory.word(WATCHED).store(watched.into(), Relaxed);
        fence(SeqCst);
        !self.is_empty()
    }

    /// Hands over up to `limit` packets with their tags, and returns how many.
    pub(super) fn read(
        &mut self,
        limit: usize,
        mut deliver: impl FnMut(&[u8], u32),
    ) -> Result<usize, Corrupt> {
        let mut waiting = self.memory.long(WRITTEN).load(Acquire).wrapping_sub(self.read);
        if waiting > self.capacity as u64 {
            return Err(Corrupt);
        }
        let mut count = 0;
        while waiting > 0 && count < limit {
            let offset = self.read as usize & (self.capacity - 1);
            let left = self.capacity - offset;
            let header = self.memory.long(RECORDS + offset).load(Relaxed);
            let len = header as u32 as usize;
            let step = match header {
                WRAP => left,
                _ if len <= MAX_PACKET && record_len(len) <= left => record_len(len),
                _ => return Err(Corrupt),
            };
            waiting = waiting.checked_sub(step as u64).ok_or(Corrupt)?;
            if header != WRAP {
                let packet = self.memory.bytes(RECORDS + offset + RECORD_HEADER, len);
                deliver(packet, (header >> 32) as u32);
                count += 1;
            }
            self.read += step as u64;
            self.memory.long(READ).store(self.read, Release);
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn ring() -> (Writer, Reader) {
        let (writer, file) = Writer::create(MIN_CAPACITY).unwrap();
        (writer, Reader::adopt(file).unwrap())
    }

    #[test]
    fn only_sealed_memory_of_a_valid_size_is_adopted() {
        let unsealed = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&unsealed, (RECORDS + MIN_CAPACITY) as u64).unwrap();
        assert!(Reader::adopt(unsealed).is_err());
        for len in [1, RECORDS, RECORDS + MIN_CAPACITY + 64, RECORDS + 2 * MAX_CAPACITY] {
            assert!(Reader::adopt(Mapping::create("test", len).unwrap().1).is_err(), "{len}");
        }
    }

    #[test]
    fn a_sleeping_reader_is_woken_once() {
        let (mut writer, reader) = ring();
        assert!(!reader.watch(true));
        writer.commit(1, 0);
        assert!(writer.take_watcher());
        assert!(!writer.take_watcher());
        assert!(reader.watch(false));
        assert!(!writer.take_watcher());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn packets_come_out_as_they_went_in(
            steps in prop::collection::vec((0..=MAX_PACKET, 0..3usize), 0..200),
        ) {
            let (mut writer, mut reader) = ring();
            let mut expected = VecDeque::new();
            for (tag, (len, reads)) in (0..).zip(steps) {
                if writer.has_room(len) {
                    writer.slot(len).fill(tag as u8);
                    writer.commit(len, tag);
                    expected.push_back((vec![tag as u8; len], tag));
                } else {
                    prop_assert!(!expected.is_empty());
                }
                let due = reads.min(expected.len());
                let count = reader.read(reads, |packet, tag| {
                    assert_eq!(expected.pop_front(), Some((packet.to_vec(), tag)));
                });
                prop_assert_eq!(count, Ok(due));
            }
        }
    }
}
