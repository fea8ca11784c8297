//! The in-memory link.
