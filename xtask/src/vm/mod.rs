//! `cargo xtask test --vm`: the tests that need another kernel, or a whole node, in QEMU.

mod machine;
mod packages;

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use proxy_lab::output;
use serde_json::Value;

use self::packages::Kernel;
use crate::dist::{self, Image};
use crate::setup;
use crate::shell::{announce, cargo, target_dir};

/// The test with a real kubelet. It needs a release, and runs on the first kernel only.
const NODE_TEST: &str =
    "vm::node::the_shipped_daemon_set_serves_pods_through_a_roll_and_a_rollback";
const NODE_PACKAGES: [&str; 3] = ["containerd", "containernetworking-plugins", "runc"];

/// With no `filters`, runs the tests under `vm::`. With some, any end-to-end tests that match.
pub fn run(kernels: &[String], filters: &[String]) -> Result<()> {
    ensure!(
        ARCH == "x86_64",
        "the virtual machine runs this machine's programs on an x86-64 kernel"
    );
    setup::programs(&[
        ("qemu-system-x86_64", "qemu-system-x86"),
        ("depmod", "kmod"),
        ("ipset", "ipset"),
        ("ipvsadm", "ipvsadm"),
        ("/usr/lib/cni/bandwidth", "containernetworking-plugins"),
    ])?;
    let busybox = packages::unpacked("busybox", &["busybox-static"])?.join("bin/busybox");
    let [agent, tests] = build()?;
    let agent = env::var_os("PROXY_AGENT").map_or(Ok(agent), std::path::absolute)?;
    let filters = if filters.is_empty() {
        &["vm::".to_owned()]
    } else {
        filters
    };

    for (index, series) in kernels.iter().enumerate() {
        let mut command = Command::new(&tests);
        command
            .args(["--include-ignored", "--test-threads=1", "--nocapture"])
            .args(filters);
        command
            .env("PROXY_AGENT", &agent)
            .env("PATH", env::var_os("PATH").unwrap_or_default());
        command
            .envs(env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"LAB_")));
        if index == 0 && filters.iter().any(|filter| NODE_TEST.contains(filter)) {
            equip_node(&mut command, &busybox)?;
        } else {
            command.args(["--skip", NODE_TEST]);
        }
        let kernel = Kernel::fetch(series)?;
        announce(format!("Booting Linux {}", kernel.release));
        machine::run_in(&kernel, &busybox, &command)?;
    }
    Ok(())
}

/// The agent and the end-to-end tests, sharing their dependencies with `cargo xtask test`.
fn build() -> Result<[PathBuf; 2]> {
    announce("Building the agent and the tests");
    let targets = ["--workspace", "--bin=proxy-agent", "--test=e2e"];
    let messages = output(
        cargo()
            .args(["build", "--message-format=json-render-diagnostics"])
            .args(targets)
            .stderr(Stdio::inherit()),
    )?;
    let executable = |name: &str| {
        let messages = messages.lines().flat_map(serde_json::from_str::<Value>);
        (messages.filter(|message| message["target"]["name"] == name))
            .find_map(|message| Some(message["executable"].as_str()?.into()))
            .with_context(|| format!("cargo has not built {name}"))
    };
    Ok([executable("proxy-agent")?, executable("e2e")?])
}

/// Tells the test where the container runtime and the images are. None can be pulled.
fn equip_node(command: &mut Command, busybox: &Path) -> Result<()> {
    setup::node_programs()?;
    let workload = Image {
        name: "localhost/busybox:lab",
        architecture: ARCH,
        program: &fs::read(busybox)?,
        commands: &["busybox"],
        // It is also each pod's sandbox.
        arguments: &["sleep", "1d"],
    };
    let workload_path = target_dir().join("busybox.oci.tar");
    fs::write(&workload_path, workload.build()?)?;
    command
        .env(
            "LAB_RUNTIME",
            packages::unpacked("containerd", &NODE_PACKAGES)?,
        )
        .env("LAB_WORKLOAD_IMAGE", workload_path)
        .env("LAB_AGENT_IMAGE", dist::build(ARCH)?.image);
    Ok(())
}
