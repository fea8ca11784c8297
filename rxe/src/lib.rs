//! The device of softrnic.
//!
//! Programs use it through the `softrnic` crate; this one has no stable interface of its own.

#![doc(hidden)]

mod cm;
pub mod config;
mod iwarp;
pub mod mad;
pub mod profile;

use std::sync::Arc;

pub use config::Config;
use softrnic_verbs::{Error, Result, Verbs};

/// A running device. Clones share it; it stops when the last clone and context are dropped.
#[derive(Clone)]
pub struct Device(());

impl Device {
    /// Starts a device.
    pub fn open(_config: &Config) -> Result<Self> {
        Err(Error::unsupported("anything yet"))
    }

    /// Opens another context.
    pub fn context(&self) -> Result<Arc<dyn Verbs>> {
        Err(Error::unsupported("anything yet"))
    }

    /// Whether this is a forked child's copy, which carries no traffic.
    pub fn is_inherited(&self) -> bool {
        false
    }

    /// Reports a refusal made by the C interface to the checker.
    pub fn report_refusal(&self, _verb: &'static str, _error: &Error) {}
}
