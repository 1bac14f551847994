//! Tests for the virtual machine of `cargo xtask test --vm`, whose kernels have SCTP and IPVS.

mod ipvs;
mod kernel;

use anyhow::{Result, ensure};

/// These load modules, which no other machine should suffer.
fn only_in_the_guest() -> Result<()> {
    let command_line = std::fs::read_to_string("/proc/cmdline")?;
    ensure!(
        command_line.contains("ebpf-proxy-guest"),
        "run this test with `cargo xtask test --vm`"
    );
    Ok(())
}
