//! What we put on a node. Each kind is a [`Resource`], which the [`Reconciler`] keeps in place.

mod adoption;
pub mod attachments;
pub mod cleanup;
pub mod health_ports;
mod hooks;
mod node;
pub mod on_link;
mod policy_engines;
pub mod preflight;
pub mod programmer;
mod reconciler;
pub mod reservations;
mod rules;
mod socket_hooks;

pub use reconciler::{Cause, Outcome, Reconciler, Resource, retry};
