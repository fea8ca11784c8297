//! The management datagram layer, on QP1.

mod hook;
mod layer;
mod management;

pub(crate) mod steering;
mod traps;
mod types;

pub(crate) use layer::{AgentId, Layer};
pub(crate) use management::{Facts, Management};
pub use softrnic_wire::mad::{Mad, Notice, class, method, status};
pub use traps::PORT_UP;
pub(crate) use types::Outgoing;
pub use types::{AgentEvent, Patience, Received, Registration};
