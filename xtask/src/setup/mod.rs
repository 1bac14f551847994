//! Installing what is missing.

mod debian;
mod kubernetes;
mod toolchain;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
pub use debian::programs;
pub use kubernetes::{helm, kubernetes, node_programs};
pub use toolchain::{cargo_deny, cross_compiler, ebpf_toolchain};

use crate::shell::{announce, is_on_path, run};

/// What every lab runs.
pub fn lab_tools() -> Result<()> {
    programs(&[
        ("ip", "iproute2"),
        ("nft", "nftables"),
        ("ethtool", "ethtool"),
        ("sysctl", "procps"),
    ])
}

/// What the tests run besides.
pub fn test_tools() -> Result<()> {
    lab_tools()?;
    programs(&[
        ("bpftool", "bpftool"),
        ("conntrack", "conntrack"),
        ("curl", "curl"),
        ("ipset", "ipset"),
        ("iptables", "iptables"),
        ("jq", "jq"),
        ("setpriv", "util-linux"),
    ])?;
    debian::extract("prometheus", "usr/bin/promtool")?;
    debian::extract("nginx", "usr/sbin/nginx")
}

/// What the benchmark runs besides.
pub fn bench_tools() -> Result<()> {
    lab_tools()?;
    programs(&[
        ("conntrack", "conntrack"),
        ("curl", "curl"),
        ("dnsperf", "dnsperf"),
        ("iptables", "iptables"),
    ])?;
    debian::libraries_of("haproxy")?;
    debian::extract("haproxy", "usr/sbin/haproxy")?;
    kubernetes::coredns()
}

/// The tree of the other software that tests run on a lab's node.
pub fn node_software() -> Result<PathBuf> {
    debian::libraries(&[
        "dbus-daemon",
        "python3-dbus",
        "python3-gi",
        "python3-jsonschema",
    ])?;
    debian::unpacked(&[
        "containernetworking-plugins",
        "firewalld",
        "python3-firewall",
        "python3-nftables",
        "ufw",
        "wireguard-go",
        "wireguard-tools",
    ])
}

/// Where downloaded tools are kept. It is outside `target/` because the Rust toolchain may link to it.
pub fn tools_dir() -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(cache
        .context("neither HOME nor XDG_CACHE_HOME is set")?
        .join("ebpf-proxy"))
}

/// Adds our downloads, and the system's tools that Debian leaves off a user's `PATH`.
/// Call it before any thread starts.
pub fn extend_path() -> Result<()> {
    let mut path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    path.extend(["/usr/sbin".into(), "/sbin".into(), tools_dir()?.join("bin")]);
    // SAFETY: there is no other thread yet.
    unsafe { env::set_var("PATH", env::join_paths(path)?) };
    Ok(())
}

/// Takes a program from `PATH`, else from conda-forge, else as `download` puts it in a directory.
fn provide(program: &str, package: &str, download: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if is_on_path(program) {
        return Ok(());
    }
    let bin = tools_dir()?.join("bin");
    fs::create_dir_all(&bin)?;
    // An earlier link may dangle.
    _ = fs::remove_file(bin.join(program));
    if is_on_path("micromamba") {
        announce(format!("Installing {program} with micromamba"));
        let prefix = tools_dir()?.join(program);
        micromamba(&prefix, &[package])?;
        symlink(prefix.join("bin").join(program), bin.join(program))?;
    } else {
        programs(&[
            ("curl", "curl"),
            ("update-ca-certificates", "ca-certificates"),
        ])?;
        announce(format!("Downloading the official release of {program}"));
        download(&bin)?;
    }
    ensure!(
        is_on_path(program),
        "{program} is still missing from {}",
        bin.display()
    );
    Ok(())
}

/// Installs conda-forge packages, and nothing that they depend on, in a directory of their own.
fn micromamba(prefix: &Path, packages: &[&str]) -> Result<()> {
    let mut micromamba = Command::new("micromamba");
    micromamba.args([
        "create",
        "--yes",
        "--quiet",
        "--no-deps",
        "--override-channels",
        "--channel=conda-forge",
    ]);
    run(micromamba.arg("--prefix").arg(prefix).args(packages))
}
