//! Retrying a connection whose backend has failed it, and keeping new ones away from that backend.

pub mod answers;
pub mod attempts;
pub mod drain;
pub mod earlier;
pub mod health;
pub mod repick;
pub mod retry;
pub mod syn;
pub mod timing;
