//! iWARP: siw's captures, the rules of the protocol, and peers that break them.

mod captures;
mod lossy;
mod rules;
mod script;
mod setup;
mod violations;
