//! Protection domains and address handles.

use std::sync::Arc;

use super::{Device, debug_as};
use crate::{AddressVector, AhHandle, PdHandle, Result, Verbs};

/// A protection domain: its queue pairs reach only its regions.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Domain>);

struct Domain {
    device: Device,
    handle: PdHandle,
}

debug_as!(ProtectionDomain, handle);

impl Device {
    /// Allocates a protection domain.
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        let handle = self.verbs().alloc_pd()?;
        Ok(ProtectionDomain(Arc::new(Domain { device: self.clone(), handle })))
    }
}

impl ProtectionDomain {
    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its name for [`Device::verbs`].
    pub fn handle(&self) -> PdHandle {
        self.0.handle
    }

    /// Creates an address handle for datagrams.
    pub fn create_ah(&self, address: &AddressVector) -> Result<AddressHandle> {
        let handle = self.verbs().create_ah(self.handle(), address)?;
        Ok(AddressHandle(Arc::new(Address { pd: self.clone(), handle })))
    }

    pub(super) fn verbs(&self) -> &dyn Verbs {
        self.device().verbs().as_ref()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        let _ = self.device.verbs().dealloc_pd(self.handle);
    }
}

/// The way to the receivers of datagrams.
#[derive(Clone)]
pub struct AddressHandle(Arc<Address>);

struct Address {
    pd: ProtectionDomain,
    handle: AhHandle,
}

debug_as!(AddressHandle, handle);

impl AddressHandle {
    /// Its name for [`Device::verbs`].
    pub fn handle(&self) -> AhHandle {
        self.0.handle
    }

    pub(super) fn device(&self) -> &Device {
        self.0.pd.device()
    }
}

impl Drop for Address {
    fn drop(&mut self) {
        let _ = self.pd.verbs().destroy_ah(self.handle);
    }
}
