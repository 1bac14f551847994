//! Whether this node can run the datapath, and what to do if not.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use aya::util::KernelVersion;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use tracing::warn;

use super::policy_engines;
use super::socket_hooks::Sockets;
use crate::datapath::bpf::pins;
use crate::datapath::host::kernel::kernel_is_at_least;
use crate::datapath::options::Options;

#[derive(Clone, Debug)]
pub struct Check {
    pub name: &'static str,
    pub severity: Severity,
    /// What was found, and for a problem, how to fix it.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Fine,
    Warning,
    Fatal,
}

pub fn preflight(options: &Options) -> Vec<Check> {
    let check = |name, if_failed, outcome: Result<String>| match outcome {
        Ok(detail) => Check {
            name,
            severity: Severity::Fine,
            detail,
        },
        Err(error) => Check {
            name,
            severity: if_failed,
            detail: format!("{error:#}"),
        },
    };
    // Where we serve already, stopping would only freeze the Services as they are.
    let beside_an_engine = if pins::has_links(&options.pin_path) {
        Severity::Warning
    } else {
        Severity::Fatal
    };
    vec![
        check("privileges", Severity::Fatal, privileges()),
        check("kernel", Severity::Fatal, kernel()),
        check("pin path", Severity::Fatal, pin_path(&options.pin_path)),
        check("forwarding", Severity::Warning, forwarding()),
        check(
            "other TC programs",
            beside_an_engine,
            policy_engines::check().map(|()| "no policy engine is in the way".into()),
        ),
        check(
            "socket hooks",
            Severity::Fatal,
            Sockets::new(options).map(|sockets| sockets.to_string()),
        ),
    ]
}

/// Stops at the first fatal problem, as the later ones often follow from it.
pub fn require(options: &Options) -> Result<()> {
    for check in preflight(options) {
        match check.severity {
            Severity::Fine => {}
            Severity::Warning => warn!("{}", check.detail),
            Severity::Fatal => bail!(check.detail),
        }
    }
    Ok(())
}

fn kernel() -> Result<String> {
    let version = KernelVersion::current()?;
    if !kernel_is_at_least(6, 1) {
        bail!("Linux {version} is too old: the datapath needs 6.1 or later");
    }
    Ok(format!("Linux {version}"))
}

fn privileges() -> Result<String> {
    const NET_ADMIN: u64 = 1 << 12;
    const SYS_ADMIN: u64 = 1 << 21;
    const PERFMON: u64 = 1 << 38;
    const BPF: u64 = 1 << 39;

    let effective = procfs::process::Process::myself()?.status()?.capeff;
    let needed = [
        ("CAP_NET_ADMIN", NET_ADMIN),
        ("CAP_BPF", BPF | SYS_ADMIN),
        ("CAP_PERFMON", PERFMON | SYS_ADMIN),
    ];
    let missing: Vec<_> = needed
        .iter()
        .filter(|(_, any)| effective & any == 0)
        .map(|(name, _)| *name)
        .collect();
    if !missing.is_empty() {
        bail!(
            "missing privileges: run as root, or grant {}",
            missing.join(", ")
        );
    }
    Ok("CAP_NET_ADMIN, CAP_BPF and CAP_PERFMON are granted".into())
}

fn pin_path(path: &Path) -> Result<String> {
    let path = std::path::absolute(path)?;
    let on_bpffs = path
        .ancestors()
        .find_map(|existing| statfs(existing).ok())
        .is_some_and(|found| found.filesystem_type() == BPF_FS_MAGIC);
    if !on_bpffs {
        bail!(
            "{} is not on a BPF file system: mount one (`mount -t bpf bpf /sys/fs/bpf`) or change --pin-path",
            path.display()
        );
    }
    pins::check_format(&path)?;
    Ok(format!("{} is on a BPF file system", path.display()))
}

fn forwarding() -> Result<String> {
    let is_on = |setting: &str| {
        fs::read_to_string(format!("/proc/sys/net/{setting}"))
            .is_ok_and(|value| value.trim() != "0")
    };
    match (is_on("ipv4/ip_forward"), is_on("ipv6/conf/all/forwarding")) {
        (true, true) => Ok("on for IPv4 and IPv6".into()),
        (true, false) => Ok("on for IPv4 only".into()),
        (false, true) => Ok("on for IPv6 only".into()),
        (false, false) => bail!(
            "IP forwarding is off, so no backend can be reached: set net.ipv4.ip_forward or \
             net.ipv6.conf.all.forwarding to 1, if the CNI does not"
        ),
    }
}
