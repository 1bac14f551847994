//! Finding the agents, and asking many of them at once.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::client::ClientBuilder;
use kube::{Api, Client};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tower::util::MapRequestLayer;

use super::exec::{Agent, offer_v4, plainly, silence};
use super::{kubeconfig, progress};
use crate::cli::output::{printable, some_of};
use crate::config::parse;

const SELECTOR: &str = "app.kubernetes.io/name=ebpf-proxy";
/// So many calls are begun at a time, to spare the API server.
const AT_ONCE: usize = 64;
/// A call that takes longer goes on, and leaves its turn to the next.
const TURN: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
#[command(next_help_heading = "Reaching the agents")]
pub struct Access {
    /// The kubeconfig to use [default: as kubectl finds it]
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
    /// A group of that user's. It may be repeated
    #[arg(
        long = "as-group",
        global = true,
        value_name = "GROUP",
        requires = "user"
    )]
    groups: Vec<String>,
    /// Where the agents' pods are
    #[arg(
        long,
        global = true,
        value_name = "NAMESPACE",
        default_value = "kube-system"
    )]
    agent_namespace: String,
    /// How long a node may take to answer
    #[arg(long, global = true, value_name = "DURATION", default_value = "10s", value_parser = parse::duration)]
    timeout: Duration,
}

#[derive(Args)]
pub struct Nodes {
    /// Only these nodes
    #[arg(long = "node", value_name = "NAME", value_delimiter = ',')]
    pub names: Vec<String>,
}

pub struct Cluster {
    pub client: Client,
    pub timeout: Duration,
    namespace: String,
    server: String,
}

#[derive(Serialize)]
pub struct Unanswered {
    pub node: String,
    pub error: String,
}

impl Cluster {
    pub async fn connect(access: Access) -> Result<Self> {
        let config = kubeconfig::load(access.kubeconfig, access.context).await;
        let mut config = config.context("cannot use the kubeconfig")?;
        if access.user.is_some() {
            (
                config.auth_info.impersonate,
                config.auth_info.impersonate_groups,
            ) = (access.user, Some(access.groups));
        }
        let server = config
            .cluster_url
            .authority()
            .map(ToString::to_string)
            .unwrap_or_default();
        config.connect_timeout = Some(access.timeout.max(CONNECT_TIMEOUT));
        // The API server gives 503 for a kubelet that it cannot reach, and asking again would only delay that.
        (config.default_retry, config.read_timeout) =
            (false, Some(REQUEST_TIMEOUT.saturating_add(access.timeout)));
        // Each call takes a connection. If this fails, only a very large cluster notices.
        if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
            _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        }
        let client = ClientBuilder::try_from(config).context("cannot set up the API client")?;
        Ok(Self {
            client: client.with_layer(&MapRequestLayer::new(offer_v4)).build(),
            timeout: access.timeout,
            namespace: access.agent_namespace,
            server,
        })
    }

    /// For what only the API server does. An error names it.
    pub async fn awaiting<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let server = format!("the API server at {}", self.server);
        let answer = progress::during(request, || format!("waiting for {server}")).await;
        answer.with_context(|| format!("asking {server}"))
    }

    /// By their nodes. With no `nodes` given, all of them.
    pub async fn agents(&self, nodes: &[String]) -> Result<BTreeMap<String, Agent>> {
        let mut wanted = ListParams::default().labels(SELECTOR);
        if let [node] = nodes {
            wanted = wanted.fields(&format!("spec.nodeName={node}"));
        }
        let namespace = &self.namespace;
        let list = async {
            let pods = Api::<Pod>::namespaced(self.client.clone(), namespace)
                .list(&wanted)
                .await;
            pods.map_err(plainly)
                .with_context(|| format!("cannot list the agents' pods in {namespace}"))
        };
        let pods = self.awaiting(list).await?;
        let mut found = Vec::from_iter(pods.into_iter().filter_map(Agent::of));
        // During an update a node may have two.
        found.sort_by_key(|it| it.obstacle.is_none());
        let chosen = found
            .into_iter()
            .filter(|it| nodes.is_empty() || nodes.contains(&it.node));
        let agents = BTreeMap::from_iter(chosen.map(|it| (it.node.clone(), it)));
        let lacking = Vec::from_iter(nodes.iter().filter(|it| !agents.contains_key(*it)));
        ensure!(
            lacking.is_empty(),
            "no agent's pod in {namespace} is on {}",
            some_of(&lacking)
        );
        ensure!(
            !agents.is_empty(),
            "no pod in {namespace} has the label {SELECTOR}: give the --agent-namespace"
        );
        Ok(agents)
    }

    /// Runs a subcommand in each of these agents, and gives what they print, in the same order.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        calls: &[(&Agent, &[String])],
        limit: Duration,
    ) -> Vec<Result<T, Unanswered>> {
        let (turns, done) = (&Semaphore::new(AT_ONCE), &Cell::new(0));
        let answers = calls.iter().map(|&(agent, words)| async move {
            let turn = turns.acquire().await;
            let mut call = pin!(timeout(limit, agent.run(&self.client, words, self.timeout)));
            let early = timeout(TURN, &mut call).await;
            drop(turn);
            let answer = match early {
                Ok(answer) => answer,
                Err(_) => call.await,
            };
            done.set(done.get() + 1);
            let answer = answer.unwrap_or_else(|_| Err(silence(limit)));
            answer.map_err(|error| Unanswered::new(&agent.node, &error))
        });
        let tell = || format!("asking the agents: {} of {} done", done.get(), calls.len());
        progress::during(join_all(answers), tell).await
    }

    /// The same subcommand in all. The answers come with their nodes.
    pub async fn ask_all<T: DeserializeOwned>(
        &self,
        agents: &BTreeMap<String, Agent>,
        words: &[String],
        limit: Duration,
    ) -> (Vec<(String, T)>, Vec<Unanswered>) {
        let calls = Vec::from_iter(agents.values().map(|agent| (agent, words)));
        let (mut answers, mut unanswered) = (Vec::new(), Vec::new());
        for (node, answer) in agents.keys().zip(self.ask(&calls, limit).await) {
            match answer {
                Ok(answer) => answers.push((node.clone(), answer)),
                Err(failure) => unanswered.push(failure),
            }
        }
        (answers, unanswered)
    }
}

impl Unanswered {
    pub fn new(node: &str, error: &anyhow::Error) -> Self {
        Self {
            node: node.into(),
            error: printable(&format!("{error:#}")),
        }
    }
}

/// A line for each cause, since all nodes may have the same.
pub fn complaints(unanswered: &[Unanswered]) -> Vec<String> {
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    for Unanswered { node, error } in unanswered {
        causes.entry(error).or_default().push(&**node);
    }
    let lines = causes
        .into_iter()
        .map(|(error, nodes)| format!("no answer from {}: {error}", nodes.join(", ")));
    lines.collect()
}
