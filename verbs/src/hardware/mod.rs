//! The provider for hardware.
