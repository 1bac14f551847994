//! Tests for the virtual machine of `cargo xtask test --vm`, whose kernels have SCTP and IPVS.

mod kernel;
mod node;

use anyhow::{Result, ensure};

/// These load modules, mount file systems and run a kubelet, which no other machine should suffer.
fn only_in_the_guest() -> Result<()> {
    let command_line = std::fs::read_to_string("/proc/cmdline")?;
    ensure!(
        command_line.contains("ebpf-proxy-guest"),
        "run this test with `cargo xtask test --vm`"
    );
    Ok(())
}
