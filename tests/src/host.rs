//! A network namespace in which commands run and sockets live.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::{Arc, Mutex};
use std::{fmt, panic, thread};

use anyhow::{Context, Result};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::task::JoinSet;

use crate::sandbox::Sandbox;
use crate::sockets::SocketMaker;
use crate::{Addresses, Family, Process, Stack, output};

/// A node, a pod or a machine outside the cluster. Dropping it removes it and its devices.
pub struct Host {
    pub name: String,
    pub ip: Addresses,
    /// The node that this is or runs on, counted from 1.
    pub(crate) node: Option<u8>,
    pub(crate) servers: Mutex<JoinSet<io::Result<()>>>,
    sockets: Mutex<Option<SocketMaker>>,
    namespace: Arc<File>,
    cgroup: PathBuf,
    pub(crate) sandbox: Arc<Sandbox>,
}

impl Host {
    /// A host with only a loopback device: `ip` is for the caller to put on a device.
    pub(crate) fn new(
        sandbox: &Arc<Sandbox>,
        name: &str,
        ip: Addresses,
        node: Option<u8>,
    ) -> Result<Self> {
        let namespace = on_own_thread(|| {
            // SAFETY: the table of file descriptors stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            File::open("/proc/thread-self/ns/net")
        });
        let host = Self {
            name: name.to_owned(),
            ip,
            node,
            servers: Mutex::default(),
            sockets: Mutex::default(),
            namespace: Arc::new(namespace.context("cannot make a network namespace")?),
            cgroup: sandbox.new_cgroup(&node.map_or("others".to_owned(), crate::node::name))?,
            sandbox: sandbox.clone(),
        };
        let no_ipv6 = u8::from(sandbox.stack == Stack::V4Only);
        for devices in ["all", "default"] {
            host.sysctl(&format!("ipv6/conf/{devices}/accept_dad"), 0)?;
            host.sysctl(&format!("ipv6/conf/{devices}/disable_ipv6"), no_ipv6)?;
            // A new namespace inherits this from the machine.
            host.sysctl(&format!("ipv4/conf/{devices}/rp_filter"), 0)?;
        }
        // Tests provoke errors faster than the kernel would report them.
        host.sysctl("ipv4/icmp_ratemask", 0)?;
        host.sysctl("ipv6/icmp/ratemask", "\n")?;
        host.sh("ip link set lo up")?;
        Ok(host)
    }

    pub fn families(&self) -> &'static [Family] {
        self.sandbox.stack.families()
    }

    /// A path to the network namespace, as `ip link set DEVICE netns PATH` and `nsenter` take it.
    pub fn namespace(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.namespace.as_raw_fd())
    }

    /// The cgroup of this host's processes and sockets. A node shares it with its pods.
    pub fn cgroup(&self) -> &Path {
        &self.cgroup
    }

    /// Runs `work` on a thread in this network namespace. Unlike those from [`Self::socket`],
    /// sockets made there are outside the cgroup, so socket hooks do not see them.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            move_into_link_name_space(self.namespace.as_fd(), None)?;
            work()
        })
    }

    /// Sets one of this namespace's sysctls, named by its path under `/proc/sys/net`.
    pub fn sysctl(&self, path: &str, value: impl ToString) -> Result<()> {
        let value = value.to_string();
        self.enter(|| Ok(std::fs::write(format!("/proc/sys/net/{path}"), value)?))
            .with_context(|| format!("{self}: cannot set net/{path}"))
    }

    /// A command that will run in this host's network namespace and cgroup.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = without_proxies(program);
        let namespace = self.namespace.clone();
        let members = File::options()
            .write(true)
            .open(self.cgroup.join("cgroup.procs"));
        // SAFETY: the closure only makes system calls, on descriptors that it owns.
        unsafe {
            command.pre_exec(move || {
                members.as_ref().map_err(io::Error::kind)?.write_all(b"0")?;
                Ok(move_into_link_name_space(namespace.as_fd(), None)?)
            })
        };
        command
    }

    /// Runs a shell script that stops at its first failure, and returns what it printed.
    pub fn sh(&self, script: impl AsRef<str>) -> Result<String> {
        // `command` forks, and copying this process's page tables takes longer than most scripts do.
        let script = format!(r#"echo 0 > "$CGROUP/cgroup.procs"; {}"#, script.as_ref());
        let mut shell = without_proxies("sh");
        shell.env("CGROUP", &self.cgroup).args(["-ec", &script]);
        self.enter(|| output(&mut shell))
            .with_context(|| format!("on {self}"))
    }

    /// Runs the script that `script` gives for each of the lab's families.
    pub fn sh_per_family(&self, script: impl Fn(Family) -> String) -> Result<()> {
        let scripts: Vec<_> = self.families().iter().copied().map(script).collect();
        self.sh(scripts.join("\n")).map(drop)
    }

    pub fn nft(&self, rules: impl AsRef<str>) -> Result<()> {
        self.sh(format!("nft -f - <<'RULES'\n{}\nRULES", rules.as_ref()))
            .map(drop)
    }

    /// Starts a [`Self::command`] in the background, logging to `HOST-LABEL.log`.
    pub fn spawn(&self, label: &str, command: &mut Command) -> Result<Process> {
        Process::spawn(
            command,
            self.sandbox.logs().join(format!("{self}-{label}.log")),
        )
    }

    /// A socket in this host's network namespace and cgroup.
    pub fn socket(
        &self,
        domain: Domain,
        kind: Type,
        protocol: Option<Protocol>,
    ) -> io::Result<Socket> {
        let mut maker = self.sockets.lock().expect("making a socket does not panic");
        let maker = match &mut *maker {
            Some(maker) => maker,
            none => none.insert(SocketMaker::start(self.command("socket-maker"))?),
        };
        maker.make(domain, kind, protocol)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&self.name)
    }
}

fn without_proxies(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for proxy in ["http_proxy", "https_proxy", "all_proxy"] {
        command.env_remove(proxy).env_remove(proxy.to_uppercase());
    }
    command
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}
