//! `kubectl ebpf-proxy`: the tools for a whole cluster. It runs them in the agents' pods, through the API
//! server and with the user's own rights.

mod agents;
mod exec;
mod explain;
mod flows;
mod kubeconfig;
mod pods;
mod progress;
mod status;
mod top;

use std::path::Path;

use anyhow::Result;
use clap::{Parser, Subcommand};

use self::agents::{Access, Cluster};
use super::runtime::block_on;

const EXAMPLES: &str = "\
Examples:
  kubectl ebpf-proxy status
  kubectl ebpf-proxy explain shop/web --from=shop/cart-7d4b9
  kubectl ebpf-proxy flows shop/web --output=json
  kubectl ebpf-proxy top --namespace=shop";

/// Ask ebpf-proxy on every node at once.
#[derive(Parser)]
#[command(name = "kubectl-ebpf_proxy", version, after_help = EXAMPLES)]
pub struct Plugin {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    access: Access,
}

#[derive(Subcommand)]
enum Command {
    /// Give a line for each node, the unhealthy first
    Status(status::Status),
    /// Say why a pod does not reach a Service, asking its node and the backends'
    Explain(explain::Explain),
    /// List every node's connections, with the pods' names
    Flows(flows::Flows),
    /// Show who talks to which Service and backend, and how that goes
    Top(top::Top),
}

impl Plugin {
    /// kubectl finds a plugin by the name of its file.
    pub fn if_called_as_one() -> Option<Self> {
        let program = std::env::args_os().next()?;
        let is_plugin = Path::new(&program)
            .file_name()?
            .to_str()?
            .starts_with("kubectl-");
        let words = ["kubectl ebpf-proxy".into()]
            .into_iter()
            .chain(std::env::args_os().skip(1));
        is_plugin.then(|| Self::parse_from(words))
    }

    pub fn run(self) -> Result<()> {
        block_on(async {
            let cluster = Cluster::connect(self.access).await?;
            match self.command {
                Command::Status(status) => status.run(&cluster).await,
                Command::Explain(explain) => explain.run(&cluster).await,
                Command::Flows(flows) => flows.run(&cluster).await,
                Command::Top(top) => top.run(&cluster).await,
            }
        })
    }
}
