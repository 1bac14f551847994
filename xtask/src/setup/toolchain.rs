//! What compiling Rust for BPF or another processor needs, and what checking it does.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use proxy_lab::output;

use super::{debian, micromamba, provide, tools_dir};
use crate::architecture::Architecture;
use crate::ebpf;
use crate::shell::{announce, cargo, is_on_path, run};

/// The LLVM of the pinned Rust release, whose bitcode the linker must read.
const LLVM: u8 = 22;
const LINKER: &str = "bpf-linker@0.13.0";
const CARGO_DENY: &str = "0.19.0";

pub fn ebpf_toolchain() -> Result<()> {
    if !ebpf::has_rust_src() {
        install_rust_src()?;
    }
    if !ebpf::has_linker() {
        install_linker()?;
    }
    Ok(())
}

/// Returns the name of the C compiler, which also links.
pub fn cross_compiler(architecture: Architecture) -> Result<String> {
    let compiler = format!("{architecture}-linux-gnu-gcc");
    if !is_on_path(&compiler) {
        debian::install(&[
            &format!("gcc-{architecture}-linux-gnu").replace('_', "-"),
            &format!("libc6-dev-{}-cross", architecture.debian()),
        ])?;
    }
    Ok(compiler)
}

pub fn cargo_deny() -> Result<()> {
    provide("cargo-deny", &format!("cargo-deny={CARGO_DENY}"), |_| {
        let package = format!("cargo-deny@{CARGO_DENY}");
        run(cargo()
            .args(["install", "--locked", &package, "--root"])
            .arg(tools_dir()?))
    })
}

fn install_rust_src() -> Result<()> {
    announce("Installing rust-src with rustup");
    let Err(error) = run(Command::new("rustup").args(["component", "add", "rust-src"])) else {
        return Ok(());
    };
    ensure!(
        is_on_path("micromamba"),
        "cannot install the standard library's source: {error}"
    );

    announce("Installing rust-src with micromamba instead");
    let version = output(Command::new("rustc").arg("--version"))?;
    let version = version
        .split(' ')
        .nth(1)
        .context("rustc gives no version")?;
    let prefix = tools_dir()?.join(format!("rust-src-{version}"));
    micromamba(&prefix, &[&format!("rust-src={version}")])?;

    let sysroot = output(Command::new("rustc").args(["--print", "sysroot"]))?;
    let link = Path::new(sysroot.trim()).join("lib/rustlib/src");
    // An earlier link may dangle.
    _ = fs::remove_file(&link);
    symlink(prefix.join("lib/rustlib/src"), &link)
        .with_context(|| format!("cannot make the link {}", link.display()))
}

fn install_linker() -> Result<()> {
    let llvm = format!("/usr/lib/llvm-{LLVM}");
    if !Path::new(&llvm).join("lib/libLLVM.so").exists() {
        debian::install(&[&format!("llvm-{LLVM}-dev")])?;
    }
    announce("Building bpf-linker, which takes a minute or two");
    let features = format!("--features=llvm-{LLVM}");
    run(cargo()
        .args([
            "install",
            LINKER,
            "--locked",
            "--force",
            "--no-default-features",
            &features,
        ])
        .env("LLVM_PREFIX", llvm))?;
    ensure!(
        ebpf::has_linker(),
        "bpf-linker is installed but does not run: is cargo's bin directory on PATH?"
    );
    Ok(())
}
