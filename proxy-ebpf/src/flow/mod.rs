//! The flow table: finding a packet's flow, following its state, and its expiry.

pub mod admit;
pub mod cell;
pub mod count;
pub mod departure;
mod expiry;
pub mod filter;
pub mod index;
pub mod inherit;
pub mod legs;
mod old;
pub mod sender;
pub mod table;
mod tcp;
pub mod track;

pub use expiry::start_sweeper;
pub use filter::{is_inheriting, may_have_entry};
pub use inherit::{adopt, inherit_by_packet};
pub use table::{end, of_packet};
