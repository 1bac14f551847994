//! `kubectl ebpf-proxy flows`.

use std::io::{self, BufWriter, Write};
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::agents::{Cluster, Nodes, Unanswered, complaints};
use super::pods::{Ends, Pods};
use super::progress;
use crate::cli::filter::Filter;
use crate::cli::output::{Format, Output, duration, or_empty, printable, write_json, write_table};

#[derive(Args)]
pub struct Flows {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    nodes: Nodes,
    #[command(flatten)]
    output: Output,
}

/// As the node's own `flows` gives it, of whichever release.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Flow {
    service: Option<String>,
    protocol: String,
    client: SocketAddr,
    frontend: SocketAddr,
    backend: SocketAddr,
    state: String,
    age_seconds: Option<u64>,
    idle_seconds: Option<u64>,
    #[serde(flatten)]
    rest: serde_json::Map<String, Value>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    ends: Ends,
    #[serde(flatten)]
    flow: Flow,
}

#[derive(Serialize)]
struct Listing {
    flows: Vec<Row>,
    unanswered: Vec<Unanswered>,
}

impl Flows {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let agents = cluster.agents(&self.nodes.names).await?;
        let words = [vec!["flows".to_owned()], self.filter.arguments()].concat();
        let client = cluster.client.clone();
        let pods = tokio::spawn(async move { Pods::read(&client).await });
        let (answers, unanswered) = cluster
            .ask_all::<Vec<Flow>>(&agents, &words, cluster.timeout)
            .await;
        let pods = progress::during(pods, Pods::waiting).await?;
        let mut listing = Listing {
            flows: Vec::new(),
            unanswered,
        };
        for (node, flows) in answers {
            listing.flows.extend(flows.into_iter().map(|flow| Row {
                ends: pods.ends(&node, flow.client.ip(), flow.backend),
                flow,
            }));
        }
        let out = &mut BufWriter::new(io::stdout().lock());
        let header = [
            "NODE", "SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "BACKEND", "STATE", "AGE", "IDLE",
        ];
        match self.output.format {
            Format::Json => write_json(out, &listing),
            Format::Table => write_table(out, header, listing.flows.iter().map(Row::cells)),
        }?;
        out.flush()?;
        for complaint in complaints(&listing.unanswered) {
            eprintln!("warning: {complaint}");
        }
        ensure!(
            listing.unanswered.len() < agents.len(),
            "no node has answered"
        );
        Ok(())
    }
}

impl Row {
    fn cells(&self) -> [String; 9] {
        let Self { ends, flow } = self;
        [
            ends.node.clone(),
            or_empty(flow.service.as_ref()),
            flow.protocol.clone(),
            ends.client_with_port(flow.client),
            flow.frontend.to_string(),
            ends.backend(flow.backend),
            flow.state.clone(),
            or_empty(flow.age_seconds.map(duration)),
            or_empty(flow.idle_seconds.map(duration)),
        ]
        .map(|cell| printable(&cell))
    }
}
