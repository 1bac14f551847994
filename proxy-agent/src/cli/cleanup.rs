//! `proxy-agent cleanup`.

mod cluster;
mod daemon_sets;

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::thread::{park, sleep};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, Subcommand};

use super::pins::Pins;
use crate::bpf::flows::live_flows;
use crate::bpf::pins;
use crate::bpf::pins::has_links;
use crate::bpf::state::set_draining;
use crate::config::parse;
use crate::datapath::detach;
use crate::host::saved_sysctls;
use crate::source::api::learnt;
use crate::takeover::handback;
use crate::takeover::lease::Lease;
use crate::{nat, takeover, tunnel};

const EXAMPLES: &str = "\
Examples:
  proxy-agent cleanup                                    remove everything now
  proxy-agent cleanup --wait-for-kube-proxy --drain=10m  hand the node back, and first let our connections end
  proxy-agent cleanup cluster --kubeconfig=admin.conf    do that on every node, and delete the DaemonSet";

const POLL_PERIOD: Duration = Duration::from_secs(1);
/// How long a datagram that we have translated has for its answer, once we translate no more.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(after_help = EXAMPLES, args_conflicts_with_subcommands = true)]
pub struct Cleanup {
    #[command(subcommand)]
    command: Option<Command>,
    /// First leave new connections to whatever comes after us, and wait this long for ours to end
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    drain: Option<Duration>,
    /// Wait for a running agent to stop, instead of failing
    #[arg(long)]
    wait_for_agent: bool,
    /// Go on serving until kube-proxy has written its rules
    #[arg(long)]
    wait_for_kube_proxy: bool,
    /// The agent's, to remove what it has kept there too
    #[arg(long, value_name = "DIR")]
    state_path: Option<PathBuf>,
    #[command(flatten)]
    pins: Pins,
}

#[derive(Subcommand)]
enum Command {
    /// Uninstall: hand every node back to kube-proxy, clean it, and delete our objects
    Cluster(cluster::Cluster),
    /// Do nothing, for ever: a DaemonSet's pod needs a container that stays
    #[command(hide = true)]
    Pause,
}

impl Cleanup {
    pub fn run(self) -> Result<()> {
        match self.command {
            Some(Command::Cluster(cluster)) => cluster.run(),
            Some(Command::Pause) => loop {
                park();
            },
            None => self.clean_node(),
        }
    }

    fn clean_node(&self) -> Result<()> {
        let pin_path = &self.pins.pin_path;
        let is_serving = || has_links(pin_path);
        let mut progress = Progress::default();
        while self.wait_for_kube_proxy
            && is_serving()
            && let Some(family) = handback::family_without_rules(pin_path)?
        {
            progress.say(format!("waiting for kube-proxy's rules for {family}"));
            // IPVS takes connections before its rules masquerade them. Pin format 1 has no lease.
            _ = Lease::take(pin_path);
            sleep(POLL_PERIOD);
        }
        while self.wait_for_agent
            && pin_path.try_exists()?
            && let Err(error) = pins::Pins::claim(pin_path)
        {
            progress.say(format!("waiting: {error:#}"));
            sleep(POLL_PERIOD);
        }
        if let Some(limit) = self.drain
            && is_serving()
        {
            hand_back(pin_path, limit)?;
        }
        remove(pin_path, self.state_path.as_deref())
    }
}

pub fn remove(pin_path: &Path, state_path: Option<&Path>) -> Result<()> {
    if pin_path.try_exists()? {
        let _claim = pins::Pins::claim(pin_path)?;
        if has_links(pin_path) && handback::has_rules()? {
            saved_sysctls::leave_to_kube_proxy(pin_path)?;
        }
    }
    crate::cleanup::cleanup(pin_path)?;
    takeover::abandon()?;
    state_path.map_or(Ok(()), learnt::forget)?;
    say(&format!(
        "no program is attached, and nothing is pinned under {}",
        pin_path.display()
    ));
    Ok(())
}

fn hand_back(pin_path: &Path, limit: Duration) -> Result<()> {
    // A running agent would take new connections again.
    let claim = pins::Pins::claim(pin_path)?;
    set_draining(pin_path, true)?;
    nat::stop_translating()?;
    drain(pin_path, limit)?;
    tunnel::leave()?;
    detach::requests(&claim)?;
    sleep(LAST_ANSWERS);
    Ok(())
}

fn drain(pin_path: &Path, limit: Duration) -> Result<()> {
    let (start, mut reported) = (Instant::now(), 0);
    loop {
        let (open, left) = (live_flows(pin_path)?, limit.saturating_sub(start.elapsed()));
        if open == 0 {
            return Ok(());
        }
        if left.is_zero() {
            say(&format!(
                "time is up: cutting the connections that are still open ({open})"
            ));
            return Ok(());
        }
        if open != reported {
            say(&format!(
                "waiting up to {:.0}s for open connections to end ({open})",
                left.as_secs_f64()
            ));
            reported = open;
        }
        sleep(left.min(POLL_PERIOD));
    }
}

/// Says what is being waited for, when that changes.
#[derive(Default)]
struct Progress(String);

impl Progress {
    fn say(&mut self, line: String) {
        if line != self.0 {
            say(&line);
            self.0 = line;
        }
    }
}

/// A reader that has gone must not leave the node half drained.
fn say(line: &str) {
    let _ = writeln!(stdout(), "{line}");
}
