//! InfiniBand's transport headers, as RoCEv2 carries them in UDP.

mod bth;
mod extensions;
mod headers;
mod opcode;

pub use bth::{BTH_LEN, Bth, DEFAULT_PKEY};
pub use extensions::{Aeth, AtomicEth, Deth, Feth, Nak, Reth, Syndrome, rnr_delay};
pub use headers::Headers;
pub use opcode::{Extra, Opcode, Operation, Position, Service};
