//! The agents that were released, for the upgrade tests.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::setup;
use crate::shell::{announce, cargo, run, workspace};

/// The variable by which the tests find each release, and its commit.
const RELEASES: [(&str, &str); 2] = [
    (
        "LAB_RELEASED_FORMAT_1",
        "b60d86c4ed883fa7bb9390573754e09a637f1cf9",
    ),
    (
        "LAB_RELEASED_FORMAT_2",
        "ba915d9afc1c537e925a5006ed672c111fcdcc5c",
    ),
];

/// What the releases need to work on Linux 6.18.44, as a file, its text and the new text. No map changes.
const MENDS: [(&str, &str, &str); 3] = [
    // Its verifier runs out of steps in SCTP's CRC.
    (CRC, "(left >> 31)", "core::hint::black_box(left >> 31)"),
    (CRC, "(right & 1)", "core::hint::black_box(right & 1)"),
    // It may refuse a timer that needs a new slab, and format 1 would drop that flow.
    (EXPIRY, "ready && wake_at(", "!ready || wake_at("),
];
const CRC: &str = "proxy-common/src/checksum.rs";
const EXPIRY: &str = "proxy-ebpf/src/flow/expiry.rs";

/// Gives `VARIABLE=PATH` for each. They are built once, and then kept with the downloaded tools.
pub fn agents() -> Result<Vec<String>> {
    let mut settings = Vec::new();
    for (variable, commit) in RELEASES {
        let root = setup::tools_dir()?.join(format!("released-{commit}"));
        let agent = root.join("bin/proxy-agent");
        if !agent.exists() {
            announce(format!(
                "Building the release {commit:.7}, which takes a few minutes the first time"
            ));
            install(commit, &root)?;
        }
        settings.push(format!("{variable}={}", agent.display()));
    }
    Ok(settings)
}

fn install(commit: &str, root: &Path) -> Result<()> {
    let source = tempfile::tempdir()?;
    let mut unpack = Command::new("bash");
    unpack
        .args([
            "-o",
            "pipefail",
            "-c",
            r#"git archive "$0" | tar -xC "$1""#,
            commit,
        ])
        .arg(source.path())
        .current_dir(workspace());
    run(&mut unpack).context("the upgrade tests need a clone with its history")?;
    mend(source.path())?;
    run(cargo()
        .args(["install", "--locked", "--debug", "--force", "--path"])
        .arg(source.path().join("proxy-agent"))
        .arg("--root")
        .arg(root)
        // In one directory, cargo would take either commit's crates for the other's.
        .env_remove("CARGO_TARGET_DIR"))
}

fn mend(source: &Path) -> Result<()> {
    for (file, old, new) in MENDS {
        let path = source.join(file);
        fs::write(&path, fs::read_to_string(&path)?.replace(old, new))?;
    }
    Ok(())
}
