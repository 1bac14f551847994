//! What earlier releases offered and stored.

mod offers;
#[path = "../../released/snapshot.rs"]
mod snapshot;
mod upgrade;
