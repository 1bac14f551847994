//! Child processes.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::eventually;

/// Runs a command to its end and returns what it printed. A failure carries its standard error.
pub fn output(command: &mut Command) -> Result<String> {
    let done = command
        .output()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let complaint = String::from_utf8_lossy(&done.stderr);
    ensure!(
        done.status.success(),
        "{command:?}: {}: {}",
        done.status,
        complaint.trim()
    );
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

/// A running program whose output goes to a log. It is killed when dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
    /// Where this run begins in a log that earlier runs also wrote.
    log_start: usize,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command, log: PathBuf) -> Result<Self> {
        let file = File::options().create(true).append(true).open(&log)?;
        let log_start = file.metadata()?.len().try_into()?;
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file);
        let child = command
            .spawn()
            .with_context(|| format!("cannot start {:?}", command.get_program()))?;
        Ok(Self {
            child,
            log,
            log_start,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?[self.log_start..]).into_owned())
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        ensure!(
            self.is_running(),
            "the process has already ended:\n{}",
            self.log()?
        );
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        eventually(|| {
            self.child
                .try_wait()?
                .with_context(|| format!("the writer of {} runs on", self.log.display()))
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
