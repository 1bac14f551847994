//! Debian packages that only the guest uses. They are unpacked, not installed, so none of their
//! services starts on this machine and its boot loader learns of no new kernel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use proxy_lab::output;

use crate::architecture::Architecture;
use crate::dist::sha256;
use crate::setup;
use crate::shell::{announce, run};

/// The directory that holds the files of `packages`.
pub fn unpacked(architecture: Architecture, name: &str, packages: &[&str]) -> Result<PathBuf> {
    cached(architecture, name, |apt, draft| apt.unpack(packages, draft))
}

/// A root file system of `packages` and all that they depend on. None of their scripts has run.
pub fn root(architecture: Architecture, packages: &[&str]) -> Result<PathBuf> {
    let name = format!("root-{}", &sha256(packages.join(" ").as_bytes())[..8]);
    cached(architecture, &name, |apt, draft| {
        let mut install = apt.command("apt-get");
        install.args(["install", "--simulate", "--no-install-recommends"]);
        let plan = output(install.args(packages))?;
        let needed: Vec<_> = (plan.lines())
            .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
            .collect();
        apt.unpack(&needed, draft)
    })
}

pub struct Kernel {
    pub architecture: Architecture,
    pub root: PathBuf,
    /// As `uname -r` prints it.
    pub release: String,
}

impl Kernel {
    /// `series` is 6.1, Debian 12's own, or another that it has packages for.
    pub fn fetch(architecture: Architecture, series: &str) -> Result<Self> {
        let root = cached(architecture, &format!("linux-{series}"), |apt, draft| {
            apt.unpack(&[&apt.newest_kernel(series)?], draft)?;
            run(Command::new("depmod")
                .arg("--basedir")
                .arg(draft)
                .arg(release(draft)?))
        })?;
        Ok(Self {
            architecture,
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

fn release(root: &Path) -> Result<String> {
    let modules = fs::read_dir(root.join("lib/modules"))?
        .next()
        .context("the kernel's package has no modules")??;
    Ok(modules.file_name().display().to_string())
}

/// Runs `fill` unless an earlier run has completed it.
fn cached(
    architecture: Architecture,
    name: &str,
    fill: impl FnOnce(&Apt, &Path) -> Result<()>,
) -> Result<PathBuf> {
    let cache = setup::tools_dir()?.join(format!("vm-{architecture}"));
    let directory = cache.join(name);
    if !directory.exists() {
        announce(format!("Unpacking {name} for the virtual machine"));
        let draft = directory.with_added_extension("part");
        _ = fs::remove_dir_all(&draft);
        fs::create_dir_all(&draft)?;
        fill(&Apt::update(architecture, cache.join("apt"))?, &draft)?;
        fs::rename(draft, &directory)?;
    }
    Ok(directory)
}

/// apt with this machine's sources, but with lists of its own and nothing installed. It needs no root.
struct Apt {
    architecture: Architecture,
    state: PathBuf,
}

impl Apt {
    fn update(architecture: Architecture, state: PathBuf) -> Result<Self> {
        fs::create_dir_all(state.join("lists/partial"))?;
        fs::write(state.join("status"), "")?;
        let apt = Self {
            architecture,
            state,
        };
        if run(apt.command("apt-get").args(["--quiet=2", "update"])).is_err() {
            announce("Going on with the package lists that could be read");
        }
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let (architecture, state) = (self.architecture.debian(), self.state.display());
        let options = [
            format!("APT::Architecture={architecture}"),
            format!("APT::Architectures={architecture}"),
            "APT::Sandbox::User=root".to_owned(),
            format!("Dir::Cache={state}"),
            format!("Dir::State={state}"),
            format!("Dir::State::status={state}/status"),
        ];
        let mut apt = Command::new(program);
        apt.args(options.iter().flat_map(|option| ["--option", option]));
        apt
    }

    fn newest_kernel(&self, series: &str) -> Result<String> {
        let architecture = self.architecture.debian();
        let dependencies = output(self.command("apt-cache").args([
            "depends",
            &format!("linux-image-{architecture}"),
            &format!("linux-image-{series}-{architecture}"),
        ]))?;
        let package = dependencies
            .split_whitespace()
            .find(|word| word.starts_with(&format!("linux-image-{series}.")));
        Ok(package
            .with_context(|| format!("apt knows of no Linux {series}; Debian 12 has 6.1 and 6.12"))?
            .to_owned())
    }

    fn unpack(&self, packages: &[&str], directory: &Path) -> Result<()> {
        let mut download = self.command("apt-get");
        download.args(["--quiet=2", "download"]).args(packages);
        run(download.current_dir(directory))?;
        let script =
            r#"for package in *.deb; do dpkg-deb --extract "$package" .; rm "$package"; done"#;
        run(Command::new("sh")
            .args(["-ec", script])
            .current_dir(directory))
    }
}
