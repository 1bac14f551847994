//! Rewriting a packet as its NAT entry says, and sending it on.

pub mod dummy_gateway;
pub mod express;
pub mod fragment;
pub mod masquerade;
pub mod redirect;
pub mod reject;
mod rewrite;
pub mod translate;

pub use redirect::{DROP, NEXT};
