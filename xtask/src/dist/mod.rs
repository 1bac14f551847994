//! `cargo xtask dist`: a release archive and a container image, around one static binary.

mod archive;
mod image;
mod install;

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::archive::{Archive, gzip, sha256};
pub use self::image::Image;
use crate::setup;
use crate::shell::{announce, cargo, run, target_dir, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_IMAGE_BYTES: usize = 15_000_000;
/// What the archive holds beside the binary.
const CONTENTS: [&str; 6] = [
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "README.md",
    "docs",
    "manifests",
    "proxy-ebpf/LICENSE-GPL-2.0",
];

#[derive(clap::Args)]
pub struct Args {
    /// The processor to build for, as Rust names it. Another than this one needs its Rust target and a cross compiler
    #[arg(long, default_value = ARCH)]
    architecture: String,
    /// Then install from the archive, and by `cargo install --git` of this checkout, and run the demo on both
    #[arg(long, conflicts_with = "architecture")]
    check: bool,
}

pub struct Release {
    pub archive: PathBuf,
    pub image: PathBuf,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let release = build(&self.architecture)?;
        if self.check {
            install::check(&release.archive)?;
        }
        Ok(())
    }
}

pub fn build(architecture: &str) -> Result<Release> {
    let agent = fs::read(static_agent(architecture)?)?;
    announce("Packing the archive and the image");
    let name = format!("ebpf-proxy-{VERSION}-linux-{architecture}");
    let mut archive = Archive::new();
    archive.program(&format!("{name}/proxy-agent"), &agent)?;
    for path in CONTENTS {
        add_tree(&mut archive, &name, Path::new(path))?;
    }
    let image = Image {
        name: &format!("localhost/ebpf-proxy:{VERSION}"),
        architecture,
        program: &agent,
        // So that kube-proxy's own DaemonSet can run this image.
        commands: &["proxy-agent", "kube-proxy"],
        arguments: &[],
    };
    let image = image.build()?;
    ensure!(
        image.len() <= MAX_IMAGE_BYTES,
        "the image has {} bytes, and may have {MAX_IMAGE_BYTES}",
        image.len()
    );
    Ok(Release {
        archive: publish(&format!("{name}.tar.gz"), &gzip(&archive.finish()?)?)?,
        image: publish(&format!("{name}.oci.tar"), &image)?,
    })
}

/// Linked statically, it runs on any distribution, and in an image that holds nothing else.
fn static_agent(architecture: &str) -> Result<PathBuf> {
    setup::ebpf_toolchain()?;
    let target = format!("{architecture}-unknown-linux-gnu");
    announce(format!("Building a static proxy-agent for {target}"));
    run(cargo()
        .args([
            "build",
            "--release",
            "--locked",
            "--package=proxy-agent",
            "--target",
            &target,
        ])
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static"))?;
    Ok(target_dir().join(target).join("release/proxy-agent"))
}

/// Adds a file or a directory of the workspace under `prefix`.
fn add_tree(archive: &mut Archive, prefix: &str, path: &Path) -> Result<()> {
    let source = workspace().join(path);
    if !source.is_dir() {
        let content =
            fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?;
        return archive.file(&format!("{prefix}/{}", path.display()), &content);
    }
    let mut names = fs::read_dir(source)?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<Result<Vec<_>>>()?;
    names.sort();
    names
        .iter()
        .try_for_each(|name| add_tree(archive, prefix, &path.join(name)))
}

/// Writes a file and its checksum.
fn publish(name: &str, content: &[u8]) -> Result<PathBuf> {
    let directory = target_dir().join("dist");
    fs::create_dir_all(&directory)?;
    fs::write(
        directory.join(format!("{name}.sha256")),
        format!("{}  {name}\n", sha256(content)),
    )?;
    let path = directory.join(name);
    fs::write(&path, content)?;
    println!("{} ({:.1} MB)", path.display(), content.len() as f64 / 1e6);
    Ok(path)
}
