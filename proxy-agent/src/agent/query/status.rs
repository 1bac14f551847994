//! What the agent tells `status`, `explain` and `bundle` of itself: on a socket while it runs, and
//! in a summary that it leaves among the pins for when it does not.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use hyper::Request;
use jiff::Timestamp;
use kube::Client;
use kube::client::Body;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::socket::{self, STATUS};
use crate::bpf::pins;
use crate::bpf::state::read_counters;
use crate::by_netfilter::{ByRule, Tally};
use crate::config::{Config, Source};
use crate::events::{OpenProblem, OpenProblems};
use crate::health::Health;
use crate::inspect::faults::{self, Found};
use crate::options::{FastPathMode, XdpMode};
use crate::source::api;

const PERIOD: Duration = Duration::from_secs(5);
/// Five minutes' worth.
const SAMPLES: usize = 60;
const API_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub version: String,
    pub mode: String,
    pub reads_files: bool,
    pub last_contact: Option<Timestamp>,
    pub cgroup_root: Option<PathBuf>,
    pub masquerade_mark: u32,
    pub max_services: u32,
    pub max_endpoints: u32,
    pub max_flows: u32,
    /// The cgroup's, in bytes, if that has lowered `max_flows`.
    pub memory_limit: Option<u64>,
    /// What is above these is recent.
    pub earlier_drops: Drops,
}

/// The counters of drops, at one time.
#[derive(Clone, Serialize, Deserialize)]
pub struct Drops {
    pub at: Timestamp,
    pub totals: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Live {
    pub is_synced: bool,
    /// As `/livez` has it.
    pub keeps_up: bool,
    /// Why a request to the API server has just failed.
    pub api_failure: Option<String>,
    pub last_contact: Option<Timestamp>,
    pub problems: Vec<OpenProblem>,
    #[serde(default)]
    pub by_netfilter: Vec<ByRule>,
    /// With no credential in them.
    pub settings: String,
}

pub struct Status {
    pub config: Config,
    pub health: Health,
    pub problems: OpenProblems,
    pub by_netfilter: Tally,
    pub api: Option<Api>,
}

pub type Api = (Client, api::Metrics);

impl Summary {
    /// `None` before an agent has left one.
    pub fn read(pin_path: &Path) -> Option<Self> {
        serde_json::from_str(&pins::read_summary(pin_path).ok()?).ok()
    }
}

/// `None` if no agent listens.
pub fn ask(pin_path: &Path) -> Result<Option<Live>> {
    socket::read(pin_path, STATUS)
}

impl Status {
    pub async fn serve(self: Arc<Self>) -> Infallible {
        let pin_path = &self.config.datapath.pin_path;
        tokio::select! {
            never = socket::serve(pin_path, STATUS, |stream| self.clone().answer(stream)) => never,
            never = self.keep_summary() => never,
        }
    }

    /// Those that the kernel does not show.
    pub fn faults(&self) -> Vec<Found> {
        let (is_synced, keeps_up) = (self.health.is_synced(), self.health.livez().passes);
        let mut found = Vec::from_iter(faults::of_agent(is_synced, self.last_contact(), keeps_up));
        found.extend(faults::of_problems(&self.problems.list()));
        found
    }

    async fn answer(self: Arc<Self>, mut stream: UnixStream) -> Result<()> {
        let live = Live {
            api_failure: self
                .try_api()
                .await
                .err()
                .map(|error| error.root_cause().to_string()),
            is_synced: self.health.is_synced(),
            keeps_up: self.health.livez().passes,
            last_contact: self.last_contact(),
            problems: self.problems.list(),
            by_netfilter: self.by_netfilter.by_rule(),
            settings: self.settings(),
        };
        Ok(stream.write_all(&serde_json::to_vec(&live)?).await?)
    }

