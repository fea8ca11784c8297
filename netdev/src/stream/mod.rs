//! Byte streams for iWARP.
