//! The command line: the proxy itself, and a subcommand for each tool.

mod bundle;
mod check;
mod cleanup;
mod ejections;
mod explain;
mod fast_path;
mod filter;
mod flows;

mod latencies;
mod output;
mod pins;
mod plugin;
#[cfg(test)]
mod released;
mod run;
mod runtime;
mod services;
mod status;
mod trace;
mod view;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::config::{self, Flags};
use crate::logging;

const EXAMPLES: &str = "\
kube-proxy's other flags are accepted, and named in the log as having no meaning here.

Examples:
  proxy-agent --kubeconfig=/etc/kubernetes/proxy.conf --cluster-cidr=10.244.0.0/16
  proxy-agent --config=/var/lib/kube-proxy/config.conf --remove-kube-proxy-rules
  proxy-agent --from-files=./manifests --hostname-override=node-1
  proxy-agent status
  proxy-agent explain kube-system/kube-dns:53 --from=10.244.1.7";

/// A replacement for kube-proxy that translates Service addresses in eBPF.
///
/// With no subcommand it runs the proxy.
#[derive(Parser)]
#[command(name = "proxy-agent", after_help = EXAMPLES, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print the version
    #[arg(long, short = 'V', value_name = "raw", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    version: Option<String>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Say whether this node is healthy, on one screen
    Status(status::Status),
    /// List the Services on this node, with their frontends and backends
    Services(services::Services),
    /// List or delete the connections that this node is translating
    Flows(flows::Flows),
    /// Say where a connection would go, what would stop it, and how to fix that
    Explain(explain::Explain),
    /// Show new connections and dropped packets as they happen
    Trace(trace::Trace),
    /// Ask every node at once, through the API server. This is what `kubectl ebpf-proxy` runs
    Cluster(plugin::Plugin),
    /// Say whether this node can run the proxy, and what to fix
    Check(check::Check),
    /// Write an archive for a bug report
    Bundle(bundle::Bundle),
    /// Detach every program and remove every pin
    Cleanup(cleanup::Cleanup),
    /// Print a script that completes this command line in a shell
    #[command(after_help = "Example:\n  source <(proxy-agent completions bash)")]
    #[command(alias = "completion")]
    Completions { shell: Shell },
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Status(status) => status.run(),
            Self::Bundle(bundle) => bundle.run(),
            Self::Services(services) => services.run(),
            Self::Flows(flows) => flows.run(),
            Self::Explain(explain) => explain.run(),
            Self::Trace(trace) => trace.run(),
            Self::Cluster(plugin) => plugin.run(),
            Self::Check(check) => check.run(),
            Self::Cleanup(cleanup) => cleanup.run(),
            Self::Completions { shell } => completions(shell),
        }
    }
}

pub fn main() -> ExitCode {
    if let Some(plugin) = plugin::Plugin::if_called_as_one() {
        return plugin.run().map_or_else(report, |()| ExitCode::SUCCESS);
    }
    let cli = Cli::parse_from(std::env::args_os().map(config::normalize));
    let result = match (cli.command, cli.version.as_deref()) {
        // kube would log each error that the plugin reports.
        (Some(command @ Command::Cluster(_)), _) => command.run(),
        (Some(command), _) => {
            logging::Settings::default().install();
            command.run()
        }
        (None, Some("true" | "raw")) => version(),
        (None, _) => run::run(&cli.flags),
    };
    result.map_or_else(report, |()| ExitCode::SUCCESS)
}

fn report(error: anyhow::Error) -> ExitCode {
    // A reader such as `head` has seen enough.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        && error.chain().count() == 1
    {
        return ExitCode::SUCCESS;
    }
    if logging::is_json() {
        tracing::error!("{error:#}");
    } else {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}

fn version() -> Result<()> {
    Ok(writeln!(
        io::stdout(),
        "proxy-agent {}",
        env!("CARGO_PKG_VERSION")
    )?)
}

fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "proxy-agent", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
