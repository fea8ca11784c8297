//! Memory on the device.

use std::sync::Arc;

use super::{Device, debug_as};
use crate::{DmHandle, Result};

/// A piece of the device's own memory.
#[derive(Clone)]
pub struct DeviceMemory(Arc<Allocation>);

struct Allocation {
    device: Device,
    handle: DmHandle,
    size: usize,
}

debug_as!(DeviceMemory, handle);

impl Device {
    /// Allocates `size` bytes of device memory.
    pub fn alloc_memory(&self, size: usize) -> Result<DeviceMemory> {
        let handle = self.verbs().alloc_dm(size)?;
        Ok(DeviceMemory(Arc::new(Allocation { device: self.clone(), handle, size })))
    }
}

impl DeviceMemory {
    /// Its name for [`Device::verbs`].
    pub fn handle(&self) -> DmHandle {
        self.0.handle
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Fills `data` from the bytes at `offset`.
    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        self.device().verbs().read_dm(self.handle(), offset as u64, data)
    }

    /// Copies `data` to the bytes at `offset`.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.device().verbs().write_dm(self.handle(), offset as u64, data)
    }

    pub(super) fn device(&self) -> &Device {
        &self.0.device
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _ = self.device.verbs().free_dm(self.handle);
    }
}
