//! The node's whole firewall, in nftables and both of iptables' back ends, and what it would do to
//! a packet. Nothing is sent, and no rule is added.
//!
//! `read` brings every tool's rules into the one form of `rule`. `walk` takes one packet through
//! them, for `explain`. `digest` asks of all clients at once whether it matters where DNAT is done,
//! and `per_packet` which traffic the fast path may not take past them.

mod ahead;
mod bits;
mod bridged;
mod comparison;
mod digest;
mod evaluate;
mod listing;
mod outcome;
mod packet;
mod passage;
mod per_packet;
mod read;
mod rule;
mod set;
mod table;
#[cfg(test)]
pub mod tests;
mod view;
mod walk;

pub use self::ahead::RulesAhead;
pub use self::bridged::Bridged;
pub use self::digest::{Digest, LocalAddresses};
pub use self::packet::{Device, Dnat, Packet};
pub use self::read::{Ipsets, Part};
pub use self::table::{Firewall, Table};
pub use self::walk::Fate;
