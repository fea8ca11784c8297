/// Why bytes are not the packet they were taken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// The bytes end inside the named part.
    #[error("the {0} is cut short")]
    Truncated(&'static str),
    /// The named field holds a value that the protocol does not allow.
    #[error("the {0} is {1:#x}, which is not valid")]
    Field(&'static str, u64),
}
