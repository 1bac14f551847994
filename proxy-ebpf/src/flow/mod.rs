//! The flow table: finding a packet's NAT entry, and a flow's life from its first packet to its expiry.

mod admit;
mod clash;
mod expiry;
mod filter;
mod inherit;
mod open;
mod stray;
mod table;
mod tcp;
mod track;

pub use filter::may_have_entry;
pub use inherit::{adopt, find_entry};
pub use open::{Opening, may_matter, may_open, open};
pub use stray::{is_served_here, is_stray};
pub use table::learn_outside;
pub use track::{track, track_in_entry};
