//! Which socket hooks run, and in which cgroup.

use std::path::PathBuf;
use std::{fmt, fs};

use anyhow::{Context, Result, bail, ensure};
use aya_obj::generated::bpf_attach_type::*;
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

use crate::bpf::link::Hook;
use crate::bpf::program::Program;
use crate::options::{Options, SocketLb};

pub struct Sockets {
    picks: bool,
    loopback_fallback: bool,
    /// Or why no hook is attached.
    cgroup: Result<PathBuf, String>,
}

impl Sockets {
    /// Fails if hooks that were asked for have no cgroup. The default gives way, since netfilter
    /// serves the same connections, though at random.
    pub fn new(options: &Options) -> Result<Self> {
        let picks = options.socket_lb != Some(SocketLb::Off);
        let asked_for = options.loopback_fallback
            || options.socket_lb.is_some_and(|mode| mode != SocketLb::Off);
        let cgroup = match cgroup_root(options) {
            _ if !picks && !asked_for => Err("--socket-lb is off".into()),
            Err(error) if asked_for || options.cgroup_root.is_some() => return Err(error),
            found => found.map_err(|error| error.to_string()),
        };
        Ok(Self {
            picks,
            loopback_fallback: options.loopback_fallback,
            cgroup,
        })
    }

    /// What shows a peer's name comes first, so that no redirected socket goes without it.
    pub fn hooks(&self) -> Vec<(Hook, Program)> {
        let Ok(cgroup) = &self.cgroup else {
            return Vec::new();
        };
        let mut programs = Vec::from_iter(
            self.picks
                .then_some((BPF_CGROUP_SOCK_OPS, Program::SocketEvents)),
        );
        if self.loopback_fallback {
            programs.extend([
                (BPF_CGROUP_INET6_GETPEERNAME, Program::PeerName6),
                (BPF_CGROUP_INET6_CONNECT, Program::Connect6),
            ]);
        }
        let hook = |(kind, program): (_, Program)| {
            (
                Hook::Socket {
                    cgroup: cgroup.clone(),
                    kind,
                    name: program.name(),
                },
                program,
            )
        };
        programs.into_iter().map(hook).collect()
    }
}

impl fmt::Display for Sockets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cgroup {
            Ok(cgroup) => write!(f, "in {}", cgroup.display()),
            Err(reason) => write!(f, "none, as {reason}"),
        }
    }
}

fn cgroup_root(options: &Options) -> Result<PathBuf> {
    let is_cgroup2 = |path: &PathBuf| {
        statfs(path).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC)
    };
    if let Some(root) = &options.cgroup_root {
        ensure!(
            is_cgroup2(root),
            "--cgroup-root={} is not a cgroup v2 directory",
            root.display()
        );
        return Ok(root.clone());
    }
    // The root cgroup holds the whole machine, which a node in a namespace of its own is not.
    if let (Ok(own), Ok(init)) = (
        fs::read_link("/proc/thread-self/ns/net"),
        fs::read_link("/proc/1/ns/net"),
    ) && own != init
    {
        bail!(
            "this is not the machine's own network namespace, and --cgroup-root names no cgroup for it"
        );
    }
    let usual = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(PathBuf::from);
    usual
        .into_iter()
        .find(is_cgroup2)
        .context("there is no cgroup v2 under /sys/fs/cgroup, and no --cgroup-root")
}
