//! `kubectl ebpf-proxy explain`: the client's node is asked first, and then the backends' nodes.

mod places;
mod report;
mod story;

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use proxy_common::Protocol;

use self::places::Client;
use self::report::Report;
use self::story::{FarEnd, Story};
use super::agents::{Cluster, Unanswered};
use crate::cli::explain::subject::Subject;
use crate::cli::filter::protocol;
use crate::cli::output::{Format, Output, write_json};
use crate::model::ObjectName;

/// What a node may spend waiting for its probes, beside `--timeout`.
const PROBING: Duration = Duration::from_secs(15);
/// Of more backends than this, those that fail are asked about first.
const MOST_FAR_ENDS: usize = 64;

#[derive(Args)]
pub struct Explain {
    /// The Service. Its PORT is a name or a number
    #[arg(value_name = "NAMESPACE/NAME[:PORT]", value_parser = Subject::parse)]
    subject: Subject,
    /// The client
    #[arg(long, value_name = "[NAMESPACE/]POD")]
    from: String,
    /// The client's namespace [default: the context's, or else the Service's]
    #[arg(long, short)]
    namespace: Option<String>,
    /// tcp, udp or sctp [default: each that the port has]
    #[arg(long, value_parser = protocol)]
    protocol: Option<Protocol>,
    /// Send the backends nothing
    #[arg(long)]
    no_probe: bool,
    #[command(flatten)]
    output: Output,
}

impl Explain {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let Subject::Service(service, _) = &self.subject else {
            bail!("name the Service as NAMESPACE/NAME; `proxy-agent explain` takes an address");
        };
        let client = Client::find(
            &cluster.client,
            &self.from,
            self.namespace.as_deref(),
            service,
        );
        let client = cluster.awaiting(client).await?;
        let mut stories = self.ask_near_end(cluster, &client).await?;
        let unanswered = self
            .ask_far_ends(cluster, service, &client, &mut stories)
            .await;
        stories
            .iter_mut()
            .for_each(|story| story.conclude(&client.node));
        let worst = stories
            .iter()
            .min_by_key(|it| it.outcome)
            .context("the agent has explained nothing")?;
        let report = Report {
            service: service.to_string(),
            client_pod: client.name,
            node: client.node,
            outcome: worst.outcome,
            cause: worst.cause.clone(),
            fix: worst.fix.clone(),
            connections: stories,
            unanswered,
        };
        let out = &mut io::stdout().lock();
        Ok(match self.output.format {
            Format::Json => write_json(out, &report),
            Format::Table => report.write(out),
        }?)
    }

    /// From each of the pod's addresses. The Service may lack one of their families.
    async fn ask_near_end(&self, cluster: &Cluster, client: &Client) -> Result<Vec<Story>> {
        let agents = cluster.agents(std::slice::from_ref(&client.node)).await?;
        let protocol = self.protocol.map(Protocol::name);
        let commands = Vec::from_iter(
            client
                .addresses
                .iter()
                .map(|&from| self.words(&self.subject, from, protocol)),
        );
        let calls = agents
            .values()
            .flat_map(|agent| commands.iter().map(move |words| (agent, &words[..])));
        let answers = cluster
            .ask::<Vec<Story>>(
                &Vec::from_iter(calls),
                cluster.timeout.saturating_add(PROBING),
            )
            .await;
        let lacks_family =
            |it: &Unanswered| it.error.contains("has no such port, protocol or family");
        let has_some = answers.iter().any(Result::is_ok);
        let answers = answers
            .into_iter()
            .filter(|it| !(has_some && it.as_ref().is_err_and(lacks_family)));
        let stories: Result<Vec<_>, _> = answers.collect();
        let stories =
            stories.map_err(|it| anyhow!("on the client's node, {}: {}", it.node, it.error))?;
        Ok(stories.into_iter().flatten().collect())
    }

    /// What cannot be found out there takes nothing from what the client's node has said.
    async fn ask_far_ends(
        &self,
        cluster: &Cluster,
        service: &ObjectName,
        client: &Client,
        stories: &mut [Story],
    ) -> Vec<Unanswered> {
        let backends = Vec::from_iter(
            stories
                .iter()
                .flat_map(|it| it.seen_as.keys())
                .map(|it| it.ip()),
        );
        let found = tokio::try_join!(
            places::of_backends(&cluster.client, service, &backends),
            cluster.agents(&[])
        );
        let (places, agents) = found.unwrap_or_else(|error| {
            eprintln!("warning: the backends' nodes are not asked: {error:#}");
            Default::default()
        });
        let mut wanted = Vec::new();
        for (index, story) in stories.iter().enumerate() {
            for (&backend, &from) in &story.seen_as {
                if let Some(place) = places
                    .get(&backend.ip())
                    .and_then(Option::as_ref)
                    .filter(|it| it.node != client.node)
                {
                    let mut words =
                        self.words(&Subject::Address(backend), from, story.protocol.as_deref());
                    words.insert(1, "--as-backend".into());
                    wanted.push((!story.fails_at(backend), index, backend, place, words));
                }
            }
        }
        wanted.sort_by_key(|&(works, ..)| works);
        wanted.truncate(MOST_FAR_ENDS);

        let mut unanswered = Vec::new();

        wanted.retain(|(.., place, _)| {
            let has_agent = agents.contains_key(&place.node);
            unanswered.extend(
                (!has_agent).then(|| Unanswered::new(&place.node, &anyhow!("it has no agent"))),
            );
            has_agent
        });
        let calls = Vec::from_iter(
            wanted
                .iter()
                .filter_map(|(.., place, words)| Some((agents.get(&place.node)?, &words[..]))),
        );
        let answers = cluster
            .ask(&calls, cluster.timeout.saturating_add(PROBING))
            .await;
        for (&(_, index, backend, place, _), answer) in wanted.iter().zip(answers) {
            match answer {
                Ok(checks) => stories[index].far_ends.push(FarEnd {
                    backend,
                    pod: place.pod.clone(),
                    node: place.node.clone(),
                    checks,
                }),
                Err(failure) => unanswered.push(failure),
            }
        }
        unanswered.sort_by(|a, b| a.node.cmp(&b.node));
        unanswered.dedup_by(|a, b| a.node == b.node);
        unanswered
    }

    fn words(&self, subject: &Subject, from: IpAddr, protocol: Option<&str>) -> Vec<String> {
        let mut words = vec!["explain".into(), format!("--from={from}")];
        words.extend(protocol.map(|it| format!("--protocol={it}")));
        words.extend(self.no_probe.then(|| "--no-probe".into()));
        words.extend(["--".into(), subject.to_string()]);
        words
    }
}
