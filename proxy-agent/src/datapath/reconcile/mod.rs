//! What we put on a node. Each kind is a [`Resource`], which the [`Reconciler`] keeps in place.

mod adoption;
pub mod attachments;
pub mod cleanup;
pub mod detach;
mod drains;
pub mod failover;
mod fast_path;
pub mod follow;
pub mod growth;
pub mod health_ports;
mod hooks;
mod liberal_conntrack;
mod node;
pub mod on_link;
mod policy_engines;
pub mod preflight;
pub mod programmer;
mod reconciler;
mod rules;
pub mod second_pass;
mod skipped_veths;
mod socket_hooks;
pub mod sysctl_notes;
pub mod tunnel;
mod writer;

pub use reconciler::{Cause, Outcome, Reconciler, Resource, retry};
