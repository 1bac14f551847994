//! Finding the Service that a connection is for, and picking its backend.

mod connect;
mod detour;
mod frontend;
pub mod health;
pub mod loopback;
mod pick;
pub mod placed;
pub mod successor;

pub use connect::{Connection, connect};
pub use detour::Detour;
pub use frontend::{find_frontend, frontend_at, is_frontend_port, is_in_source_ranges};
pub use pick::Pick;
