//! `kubectl ebpf-proxy top`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::agents::{Cluster, Nodes, Unanswered, complaints};
use super::pods::{Ends, Pods};
use super::progress;
use crate::cli::filter::Filter;
use crate::cli::flows::summary::{HEADER, Total};
use crate::cli::output::{Format, Output, printable, write_table};
use crate::config::parse;

/// Pods and agents are listed again after this long.
const RELIST_PERIOD: Duration = Duration::from_secs(30);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(Args)]
#[command(
    after_help = "It covers the connections that are open, or have ended in the last minute."
)]
pub struct Top {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    nodes: Nodes,
    /// The time from one table to the next
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse::duration)]
    interval: Duration,
    /// Stop after so many tables [default: at Ctrl-C]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Show so many rows [default: as fit on a terminal, and otherwise all]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Table {
    time: Timestamp,
    rows: Vec<Row>,
    unanswered: Vec<Unanswered>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    ends: Ends,
    #[serde(flatten)]
    total: Total,
}

impl Top {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        ensure!(
            self.interval >= Duration::from_secs(1),
            "--interval must be 1s or more"
        );
        let words = [
            vec!["flows".into(), "--summary".into()],
            self.filter.arguments(),
        ]
        .concat();
        let (mut agents, mut pods) = (
            cluster.agents(&self.nodes.names).await?,
            progress::during(Pods::read(&cluster.client), Pods::waiting).await,
        );
        let mut listed = Instant::now();
        // So that a node which does not answer does not slow the table down.
        let limit = if self.count == Some(1) {
            cluster.timeout
        } else {
            cluster.timeout.min(self.interval)
        };
        for number in 1.. {
            let next = sleep(self.interval);
            let (answers, unanswered) = cluster.ask_all::<Vec<Total>>(&agents, &words, limit).await;
            let mut table = Table {
                time: Timestamp::now(),
                rows: Vec::new(),
                unanswered,
            };
            for (node, totals) in answers {
                table.rows.extend(totals.into_iter().map(|total| Row {
                    ends: pods.ends(&node, total.client, total.backend),
                    total,
                }));
            }
            table.rows.sort_by_key(|it| it.total.rank());
            self.print(&mut table, agents.len())?;
            if self.count == Some(number) {
                ensure!(
                    table.unanswered.len() < agents.len(),
                    "no node has answered"
                );
                break;
            }
            if listed.elapsed() > RELIST_PERIOD {
                // The table goes on through an outage of the API server, and names its error for each node.
                agents = cluster.agents(&self.nodes.names).await.unwrap_or(agents);
                (pods, listed) = (Pods::read(&cluster.client).await, Instant::now());
            }
            next.await;
        }
        Ok(())
    }

    fn print(&self, table: &mut Table, nodes: usize) -> io::Result<()> {
        let (mut text, all) = (Vec::new(), table.rows.len());
        if self.output.format == Format::Json {
            table.rows.truncate(self.limit.unwrap_or(all));
            serde_json::to_writer(&mut text, table)?;
        } else {
            let complaints = complaints(&table.unanswered);
            let is_live = io::stdout().is_terminal() && self.count != Some(1);
            let room = screen_lines()
                .filter(|_| is_live)
                .map(|lines| lines.saturating_sub(4 + complaints.len()));
            table.rows.truncate(self.limit.or(room).unwrap_or(all));
            let (start, answered) = (
                if is_live { CLEAR_SCREEN } else { "" },
                nodes - table.unanswered.len(),
            );
            writeln!(
                text,
                "{start}{:.0}: {} of {all} rows, from {answered} of {nodes} nodes",
                table.time,
                table.rows.len()
            )?;
            complaints
                .iter()
                .try_for_each(|line| writeln!(text, "{line}"))?;
            write_table(&mut text, HEADER, table.rows.iter().map(Row::cells))?;
        }
        writeln!(text)?;
        io::stdout().write_all(&text)
    }
}

impl Row {
    fn cells(&self) -> [String; 10] {
        let mut cells = self.total.cells();
        let [client, _, _, backend, ..] = &mut cells;
        (*client, *backend) = (
            self.ends.client(self.total.client),
            self.ends.backend(self.total.backend),
        );
        cells.map(|cell| printable(&cell))
    }
}

fn screen_lines() -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok()?;
    (size.ws_row != 0).then_some(size.ws_row.into())
}
