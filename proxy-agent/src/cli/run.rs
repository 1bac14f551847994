//! Running the proxy: all that comes before the agent's loop, and what ends it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use super::cleanup;
use crate::config::{self, Action, Flags, Startup};
use crate::datapath::preflight::{Severity, preflight};
use crate::host::saved_sysctls;
use crate::takeover;

/// One for the loop and one for the servers. More would only cost memory on a large node.
const WORKER_THREADS: usize = 2;
/// Blocking work may be cut short at any point: the maps are valid after every write.
const SHUTDOWN_WAIT: Duration = Duration::from_millis(500);

pub fn run(flags: &Flags) -> Result<()> {
    let (startup, notes) = flags.resolve()?;
    startup.logging.install();
    for note in notes {
        warn!("{note}");
    }
    match &startup.action {
        Action::WriteConfig { path, text } => {
            fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
        }
        Action::InitOnly => startup
            .conntrack
            .apply()
            .into_iter()
            .next()
            .map_or(Ok(()), Err),
        Action::Cleanup => {
            takeover::remove_now(&startup.config)?;
            cleanup::remove(
                &startup.config.datapath.pin_path,
                startup.config.state_path.as_deref(),
            )
        }
        Action::Run => {
            // Before anything else can fail for the same cause and bury it.
            let mut checks = preflight(&startup.config.datapath).into_iter();
            if let Some(fatal) = checks.find(|check| check.severity == Severity::Fatal) {
                bail!(fatal.detail);
            }
            info!(
                version = env!("CARGO_PKG_VERSION"),
                node = startup.config.node_name,
                "starting ebpf-proxy"
            );
            crate::agent::memory::configure();
            prepare_node(&startup);
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .worker_threads(WORKER_THREADS)
                .enable_all()
                .build()
                .context("cannot start the runtime")?;
            let result = runtime.block_on(serve(flags, &startup));
            runtime.shutdown_timeout(SHUTDOWN_WAIT);
            result
        }
    }
}

/// Services are served without any of this, so a failure is only reported.
fn prepare_node(startup: &Startup) {
    let (score, pin_path) = (startup.oom_score, &startup.config.datapath.pin_path);
    let process = [
        fs::write("/proc/self/oom_score_adj", score.to_string())
            .with_context(|| format!("cannot set the OOM score to {score}")),
        raise_file_limit().context("cannot raise the limit on open files"),
    ];
    for failure in process
        .into_iter()
        .filter_map(Result::err)
        .chain(saved_sysctls::apply(&startup.conntrack, pin_path))
    {
        warn!("{failure:#}; going on without");
    }
}

/// Each `healthCheckNodePort` takes a socket for each address.
fn raise_file_limit() -> nix::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
}

async fn serve(flags: &Flags, startup: &Startup) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        result = crate::agent::run(&startup.config) => match result? {},
        () = config::changed(flags, startup) => bail!("the --config file has changed: exiting to be restarted with it"),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; the datapath goes on serving until `proxy-agent cleanup`");
    Ok(())
}
