//! The atomic operations of RFC 7306.

use super::Tagged;
use super::fields::{Fields, join};
use crate::Malformed;

const FETCH_ADD: u32 = 0;
const COMPARE_SWAP: u32 = 2;

/// What is done to the word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// No carry leaves a bit that is set in `boundaries`, so the word can hold several counters.
    FetchAdd { add: u64, boundaries: u64 },
    /// Compares and replaces only the bits that are set in the respective mask.
    CompareSwap { compare: u64, compare_mask: u64, swap: u64, swap_mask: u64 },
}

impl AtomicOp {
    /// What becomes of a word that holds `original`.
    pub fn apply(self, original: u64) -> u64 {
        match self {
            Self::FetchAdd { add, boundaries } => {
                (original & !boundaries).wrapping_add(add & !boundaries)
                    ^ ((original ^ add) & boundaries)
            }
            Self::CompareSwap { compare, compare_mask, swap, swap_mask } => {
                if (original ^ compare) & compare_mask == 0 {
                    original & !swap_mask | swap & swap_mask
                } else {
                    original
                }
            }
        }
    }
}

/// The body of an Atomic Request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicRequest {
    /// The requester's own number, which the response repeats.
    pub id: u32,
    pub target: Tagged,
    pub op: AtomicOp,
}

impl AtomicRequest {
    pub const LEN: usize = 52;

    /// Reads the request that `bytes` starts with.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut fields = Fields::new(bytes, "Atomic Request");
        let (code, id, target) = (fields.u32()? & 0xf, fields.u32()?, fields.tagged()?);
        let (data, mask) = (fields.u64()?, fields.u64()?);
        let (compare, compare_mask) = (fields.u64()?, fields.u64()?);
        let op = match code {
            FETCH_ADD => AtomicOp::FetchAdd { add: data, boundaries: mask },
            COMPARE_SWAP => {
                AtomicOp::CompareSwap { compare, compare_mask, swap: data, swap_mask: mask }
            }
            _ => return Err(Malformed::Field("atomic opcode", code.into())),
        };
        Ok(Self { id, target, op })
    }

    /// The request as it is sent.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let (code, operands) = match self.op {
            AtomicOp::FetchAdd { add, boundaries } => (FETCH_ADD, [add, boundaries, 0, u64::MAX]),
            AtomicOp::CompareSwap { compare, compare_mask, swap, swap_mask } => {
                (COMPARE_SWAP, [swap, swap_mask, compare, compare_mask])
            }
        };
        join(&[
            &code.to_be_bytes(),
            &self.id.to_be_bytes(),
            &self.target.to_bytes(),
            operands.map(u64::to_be_bytes).as_flattened(),
        ])
    }
}

/// The body of an Atomic Response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicResponse {
    pub id: u32,
    pub original: u64,
}

impl AtomicResponse {
    pub const LEN: usize = 12;

    /// Reads the response that `bytes` starts with.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut fields = Fields::new(bytes, "Atomic Response");
        Ok(Self { id: fields.u32()?, original: fields.u64()? })
    }

    /// The response as it is sent.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        join(&[&self.id.to_be_bytes(), &self.original.to_be_bytes()])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_masked_add_is_an_adder_that_drops_carries(word: u64, add: u64, boundaries: u64) {
            let (mut sum, mut carry) = (0, 0);
            for bit in 0..64 {
                let column = carry + (word >> bit & 1) + (add >> bit & 1);
                sum |= (column & 1) << bit;
                carry = column >> 1 & !(boundaries >> bit);
            }
            prop_assert_eq!(AtomicOp::FetchAdd { add, boundaries }.apply(word), sum);
        }
    }

    #[test]
    fn a_masked_swap_touches_only_its_bits() {
        let op = AtomicOp::CompareSwap {
            compare: 0xff34,
            compare_mask: 0x00ff,
            swap: 0xabcd,
            swap_mask: 0xf000,
        };
        assert_eq!(op.apply(0x1234), 0xa234);
        assert_eq!(op.apply(0x1235), 0x1235);
        let request = AtomicRequest { id: 7, target: Tagged::default().plus(8), op };
        assert_eq!(AtomicRequest::parse(&request.to_bytes()), Ok(request));
    }
}
