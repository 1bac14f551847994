//! The flow table: finding a packet's leg, and a flow's life from its first packet to its expiry.

mod expiry;
mod filter;
mod inherit;
mod table;
mod track;

pub use expiry::adopt;
pub use filter::{find_rare_leg, may_have_leg};
pub use inherit::is_reserved;
pub use table::{Admission, add_leg, admit, end, insert, remove_leg};
pub use track::{find, follow};
