//! The command line, and how much effort it asks for.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Parser, Subcommand, value_parser};

use crate::contender::Contender;
use crate::load::Turn;
use crate::load::sockets::Job;
use crate::rounds::Rounds;
use crate::sections::Section;

/// The cluster size for which the targets are stated.
pub const FULL_SIZE: u32 = 10_000;
pub const SMALL_SIZE: u32 = 100;

pub fn workspace() -> &'static Path {
    let manifest = Path::new(env!("CARGO_MANIFEST_DIR"));
    manifest.ancestors().nth(2).unwrap_or(manifest)
}

/// Measures ebpf-proxy beside kube-proxy and beside no proxy at all
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", disable_help_subcommand = true)]
pub struct Options {
    /// What to measure [default: all but `large`]
    sections: Vec<Section>,

    /// A smaller cluster and fewer rounds
    #[arg(long)]
    pub quick: bool,

    /// Leave out the other contenders
    #[arg(long, value_delimiter = ',', value_name = "CONTENDERS")]
    only: Vec<Contender>,

    /// In `nodeport`, `pods`, `programs`, `files`, `tools` and `large`, leave out the rows whose name lacks this
    #[arg(long, value_name = "TEXT")]
    row: Option<String>,

    /// The largest cluster, except in `growth` [default: 10000; quick: 2000]
    #[arg(long, value_parser = value_parser!(u32).range(i64::from(SMALL_SIZE)..=50_000))]
    services: Option<u32>,

    /// How often each contender takes its turn [default: by row]
    #[arg(long, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: Option<u32>,

    /// The length of one turn of traffic [default: 0.05 to 1, by row]
    #[arg(long, value_parser = seconds)]
    seconds: Option<Duration>,

    /// Divide traffic by the sender's CPU time, for a rough comparison on a busy machine
    #[arg(long, conflicts_with = "publish")]
    cpu_clock: bool,

    /// How long a proxy may take to start, or to apply a change [default: 300; large: 90; quick: 30]
    #[arg(long, value_parser = seconds, value_name = "SECONDS")]
    timeout: Option<Duration>,

    /// The proxy-agent to measure [default: the release build]
    #[arg(long, env = "PROXY_AGENT", value_name = "PATH")]
    agent: Option<PathBuf>,

    /// Where the Markdown, the JSON and the charts go
    #[arg(long, value_name = "DIRECTORY", default_value_os_t = workspace().join("target/bench"))]
    pub output: PathBuf,

    /// Also replace these sections' results in docs/performance.md
    #[arg(long)]
    pub publish: bool,

    /// Measure nothing, and report an earlier run's results.json
    #[arg(long, value_name = "FILE", conflicts_with_all = ["sections", "quick", "only", "row"])]
    pub from: Option<PathBuf>,

    #[command(subcommand)]
    pub helper: Option<Helper>,
}

/// What the benchmark starts itself as.
#[derive(Subcommand)]
pub enum Helper {
    #[command(hide = true)]
    Sockets(Job),
}

impl Options {
    pub fn wants(&self, section: Section) -> bool {
        self.sections.contains(&section) || self.sections.is_empty() && section != Section::Large
    }

    pub fn enters(&self, contender: Contender) -> bool {
        self.only.is_empty() || self.only.contains(&contender)
    }

    pub fn wants_row(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        self.row
            .as_ref()
            .is_none_or(|text| name.contains(&text.to_lowercase()))
    }

    pub fn effort<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    pub fn services(&self) -> u32 {
        self.services.unwrap_or(self.effort(FULL_SIZE, 2000))
    }

    pub fn rounds(&self, full: u32, quick: u32) -> Rounds {
        Rounds {
            count: self.rounds.unwrap_or(self.effort(full, quick)),
            // Rounds that were asked for are all run.
            allowance: self
                .rounds
                .is_none()
                .then(|| Duration::from_secs(self.effort(45, 5))),
        }
    }

    /// `usual` is the row's length in milliseconds.
    pub fn turn(&self, usual: u64) -> Turn {
        Turn {
            length: self.seconds.unwrap_or(Duration::from_millis(usual)),
            cpu_clock: self.cpu_clock,
        }
    }

    pub fn timeout(&self) -> Duration {
        // iptables mode takes minutes to start at 10,000 Services, and the targets need it.
        self.timeout_or(300)
    }

    pub fn timeout_or(&self, seconds: u64) -> Duration {
        self.timeout
            .unwrap_or(Duration::from_secs(self.effort(seconds, 30)))
    }

    pub fn agent(&self) -> PathBuf {
        self.agent
            .clone()
            .unwrap_or_else(|| workspace().join("target/release/proxy-agent"))
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds @ 0.001..=3600.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected seconds, from 0.001 to 3600".into()),
    }
}
