//! `cargo xtask lint`.

use anyhow::Result;

use crate::shell::{self, announce, cargo, target_dir, workspace};
use crate::{ebpf, setup};

pub fn run() -> Result<()> {
    const NO_WARNINGS: [&str; 2] = ["--", "--deny=warnings"];
    setup::ebpf_toolchain()?;
    announce("Checking the formatting");
    shell::run(cargo().args(["fmt", "--all", "--check"]))?;
    announce("Checking the dependencies' licences and sources");
    setup::cargo_deny()?;
    shell::run(cargo().args([
        "deny",
        "--workspace",
        "check",
        "licenses",
        "bans",
        "sources",
    ]))?;
    announce("Running clippy");
    shell::run(
        cargo()
            .args(["clippy", "--workspace", "--all-targets"])
            .args(NO_WARNINGS),
    )?;
    announce("Running clippy on the eBPF programs");
    shell::run(
        ebpf::cargo("clippy", workspace(), &target_dir())
            .arg("--features=bench-programs")
            .args(NO_WARNINGS),
    )
}
