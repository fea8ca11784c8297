//! The parts of regions that requests name.

use std::ops::{Bound, RangeBounds};

use super::{Device, Region};
use crate::{Error, Key, Result, Sge};

/// Bytes of a region, which it keeps alive.
#[derive(Clone, Debug)]
pub struct Slice {
    pub(super) region: Region,
    pub(super) address: u64,
    pub(super) length: usize,
    pub(super) key: Key,
}

impl Slice {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Part of it, by offsets from its start. It is the device that checks the bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.length,
        };
        let address = self.address.wrapping_add(start as u64);
        Self { address, length: end.saturating_sub(start), ..self.clone() }
    }

    /// The same bytes under another key, to test what a wrong one does.
    pub fn with_key(self, key: Key) -> Self {
        Self { key, ..self }
    }

    /// Its entry for [`Device::verbs`].
    pub fn sge(&self) -> Result<Sge> {
        let length = u32::try_from(self.length).map_err(|_| {
            Error::invalid(format!("a slice has {} bytes; the most is {}", self.length, u32::MAX))
        })?;
        Ok(Sge { address: self.address, length, lkey: self.key })
    }
}

/// A scatter/gather list: made from a `&Region`, a `Slice`, or an array or vector of slices.
#[derive(Clone, Debug, Default)]
pub struct Slices(pub(super) Vec<Slice>);

impl Slices {
    /// The slices, in order.
    pub fn as_slice(&self) -> &[Slice] {
        &self.0
    }

    /// The bytes in all of them.
    pub fn total_len(&self) -> usize {
        self.0.iter().fold(0, |sum, slice| sum.saturating_add(slice.length))
    }

    pub(super) fn entries(&self, user: &Device) -> Result<Vec<Sge>> {
        let entry = |slice: &Slice| {
            user.check_owns("region", slice.region.device())?;
            slice.sge()
        };
        self.0.iter().map(entry).collect()
    }
}

impl From<&Region> for Slices {
    fn from(region: &Region) -> Self {
        region.slice(..).into()
    }
}

impl From<Slice> for Slices {
    fn from(slice: Slice) -> Self {
        Self(vec![slice])
    }
}

impl<const N: usize> From<[Slice; N]> for Slices {
    fn from(slices: [Slice; N]) -> Self {
        Self(slices.into())
    }
}

impl From<Vec<Slice>> for Slices {
    fn from(slices: Vec<Slice>) -> Self {
        Self(slices)
    }
}
