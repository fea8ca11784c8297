//! What the benchmarks share.

/// The sizes of a small message and of a full packet at the two usual path MTUs.
pub const PAYLOAD_LENS: [usize; 3] = [64, 1024, 4096];
