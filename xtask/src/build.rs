//! Building the eBPF object and the agent.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use proxy_lab::output;
use serde_json::Value;

use crate::architecture::Architecture;
use crate::shell::{announce, cargo, run, target_dir, workspace};
use crate::{ebpf, setup};

pub fn ebpf() -> Result<PathBuf> {
    setup::ebpf_toolchain()?;
    announce("Building the eBPF object");
    run(&mut ebpf::cargo("build", workspace(), &target_dir()))?;
    Ok(ebpf::object(&target_dir()))
}

/// The binary that `PROXY_AGENT` names.
pub fn chosen_agent() -> Option<Result<PathBuf>> {
    env::var_os("PROXY_AGENT").map(|path| Ok(std::path::absolute(path)?))
}

/// The chosen agent, or else a build in the profile `dev` or `release`.
pub fn agent(profile: &str) -> Result<PathBuf> {
    if let Some(agent) = chosen_agent() {
        return agent;
    }
    setup::ebpf_toolchain()?;
    announce("Building proxy-agent");
    run(cargo().args(["build", "--package=proxy-agent", "--profile", profile]))?;
    Ok(target_dir()
        .join(if profile == "dev" { "debug" } else { profile })
        .join("proxy-agent"))
}

/// The agent of a release. It runs on any distribution, and in an image that holds nothing else.
pub fn static_agent(architecture: Architecture) -> Result<PathBuf> {
    setup::ebpf_toolchain()?;
    announce(format!("Building a static proxy-agent for {architecture}"));
    let mut cargo = static_release(architecture)?;
    let [agent] = executables(cargo.arg("--package=proxy-agent"), ["proxy-agent"])?;
    Ok(agent)
}

/// A `cargo build` of optimised programs that are linked statically.
pub fn static_release(architecture: Architecture) -> Result<Command> {
    let mut cargo = cargo();
    let target = architecture.rust_target();
    cargo
        .args(["build", "--release", "--locked", "--target", &target])
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    if !architecture.is_native() {
        let linker = setup::cross_compiler(architecture)?;
        cargo
            .arg(format!("--config=target.{target}.linker={linker:?}"))
            // As for BPF, the standard library comes from its source, so rustup need add no target.
            .arg("-Zbuild-std")
            .env("RUSTC_BOOTSTRAP", "1")
            // Build scripts watch that variable, and would undo each other's work.
            .arg("--target-dir")
            .arg(target_dir().join("cross"));
    }
    Ok(cargo)
}

/// Runs a build, and returns where it left the programs of these names.
pub fn executables<const N: usize>(cargo: &mut Command, names: [&str; N]) -> Result<[PathBuf; N]> {
    cargo.arg("--message-format=json-render-diagnostics");
    let messages = output(cargo.stderr(Stdio::inherit()))?;
    let mut paths = names.map(PathBuf::from);
    for (path, name) in paths.iter_mut().zip(names) {
        let messages = messages.lines().flat_map(serde_json::from_str::<Value>);
        *path = (messages.filter(|message| message["target"]["name"] == name))
            .find_map(|message| Some(message["executable"].as_str()?.into()))
            .with_context(|| format!("cargo has not built {name}"))?;
    }
    Ok(paths)
}
