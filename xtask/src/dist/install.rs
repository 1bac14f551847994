//! Installing as a user would, outside the checkout, and seeing the result serve.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::shell::{announce, cargo, run, workspace};

pub fn check(archive: &Path) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let directory = directory.path();

    announce("Installing from the archive");
    run(Command::new("tar")
        .args(["--extract", "--strip-components=1", "--file"])
        .arg(archive)
        .current_dir(directory))?;
    serves(&directory.join("proxy-agent"))?;

    announce("Installing the last commit with `cargo install --git`");
    let url = format!("file://{}", workspace().display());
    run(cargo()
        .args([
            "install",
            "--debug",
            "--locked",
            "--root=.",
            "--git",
            &url,
            "proxy-agent",
        ])
        .env_remove("CARGO_TARGET_DIR")
        .current_dir(directory))?;
    serves(&directory.join("bin/proxy-agent"))
}

/// The demo fails unless its Services answer.
fn serves(agent: &Path) -> Result<()> {
    run(Command::new(env::current_exe()?)
        .arg("demo")
        .env("PROXY_AGENT", agent))
}
