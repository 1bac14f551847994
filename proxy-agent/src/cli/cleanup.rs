//! `proxy-agent cleanup`.

use std::io::{Write, stdout};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;

use super::Pins;
use crate::config::parse;
use crate::{datapath, takeover};

const EXAMPLES: &str = "\
Examples:
  proxy-agent cleanup                 remove everything now
  proxy-agent cleanup --drain=10m     with kube-proxy running again, first let our connections end";

const POLL_PERIOD: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Cleanup {
    /// First leave new connections to whatever comes after us, and wait this long for ours to end
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    drain: Option<Duration>,
    #[command(flatten)]
    pins: Pins,
}

impl Cleanup {
    pub fn run(self) -> Result<()> {
        let pin_path = &self.pins.pin_path;
        if let Some(limit) = self.drain
            && pin_path.join("settings").try_exists()?
        {
            drain(pin_path, limit)?;
        }
        remove(pin_path)
    }
}

pub fn remove(pin_path: &Path) -> Result<()> {
    datapath::cleanup(pin_path)?;
    takeover::abandon()?;
    say(&format!(
        "no program is attached, and nothing is pinned under {}",
        pin_path.display()
    ));
    Ok(())
}

fn drain(pin_path: &Path, limit: Duration) -> Result<()> {
    // A running agent would take new connections again.
    let _claim = datapath::Claim::claim(pin_path)?;
    datapath::set_draining(pin_path, true)?;
    let (start, mut reported) = (Instant::now(), 0);
    loop {
        let (open, left) = (
            datapath::live_flows(pin_path)?,
            limit.saturating_sub(start.elapsed()),
        );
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

/// A reader that has gone must not leave the node half drained.
fn say(line: &str) {
    let _ = writeln!(stdout(), "{line}");
}
