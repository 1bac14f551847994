//! A running proxy, in a cgroup of its own so that what it starts is counted and paused with it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use proxy_lab::{Host, Process, Signal, eventually};
use rustix::process::{Pid, kill_process};

use crate::rounds::TimedOut;

pub const MIB: f64 = 1024.0 * 1024.0;

pub struct ProxyProcess {
    process: Process,
    cgroup: PathBuf,
}

impl ProxyProcess {
    pub fn spawn(node: &Host, command: &mut Command) -> Result<Self> {
        let cgroup = node.cgroup().join("proxy");
        fs::create_dir_all(&cgroup)?;
        let process = node.spawn("proxy", command)?;
        let this = Self { process, cgroup };
        this.set_paused(false)?;
        fs::write(
            this.cgroup.join("cgroup.procs"),
            this.process.id().to_string(),
        )?;
        Ok(this)
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        if self.process.is_running() {
            return Ok(());
        }
        let log = self.process.log()?;
        let complaint = log.lines().rfind(|line| line.starts_with("error"));
        bail!(
            "the proxy ended: {}",
            complaint.or(log.lines().last()).unwrap_or_default()
        )
    }

    pub fn set_paused(&self, paused: bool) -> Result<()> {
        let state = u8::from(paused).to_string();
        fs::write(self.cgroup.join("cgroup.freeze"), state).context("cannot freeze a cgroup")
    }

    /// User and system time so far, with that of `nft` and `iptables-restore`.
    pub fn cpu_time(&self) -> Result<Duration> {
        let statistics = fs::read_to_string(self.cgroup.join("cpu.stat"))?;
        let micros = field(&statistics, "usage_usec").context("cpu.stat has no usage_usec")?;
        Ok(Duration::from_micros(micros))
    }

    /// Waits until it has no child and has all but stopped using the CPU.
    pub fn await_idle(&self, limit: Duration) -> Result<()> {
        const WINDOW: Duration = Duration::from_millis(40);
        let start = Instant::now();
        loop {
            let before = self.cpu_time()?;
            sleep(WINDOW);
            if self.cpu_time()? - before < WINDOW / 50 && self.members()?.len() <= 1 {
                return Ok(());
            }
            ensure!(start.elapsed() < limit, TimedOut(limit));
        }
    }

    /// Of the proxy alone, without its children.
    pub fn peak_resident_mib(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let kib = field(&status, "VmHWM:").context("the proxy has ended")?;
        Ok(kib as f64 * 1024.0 / MIB)
    }

    /// What the kernel says that the process's maps take.
    pub fn maps_mib(&self) -> Result<f64> {
        Ok(self.bpf_objects("map_id:")?.values().sum::<u64>() as f64 / MIB)
    }

    pub fn program_ids(&self) -> Result<Vec<u32>> {
        Ok(self.bpf_objects("prog_id:")?.into_keys().collect())
    }

    /// The id and the bytes of each open BPF object of one kind.
    fn bpf_objects(&self, id_field: &str) -> Result<BTreeMap<u32, u64>> {
        let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", self.process.id()))?;
        Ok(descriptors
            .filter_map(|entry| {
                let info = fs::read_to_string(entry.ok()?.path()).ok()?;
                let id = field(&info, id_field)?.try_into().ok()?;
                Some((id, field(&info, "memlock:")?))
            })
            .collect())
    }

    fn members(&self) -> Result<Vec<Pid>> {
        let members = fs::read_to_string(self.cgroup.join("cgroup.procs"))?;
        Ok(members
            .lines()
            .filter_map(|id| Pid::from_raw(id.parse().ok()?))
            .collect())
    }
}

impl Drop for ProxyProcess {
    /// An `nft` that outlived its kube-proxy would take CPU from the next contender.
    fn drop(&mut self) {
        _ = eventually(|| {
            let members = self.members()?;
            for &member in &members {
                _ = kill_process(member, Signal::KILL);
            }
            ensure!(members.is_empty(), "the proxy runs on");
            Ok(())
        });
    }
}

/// The number on the line that starts with `name`.
pub fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    rest.split_whitespace().next()?.parse().ok()
}
