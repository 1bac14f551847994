//! Rewriting a packet as its flow says, and sending it on.

pub mod fragment;

pub mod redirect;
pub mod reject;

pub mod rewrite;

pub mod translate;

pub use redirect::{DROP, NEXT};
