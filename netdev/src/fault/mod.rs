//! Packet faults around any link.
