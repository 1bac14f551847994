//! Finding the Service that a connection is for, and picking its backend.

mod frontend;
mod latency;
mod pick;
pub mod session;

pub use frontend::{
    find_frontend, frontend_at, is_frontend_port, is_in_source_ranges, listed_or_range,
    may_be_frontend,
};
pub use pick::Pick;
