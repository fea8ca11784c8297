//! The rules of `--fault`, and packet faults around any link.

mod grammar;
mod held;
mod injector;
mod link;
mod names;
mod packet;
mod rule;

pub use grammar::RuleError;
pub use injector::{Fate, Injector, Way};
pub use link::wrap;
pub use names::VERBS;
pub use rule::{Action, Carrier, Event, Nth, PacketRule, Rule, Trigger, WorkQueue};
