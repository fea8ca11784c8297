//! The connection manager, without I/O or a clock.
//!
//! [`Identifiers`] holds what every transport shares: channels, events, addresses, ports and
//! backlogs. What goes over the network is left to a [`Connector`].

mod attempts;
mod calls;
mod connector;
mod events;
mod ids;
mod ports;
mod roce;

pub(crate) use calls::check_private_data;
pub(crate) use connector::Connector;
pub(crate) use ids::{Identifier, Identifiers, Phase, Unwanted, failure, gid_index};
pub(crate) use roce::{Connections, Roce};
