//! What the agent is told at start: kube-proxy's flags and configuration file, and our own flags.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use proxy_common::Scheduler;

use crate::datapath;

/// A complete configuration, with every value checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub node_name: String,
    /// `--bind-address`: stands in for the Node's primary address in its family.
    pub node_address: Option<std::net::IpAddr>,
    pub source: Source,
    pub datapath: datapath::Options,
    /// For Services with no annotation, as is `prefer_local`.
    pub scheduler: Scheduler,
    pub prefer_local: bool,
    pub sync_period: Duration,
    pub remove_kube_proxy_rules: bool,
    pub servers: Servers,
}

/// Where Services, EndpointSlices and the Node come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// With no `kubeconfig`, the pod's service account. `master` replaces the server's URL.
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
