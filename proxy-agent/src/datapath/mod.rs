//! Everything that talks to the kernel: loading, pinning, attaching, and reading and writing maps.

mod options;
mod programmer;
pub mod sys;
mod table;

pub use options::*;
pub use programmer::*;
pub use table::*;
