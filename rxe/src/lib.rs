//! The device of softrnic.
//!
//! Programs use it through the `softrnic` crate; this one has no stable interface of its own.

#![doc(hidden)]

mod check;
mod cm;
pub mod config;
mod context;
mod core;
mod device;
mod driver;
mod engine;
mod inject;
mod iwarp;
pub mod mad;
mod memory;
pub mod profile;
mod qp;
pub mod qp1;
mod queues;
mod roce;
pub mod sim;
pub mod stat;

pub use check::ledger;
pub use config::Config;
pub use device::Device;

pub use crate::core::Counters;
