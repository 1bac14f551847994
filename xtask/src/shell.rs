//! Running other programs, as the user or as root.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is in the workspace")
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Says what happens next.
pub fn announce(step: impl AsRef<str>) {
    eprintln!("==> {}", step.as_ref());
}

/// Runs a command on this terminal. It must succeed.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let words: Vec<_> = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(|word| word.to_string_lossy())
        .collect();
    ensure!(status.success(), "`{}` failed ({status})", words.join(" "));
    Ok(())
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace());
    // `cargo run` set these for xtask. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

pub fn is_on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|directory| directory.join(program).is_file())
}

/// The words that go before a command to run it as root, keeping the settings that the lab reads.
/// `purpose` completes "root is needed to".
pub fn root_prefix(purpose: &str) -> Result<Vec<String>> {
    let mut words = vec!["env".to_owned()];
    if !rustix::process::geteuid().is_root() {
        ensure!(
            is_on_path("sudo"),
            "root is needed to {purpose}, and there is no sudo"
        );
        announce(format!("Using sudo to {purpose}"));
        words.insert(0, "sudo".to_owned());
        let kept = |name: &str| {
            ["PATH", "PROXY_AGENT", "LAB_", "RUST_"]
                .iter()
                .any(|prefix| name.starts_with(prefix))
        };
        let settings =
            env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
        words.extend(settings.filter(|setting| kept(setting)));
    }
    Ok(words)
}

/// A command that runs its arguments as root, through `env`.
pub fn as_root(purpose: &str) -> Result<Command> {
    let words = root_prefix(purpose)?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    Ok(command)
}

/// Returns if this is root. Otherwise starts the same task again under sudo, with `agent` already built.
pub fn become_root(purpose: &str, agent: &Path) -> Result<()> {
    if rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let setting: OsString = ["PROXY_AGENT=".as_ref(), agent.as_os_str()]
        .into_iter()
        .collect();
    let error = as_root(purpose)?
        .arg(setting)
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .exec();
    Err(error).context("cannot run sudo")
}
