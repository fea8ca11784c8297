//! The management datagram layer.
