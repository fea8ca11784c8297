//! What a device's checker has found.

/// A mistake that a program made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of mistake, such as `"send-queue-full"`. Names are added, but never changed.
    pub cause: &'static str,
    /// The numbers and the fix, in words that may change.
    pub explanation: String,
}

impl Finding {
    /// For providers.
    pub fn new(cause: &'static str, explanation: String) -> Self {
        Self { cause, explanation }
    }
}
