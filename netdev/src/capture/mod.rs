//! Records what crosses a link.
