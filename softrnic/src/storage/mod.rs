//! Storage-style transfers: large, scattered, perhaps protected, and many at once.
//!
//! A [`TransferQueue`] turns each transfer into the chain of requests that its device and
//! transport need. [`max_depth`] says how many transfers a queue can hold, counting those chains.
//!
//! ```
//! use softrnic::QpOptions;
//! use softrnic::storage::{Transfer, TransferQueue, Workload, max_depth};
//!
//! let device = softrnic::open("softrnic0")?;
//! let workload = Workload::new(1 << 20, 256);
//! let depth = max_depth(&device, &workload)?.min(128);
//!
//! let pd = device.alloc_pd()?;
//! let mut queue = TransferQueue::new(&pd, &workload, depth, &QpOptions::default())?;
//! let peer = pd.create_qp(&QpOptions::default())?;
//! queue.qp().pair_with(&peer)?;
//!
//! let (cache, theirs) = (pd.region(1 << 20)?, pd.region_from(&[7; 1 << 20])?);
//! let pages: Vec<_> = (0..256).rev().map(|n| cache.slice(n * 4096..(n + 1) * 4096)).collect();
//! queue.start(1, Transfer::read(pages, theirs.remote(0)))?;
//! queue.wait(std::time::Duration::from_secs(30))?.ok()?;
//! assert_eq!(cache.to_vec()?, [7; 1 << 20]);
//! # Ok::<(), softrnic::Error>(())
//! ```

mod chain;
mod depth;
mod queue;

pub use chain::Transfer;
pub use depth::{Workload, max_depth};
pub use queue::{Finished, TransferQueue};
