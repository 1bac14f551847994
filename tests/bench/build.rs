//! Builds the XDP sink and reflector, which the benchmark embeds.

use std::env;
use std::error::Error;
use std::path::PathBuf;

#[path = "../../xtask/src/ebpf.rs"]
mod ebpf;

fn main() -> Result<(), Box<dyn Error>> {
    for source in ["../../proxy-ebpf/bench", "../../xtask/src/ebpf.rs"] {
        println!("cargo::rerun-if-changed={source}");
    }
    if !ebpf::has_rust_src() || !ebpf::has_linker() {
        return Err("rust-src or bpf-linker is missing; `cargo xtask bench` installs them".into());
    }
    let workspace = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("../..");
    // Where the agent's build script has already compiled `core`.
    let target_dir = PathBuf::from(env::var("OUT_DIR")?).join("../../ebpf");
    let status = ebpf::cargo("build", &workspace, &target_dir)
        .args(["--features=bench-programs", "--bin=bench-xdp"])
        .status()?;
    if !status.success() {
        return Err("the benchmark's XDP programs did not build".into());
    }
    let object = ebpf::object(&target_dir).with_file_name("bench-xdp");
    println!("cargo::rustc-env=XDP_OBJECT={}", object.display());
    Ok(())
}
