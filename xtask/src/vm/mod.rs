//! Debian's kernels in QEMU.

mod machine;
mod packages;
mod test;

pub use machine::{Machine, quoted};
pub use packages::unpacked;
pub use test::test;
