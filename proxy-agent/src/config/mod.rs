//! What the agent is told at start: kube-proxy's flags and configuration file, and our own flags.

mod file;
mod flags;
mod gates;
mod note;
pub mod parse;
mod render;
mod resolve;
mod setting;
pub(crate) mod table;
#[cfg(test)]
mod tests;
mod values;
mod watch;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

pub use self::flags::{Flags, normalize};
pub use self::note::Note;
pub use self::table::DEFAULT_PIN_PATH;
pub use self::watch::changed;
use crate::host::sysctls;
use crate::logging;
use crate::model::{Defaults, FeatureGates};
use crate::options::Options;

/// What the flags and the file ask of this process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Startup {
    pub action: Action,
    pub config: Config,
    pub conntrack: sysctls::Settings,
    pub logging: logging::Settings,
    pub oom_score: i32,
    /// The `--config` file.
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Run,
    InitOnly,
    Cleanup,
    WriteConfig { path: PathBuf, text: String },
}

/// The running agent's configuration, with every value checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub node_name: String,
    /// `--bind-address`: stands in for the Node's primary address in its family.
    pub node_address: Option<IpAddr>,
    pub source: Source,
    pub state_path: Option<PathBuf>,
    pub datapath: Options,
    pub defaults: Defaults,
    pub gates: FeatureGates,
    pub sync_period: Duration,
    /// Between commits to nftables.
    pub min_sync_period: Duration,
    pub remove_kube_proxy_rules: bool,
    pub servers: Servers,
}

/// Where Services, EndpointSlices and the Node come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// With no `kubeconfig`, the pod's service account. `master` replaces the server's URL, and may list several.
    Api {
        kubeconfig: Option<PathBuf>,
        master: Option<String>,
    },
    Files(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Servers {
    /// `None` turns the server off.
    pub health: Option<SocketAddr>,
    pub metrics: Option<SocketAddr>,
    /// Stop when one of the two cannot listen, instead of trying again.
    pub hard_fail: bool,
    /// What `/proxyMode` answers.
    pub proxy_mode: &'static str,
}
