//! How the eBPF object is built. The agent's build script includes this file, so it uses only `std`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const TARGET: &str = if cfg!(target_endian = "little") {
    "bpfel-unknown-none"
} else {
    "bpfeb-unknown-none"
};

const RUSTFLAGS: [&str; 4] = [
    "-Cdebuginfo=2",
    "-Clink-arg=--btf",
    // 32-bit registers, and atomics that return the old value.
    "-Ctarget-cpu=v3",
    // Otherwise even the smallest fill becomes a call to a loop over bytes.
    "-Clink-arg=--disable-expand-memcpy-in-order",
];

/// Whether the standard library's source is installed: `core` is compiled for BPF from it.
pub fn has_rust_src() -> bool {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    Command::new(rustc)
        .args(["--print", "sysroot"])
        .output()
        .is_ok_and(|output| {
            let sysroot = String::from_utf8_lossy(&output.stdout);
            Path::new(sysroot.trim())
                .join("lib/rustlib/src/rust/library/core")
                .is_dir()
        })
}

pub fn has_linker() -> bool {
    Command::new("bpf-linker")
        .arg("--version")
        .output()
        .is_ok_and(|output| output.status.success())
}

/// `cargo build` or `cargo clippy` for the eBPF crate.
pub fn cargo(subcommand: &str, workspace: &Path, target_dir: &Path) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .current_dir(workspace)
        .args([
            subcommand,
            "--package=proxy-ebpf",
            "--features=programs",
            "--profile=ebpf",
        ])
        .args(["--target", TARGET, "-Zbuild-std=core", "--target-dir"])
        .arg(target_dir)
        // Rust ships no `core` for BPF, and building one is unstable.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTFLAGS", RUSTFLAGS.join(" "));
    // An outer cargo's settings are for the host.
    for name in [
        "CARGO_ENCODED_RUSTFLAGS",
        "RUSTC_WORKSPACE_WRAPPER",
        "CARGO_BUILD_TARGET",
    ] {
        cargo.env_remove(name);
    }
    cargo
}

/// Where [`cargo`] leaves the object.
pub fn object(target_dir: &Path) -> PathBuf {
    target_dir.join(TARGET).join("ebpf/proxy-ebpf")
}
