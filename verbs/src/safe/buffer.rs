//! Memory that a device may write at any time.

use std::alloc::{Layout, alloc_zeroed};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use crate::{Error, Result};

const WORD: usize = size_of::<u64>();

/// Zeroed bytes, reached only as whole atomic words: racing atomics of mixed sizes are undefined.
pub(super) struct Buffer(Box<[AtomicU64]>);

impl Buffer {
    pub(super) fn new(length: usize) -> Result<Self> {
        let refusal = || Error::new(libc::ENOMEM, format!("cannot allocate {length} bytes"));
        let words = length.div_ceil(WORD).max(1);
        let layout = Layout::array::<AtomicU64>(words).map_err(|_| refusal())?;
        // SAFETY: the layout has at least one word.
        let start = unsafe { alloc_zeroed(layout) }.cast::<AtomicU64>();
        if start.is_null() {
            return Err(refusal());
        }
        // SAFETY: the global allocator gave this slice's layout, and zero is a valid word.
        Ok(Self(unsafe { Box::from_raw(std::ptr::slice_from_raw_parts_mut(start, words)) }))
    }

    pub(super) fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    /// The word that holds the byte at `offset`.
    pub(super) fn word(&self, offset: usize) -> &AtomicU64 {
        &self.0[offset / WORD]
    }

    /// The caller has checked the bounds.
    pub(super) fn read(&self, offset: usize, data: &mut [u8]) {
        let (head, rest) = data.split_at_mut(head_length(offset, data.len()));
        let body_offset = offset + head.len();
        let (body, tail) = rest.as_chunks_mut::<WORD>();
        self.read_part(offset, head);
        for (bytes, word) in body.iter_mut().zip(&self.0[body_offset / WORD..]) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        self.read_part(body_offset + body.len() * WORD, tail);
        fence(Acquire);
    }

    /// The caller has checked the bounds.
    pub(super) fn write(&self, offset: usize, data: &[u8]) {
        let (head, rest) = data.split_at(head_length(offset, data.len()));
        let body_offset = offset + head.len();
        let (body, tail) = rest.as_chunks::<WORD>();
        fence(Release);
        self.write_part(offset, head);
        for (bytes, word) in body.iter().zip(&self.0[body_offset / WORD..]) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        self.write_part(body_offset + body.len() * WORD, tail);
    }

    fn read_part(&self, offset: usize, part: &mut [u8]) {
        if !part.is_empty() {
            let bytes = self.word(offset).load(Relaxed).to_ne_bytes();
            part.copy_from_slice(&bytes[offset % WORD..][..part.len()]);
        }
    }

    /// Keeps what the device writes to the word's other bytes meanwhile.
    fn write_part(&self, offset: usize, part: &[u8]) {
        if !part.is_empty() {
            let _ = self.word(offset).fetch_update(Relaxed, Relaxed, |word| {
                let mut bytes = word.to_ne_bytes();
                bytes[offset % WORD..][..part.len()].copy_from_slice(part);
                Some(u64::from_ne_bytes(bytes))
            });
        }
    }
}

/// How many of `length` bytes at `offset` come before the first word boundary.
fn head_length(offset: usize, length: usize) -> usize {
    (offset.next_multiple_of(WORD) - offset).min(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_touch_exactly_their_bytes_at_every_alignment() {
        for offset in 0..=27 {
            for length in 0..=27 - offset {
                let buffer = Buffer::new(27).unwrap();
                let data: Vec<u8> = (1..=length as u8).collect();
                let mut expected = [0xee; 27];
                buffer.write(0, &expected);
                buffer.write(offset, &data);
                expected[offset..][..length].copy_from_slice(&data);

                let (mut all, mut part) = ([0; 27], vec![0; length]);
                buffer.read(0, &mut all);
                buffer.read(offset, &mut part);
                assert_eq!((all, part), (expected, data));
            }
        }
    }

    #[test]
    fn an_impossible_length_is_an_error() {
        assert_eq!(Buffer::new(usize::MAX).err().unwrap().errno(), libc::ENOMEM);
    }
}
