//! The flow table: finding a packet's NAT entry, and a flow's life from its first packet to its expiry.

mod admit;
mod clash;
mod expiry;
pub mod failover;
mod filter;
mod find;
mod inherit;
mod loopback;
mod open;
mod slots;
mod stray;
mod table;
mod tcp;
mod track;

pub use expiry::start_sweeper;
pub use filter::may_have_entry;
pub use find::find_entry;
pub use inherit::{adopt, inherit_by_entry, is_inheriting};
pub use loopback::{may_have_turned_local, was_opened_on_egress};
pub use open::{Opening, may_matter, may_open, open};
pub use stray::{is_served_here, is_stray, may_have_moved};
pub use table::{end, end_by_key, learn_outside};
pub use track::{
    Tracking, drain, hear_of_reply, is_tracked, renew_reply_entry, track, track_in_entry,
};
