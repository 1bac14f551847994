//! Debian packages that only the guest uses. They are unpacked, not installed, so none of their
//! services starts on this machine and its boot loader learns of no new kernel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use proxy_lab::output;

use crate::setup;
use crate::shell::run;

/// The directory that holds the files of `packages`.
pub fn unpacked(name: &str, packages: &[&str]) -> Result<PathBuf> {
    cached(name, |draft| unpack(packages, draft))
}

pub struct Kernel {
    pub root: PathBuf,
    /// As `uname -r` prints it.
    pub release: String,
}

impl Kernel {
    /// `series` is 6.1, Debian 12's own, or another that it has packages for.
    pub fn fetch(series: &str) -> Result<Self> {
        let root = cached(&format!("linux-{series}"), |draft| {
            unpack(&[&newest_kernel_package(series)?], draft)?;
            run(Command::new("depmod")
                .arg("--basedir")
                .arg(draft)
                .arg(release(draft)?))
        })?;
        Ok(Self {
            release: release(&root)?,
            root,
        })
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// The files of `modules` and of what they need, in an order to load them in.
    pub fn module_files(&self, modules: &[&str]) -> Result<Vec<PathBuf>> {
        let mut modprobe = Command::new("modprobe");
        modprobe.args([
            "--all",
            "--show-depends",
            "--set-version",
            &self.release,
            "--dirname",
        ]);
        let mut files = Vec::new();
        for line in output(modprobe.arg(&self.root).args(modules))?.lines() {
            let file = line
                .strip_prefix("insmod ")
                .map(|file| PathBuf::from(file.trim()));
            files.extend(file.filter(|file| !files.contains(file)));
        }
        Ok(files)
    }
}

fn newest_kernel_package(series: &str) -> Result<String> {
    let dependencies = output(Command::new("apt-cache").args([
        "depends",
        "linux-image-amd64",
        &format!("linux-image-{series}-amd64"),
    ]))?;
    let package = dependencies
        .split_whitespace()
        .find(|word| word.starts_with(&format!("linux-image-{series}.")));
    Ok(package
        .with_context(|| format!("apt knows of no Linux {series}; Debian 12 has 6.1 and 6.12"))?
        .to_owned())
}

fn release(root: &Path) -> Result<String> {
    let modules = fs::read_dir(root.join("lib/modules"))?
        .next()
        .context("the kernel's package has no modules")??;
    Ok(modules.file_name().display().to_string())
}

/// Runs `fill` unless an earlier run has completed it.
fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let directory = setup::tools_dir()?.join("vm").join(name);
    if !directory.exists() {
        setup::begin(&format!("{name} for the virtual machine"))?;
        let draft = directory.with_added_extension("part");
        _ = fs::remove_dir_all(&draft);
        fs::create_dir_all(&draft)?;
        fill(&draft)?;
        fs::rename(draft, &directory)?;
    }
    Ok(directory)
}

fn unpack(packages: &[&str], directory: &Path) -> Result<()> {
    let script = r#"
        apt-get --quiet=2 -o APT::Sandbox::User=root download "$@"
        for package in *.deb; do dpkg-deb --extract "$package" . && rm "$package"; done"#;
    run(Command::new("sh")
        .args(["-ec", script, "unpack"])
        .args(packages)
        .current_dir(directory))
}
