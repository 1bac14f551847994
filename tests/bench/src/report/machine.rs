//! When, where and on what a run was made.

use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use proxy_lab::output;
use serde::{Deserialize, Serialize};

use crate::options::{Options, workspace};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub command: String,
    pub date: String,
    pub hardware: String,
    pub software: String,
    /// Over the minute before the run. It shows whether the machine was quiet.
    pub load_average: String,
}

impl Run {
    pub fn describe(options: &Options) -> Result<Self> {
        let agent = options.agent();
        let version = first_line(Command::new(&agent).arg("--version"))
            .with_context(|| format!("cannot run the agent {}", agent.display()))?;
        let mut git = Command::new("git");
        git.current_dir(agent.parent().unwrap_or(workspace()))
            .args(["describe", "--always", "--dirty"]);
        let checkout = first_line(&mut git).map(|commit| format!("in checkout {commit}"));
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
        let tools = ["kube-proxy", "nft", "iptables"]
            .map(|tool| first_line(Command::new(tool).arg("--version")));
        let software = [
            Ok(version),
            checkout,
            Ok(format!("Linux {}", kernel.trim())),
        ];
        let software: Vec<_> = software.into_iter().chain(tools).flatten().collect();
        let load = fs::read_to_string("/proc/loadavg")?;
        let words = ["cargo xtask bench".to_owned()]
            .into_iter()
            .chain(env::args().skip(1));
        Ok(Self {
            command: words.collect::<Vec<_>>().join(" "),
            date: first_line(Command::new("date").args(["-u", "+%F %H:%M UTC"]))?,
            hardware: hardware()?,
            software: software.join(", "),
            load_average: load.split(' ').next().unwrap_or_default().to_owned(),
        })
    }
}

fn hardware() -> Result<String> {
    let (cpu, memory) = (
        fs::read_to_string("/proc/cpuinfo")?,
        fs::read_to_string("/proc/meminfo")?,
    );
    let field = |text: &'_ str, name| {
        let line = text.lines().find(|line| line.starts_with(name))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    };
    let model = field(&cpu, "model name").unwrap_or_else(|| env::consts::ARCH.to_owned());
    let kib = field(&memory, "MemTotal").context("/proc/meminfo has no MemTotal")?;
    let gib = kib.trim_end_matches(" kB").parse::<f64>()? / f64::from(1 << 20);
    let guest = if cpu.contains(" hypervisor") {
        ", in a virtual machine"
    } else {
        ""
    };
    let cpus = thread::available_parallelism()?;
    Ok(format!("{cpus} CPUs ({model}) and {gib:.0} GiB{guest}"))
}

fn first_line(command: &mut Command) -> Result<String> {
    Ok(output(command)?
        .lines()
        .next()
        .unwrap_or_default()
        .to_owned())
}
