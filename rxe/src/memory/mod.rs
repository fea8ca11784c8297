//! Registered memory: who may touch what, and the touching itself.

pub(crate) mod access;
mod buffer;
mod denial;
mod device_memory;
mod integrity;
mod keys;
mod regions;
mod windows;

pub(crate) use buffer::{Sges, total_length};
pub(crate) use denial::Denial;
pub(crate) use device_memory::DeviceMemory;
pub(crate) use keys::{Accessor, Keys};
pub(crate) use regions::check_registration;
