//! The lab's own promises.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use proxy_lab::{Lab, eventually};

#[test]
fn a_dropped_lab_leaves_no_process_cgroup_or_file() -> Result<()> {
    let lab = Lab::builder().proxies(0).start()?;
    let stray = lab.nodes[0].sh("sleep 600 >/dev/null 2>&1 & echo $!")?;
    let (cgroup, pins) = (
        lab.nodes[0].cgroup().to_owned(),
        lab.nodes[0].pin_path.clone(),
    );
    drop(lab);
    assert!(!cgroup.exists() && !pins.exists());
    let command_line = fs::read(format!("/proc/{}/cmdline", stray.trim())).unwrap_or_default();
    assert_eq!(command_line, b"");
    Ok(())
}

#[test]
fn a_killed_test_leaves_no_cgroup() -> Result<()> {
    // The test runs itself as the victim.
    if std::env::var_os("LAB_VICTIM").is_some() {
        return Lab::builder().proxies(0).run(|lab| {
            eprintln!("{}", lab.nodes[0].cgroup().display());
            lab.nodes[0].sh("sleep 600").map(drop)
        });
    }
    let mut victim = Command::new(std::env::current_exe()?)
        .args([
            "--exact",
            "lab::a_killed_test_leaves_no_cgroup",
            "--nocapture",
        ])
        .env("LAB_VICTIM", "1")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut cgroup = String::new();
    BufReader::new(victim.stderr.take().context("no pipe")?).read_line(&mut cgroup)?;
    let cgroup = PathBuf::from(cgroup.trim());
    let existed = cgroup.exists();
    victim.kill()?;
    victim.wait()?;
    assert!(existed, "{}", cgroup.display());
    eventually(|| {
        ensure!(!cgroup.exists(), "{} is left", cgroup.display());
        Ok(())
    })
}
