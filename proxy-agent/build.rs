//! Builds the eBPF object, which the agent embeds.

use std::env;
use std::path::PathBuf;

#[path = "../xtask/src/ebpf.rs"]
mod ebpf;

fn main() {
    if let Err(message) = build() {
        println!("cargo::error={message}");
    }
}

fn build() -> Result<(), String> {
    for source in [
        "build.rs",
        "../proxy-ebpf/src",
        "../proxy-ebpf/Cargo.toml",
        "../proxy-common",
        "../xtask/src/ebpf.rs",
    ] {
        println!("cargo::rerun-if-changed={source}");
    }
    let tools = [
        (
            ebpf::has_rust_src(),
            "rust-src (`rustup component add rust-src`)",
        ),
        (
            ebpf::has_linker(),
            "bpf-linker (`cargo install bpf-linker`)",
        ),
    ];
    let missing: Vec<_> = tools
        .iter()
        .filter(|(found, _)| !found)
        .map(|(_, tool)| *tool)
        .collect();
    if !missing.is_empty() {
        return Err(format!(
            "building the eBPF programs needs {}. In a checkout, `cargo xtask build-ebpf` installs what is missing.",
            missing.join(" and ")
        ));
    }

    let directory = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .ok_or(format!("{name} is not set"))
    };
    let workspace = directory("CARGO_MANIFEST_DIR")?.join("..");
    // Beside the build scripts' own folders, so that `build`, `test` and `clippy` share the work.
    let target_dir = directory("OUT_DIR")?.join("../../ebpf");
    let status = ebpf::cargo("build", &workspace, &target_dir)
        .status()
        .map_err(|error| format!("cannot run cargo for the eBPF programs: {error}"))?;
    if !status.success() {
        return Err("the eBPF programs did not build; `cargo xtask build-ebpf` shows why".into());
    }
    println!(
        "cargo::rustc-env=EBPF_OBJECT={}",
        ebpf::object(&target_dir).display()
    );
    Ok(())
}
