//! Rewriting a packet as its NAT entry says, and sending it on.

pub mod drain;
pub mod fast_path;
pub mod fragment;
pub mod masquerade;
pub mod probe;
pub mod redirect;
pub mod reject;
pub mod retry;
pub mod rewrite;
pub mod second_pass;
pub mod translate;

pub use redirect::{DROP, NEXT};
