//! The checker: explanations of what went wrong, and the search for what hardware hides.

mod buffers;
mod cause;
mod findings;
mod hooks;
mod leaks;
pub mod ledger;
mod refusals;
mod silence;
mod writes;

pub(crate) use cause::Cause;
pub(crate) use findings::Findings;
pub(crate) use hooks::{Hooks, MemoryHooks};
pub(crate) use silence::RnrWait;
