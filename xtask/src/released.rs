//! The agent as it was released, for the upgrade test.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::setup;
use crate::shell::{announce, cargo, run, workspace};

/// The release of pin format 1.
const COMMIT: &str = "b60d86c4ed883fa7bb9390573754e09a637f1cf9";

/// Built once, and then kept with the downloaded tools.
pub fn agent() -> Result<PathBuf> {
    let root = setup::tools_dir()?.join(format!("released-{COMMIT}"));
    let agent = root.join("bin/proxy-agent");
    if !agent.exists() {
        announce("Building the released agent, which takes a few minutes the first time");
        let mut install = cargo();
        install
            .args(["install", "proxy-agent", "--locked", "--debug", "--force"])
            .args(["--rev", COMMIT, "--git"])
            .arg(format!("file://{}", workspace().display()))
            .arg("--root")
            .arg(&root)
            // In one directory, cargo would take either commit's eBPF object for the other's.
            .env_remove("CARGO_TARGET_DIR");
        run(&mut install).context("the upgrade test needs a clone with its history")?;
    }
    Ok(agent)
}
