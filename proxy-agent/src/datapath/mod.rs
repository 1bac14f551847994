//! Everything that talks to the kernel: loading, pinning, attaching, and reading and writing maps.

mod options;
pub mod sys;
mod table;

pub use options::*;
pub use table::*;