    /// A quiet watch takes a minute to notice that its server is gone, and whoever asks wants to know now.
    async fn try_api(&self) -> Result<()> {
        let Some((client, _)) = &self.api else {
            return Ok(());
        };
        for list in [
            "/api/v1/services",
            "/apis/discovery.k8s.io/v1/endpointslices",
        ] {
            let request = Request::get(format!("{list}?limit=1")).body(Body::empty())?;
            let answer = tokio::time::timeout(API_TIMEOUT, client.send(request)).await;
            let status = answer
                .map_err(|_| anyhow!("no answer in {API_TIMEOUT:?}"))??
                .status();
            anyhow::ensure!(status.is_success(), "{status} for {list}");
        }
        Ok(())
    }

    fn last_contact(&self) -> Option<Timestamp> {
        let contact = self.api.as_ref()?.1.last_contact();
        contact
            .filter(|&at| at > SystemTime::UNIX_EPOCH)?
            .try_into()
            .ok()
    }

    /// The server's URL may hold a password or a token. All other credentials are in files.
    fn settings(&self) -> String {
        let mut config = self.config.clone();
        if let Source::Api {
            master: Some(url), ..
        } = &mut config.source
        {
            *url = hosts_of(url);
        }
        format!("{config:#?}\n")
    }

    async fn keep_summary(&self) -> Infallible {
        let pin_path = &self.config.datapath.pin_path;
        let mut last_contact = Summary::read(pin_path).and_then(|summary| summary.last_contact);
        let (mut samples, mut has_warned) = (VecDeque::new(), false);
        loop {
            last_contact = self.last_contact().or(last_contact);
            if let Err(error) = self.leave_summary(&mut samples, last_contact)
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("`status` will show less: {error:#}");
            }
            let is_synced = self.health.is_synced();
            tokio::select! {
                () = tokio::time::sleep(PERIOD) => {}
                () = self.health.synced(), if !is_synced => {}
            }
        }
    }

    fn leave_summary(
        &self,
        samples: &mut VecDeque<Drops>,
        last_contact: Option<Timestamp>,
    ) -> Result<()> {
        let options = &self.config.datapath;
        let counters = read_counters(&options.pin_path)?;
        if samples.len() > SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Drops {
            at: Timestamp::now(),
            totals: counters.drops().map(|(_, total)| total).collect(),
        });
        let summary = Summary {
            version: env!("CARGO_PKG_VERSION").into(),
            mode: self.mode(),
            reads_files: self.api.is_none(),
            last_contact,
            cgroup_root: options.cgroup_root.clone(),
            masquerade_mark: options.masquerade_mark,
            max_services: options.limits.services,
            max_endpoints: options.limits.endpoints,
            max_flows: options.limits.flows,
            memory_limit: options.memory_limit,
            earlier_drops: samples[0].clone(),
        };
        pins::write_summary(&options.pin_path, &serde_json::to_string(&summary)?)
    }

    fn mode(&self) -> String {
        let switch = |is_on| if is_on { "on" } else { "off" };
        let xdp = match self.config.datapath.xdp {
            XdpMode::Off => "off",
            XdpMode::Native => "native",
            XdpMode::Generic => "generic",
        };
        format!(
            "in place of {}, scheduler {}, fast path {}, XDP {xdp}, failover {}",
            self.config.servers.proxy_mode,
            self.config.defaults.scheduler.name(),
            match self.config.datapath.fast_path {
                FastPathMode::Off => "off",
                FastPathMode::Auto => "on",
                FastPathMode::All => "for all",
            },
            switch(self.config.datapath.failover),
        )
    }
}

/// A comma may also be part of a secret, so only what has a scheme begins another URL.
fn hosts_of(urls: &str) -> String {
    Vec::from_iter(urls.split(",http").map(host_of)).join(",")
}

fn host_of(url: &str) -> &str {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let rest = rest.rsplit('@').next().unwrap_or_default();
    rest.split('/').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_url_only_the_host_is_shown() {
        for url in [
            "api:6443",
            "https://me:se/cr@et@api:6443",
            "https://api:6443/secret?token=a@secret",
        ] {
            assert_eq!(hosts_of(url), "api:6443");
        }
        assert_eq!(hosts_of("https://a/?se,cret,https://b:1/secret"), "a,b:1");
    }
}
