//! Building the eBPF object and the agent.

use std::env;
use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{announce, cargo, run, target_dir, workspace};
use crate::{ebpf, setup};

pub fn ebpf() -> Result<PathBuf> {
    setup::ebpf_toolchain()?;
    announce("Building the eBPF object");
    run(&mut ebpf::cargo("build", workspace(), &target_dir()))?;
    Ok(ebpf::object(&target_dir()))
}

/// The binary that `PROXY_AGENT` names, or else a build in the profile `dev` or `release`.
pub fn agent(profile: &str) -> Result<PathBuf> {
    if let Some(path) = env::var_os("PROXY_AGENT") {
        return Ok(std::path::absolute(path)?);
    }
    setup::ebpf_toolchain()?;
    announce("Building proxy-agent");
    run(cargo().args(["build", "--package=proxy-agent", "--profile", profile]))?;
    Ok(target_dir()
        .join(if profile == "dev" { "debug" } else { profile })
        .join("proxy-agent"))
}
