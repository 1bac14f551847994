//! The sections, and the order in which they share labs.

mod churn;
mod dns;
mod failover;
mod files;
mod forwarding;
mod growth;
mod large;
mod latency;
mod networks;
mod nodeport;
mod others;
mod pods;
mod policies;
mod programs;
mod start;
mod steering;
mod tools;
mod updates;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use proxy_lab::Source;
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::contender::Contender::{self, *};
use crate::options::{Options, SMALL_SIZE};
use crate::report::Report;
use crate::rounds::progress;

const ENDPOINTS_EACH: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Section {
    /// Time and CPU for one endpoint change
    Updates,
    /// Cold start and memory
    Start,
    /// Packets through a NodePort to a remote backend
    Nodeport,
    /// Connections, packets and bulk between pods
    Pods,
    /// Pod traffic and an endpoint change under a CNI's rules and 100 policies
    Policies,
    /// The main rows in IPv6, and on an overlay
    Networks,
    /// A backend that dies and stays listed
    Failover,
    /// A hung or slow backend under `latency`, beside `lc` and HAProxy
    Latency,
    /// Queries lost when the node of a CoreDNS pod dies
    Dns,
    /// `tunnel` and `direct` beside `nat`
    Forwarding,
    /// Each program's size and time per packet
    Programs,
    /// What least connections and local preference buy
    Steering,
    /// ebpf-proxy alone, up to 50,000 Services and 500,000 endpoints
    Growth,
    /// ebpf-proxy alone: one change in a large file, or in a large Service
    Files,
    /// ebpf-proxy alone: each subcommand, at up to 50,000 Services, 250,000 flows and 2,000 ports
    Tools,
    /// 150,000 endpoints, and 100 changes a second
    Large,
}

impl Section {
    pub fn title(self) -> &'static str {
        match self {
            Self::Updates => "Endpoint changes",
            Self::Start => "Start and memory",
            Self::Nodeport => "NodePort",
            Self::Pods => "Pod traffic",
            Self::Policies => "With network policies",
            Self::Networks => "IPv6 and an overlay",
            Self::Failover => "Failover",
            Self::Latency => "A hung or slow backend",
            Self::Dns => "DNS",
            Self::Forwarding => "Forwarding",
            Self::Programs => "Programs",
            Self::Steering => "Steering",
            Self::Growth => "Growth",
            Self::Files => "From files",
            Self::Tools => "Subcommands",
            Self::Large => "A large cluster",
        }
    }

    /// Who takes part in the shared lab.
    fn contenders(self) -> &'static [Contender] {
        match self {
            Self::Updates | Self::Start | Self::Policies | Self::Steering => &Contender::PROXIES,
            Self::Nodeport => &[Limit, Iptables, Nftables, Tc, Xdp, Stack],
            Self::Pods => &[Limit, Iptables, Nftables, Tc, All, Stack],
            Self::Programs => &[Tc, Xdp],
            Self::Networks
            | Self::Failover
            | Self::Latency
            | Self::Dns
            | Self::Forwarding
            | Self::Growth
            | Self::Files
            | Self::Tools
            | Self::Large => &[],
        }
    }
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    run_in_shared_lab(options, report)?;
    if options.wants(Section::Start) {
        start::measure_dual_stack(options, report.sheet(Section::Start))?;
    }
    if options.wants(Section::Networks) {
        networks::run(options, report.sheet(Section::Networks))?;
    }
    if options.wants(Section::Failover) {
        failover::run(options, report.sheet(Section::Failover))?;
    }
    if options.wants(Section::Latency) {
        latency::run(options, report.sheet(Section::Latency))?;
    }
    if options.wants(Section::Dns) {
        dns::run(options, report.sheet(Section::Dns))?;
    }
    if options.wants(Section::Forwarding) && options.enters(Tc) {
        forwarding::run(options, report.sheet(Section::Forwarding))?;
    }
    if options.wants(Section::Growth) && options.enters(Tc) {
        growth::run(options, report.sheet(Section::Growth))?;
    }
    if options.wants(Section::Files) && options.enters(Tc) {
        files::run(options, report.sheet(Section::Files))?;
    }
    if options.wants(Section::Tools) && options.enters(Tc) {
        tools::run(options, report.sheet(Section::Tools))?;
    }
    if options.wants(Section::Large) {
        large::run(options, report.sheet(Section::Large))?;
    }
    report.sheets.retain(|sheet| !sheet.series.is_empty());
    ensure!(
        !report.sheets.is_empty(),
        "these sections have no such row or contender"
    );
    Ok(())
}

/// One cluster that grows, so that the API server is filled once and a proxy that has started
/// serves every section.
fn run_in_shared_lab(options: &Options, report: &mut Report) -> Result<()> {
    let wants = |section| options.wants(section);
    let takes_part = |contender: &Contender| {
        let mut sections = Section::value_variants().iter();
        options.enters(*contender)
            && sections.any(|&section| wants(section) && section.contenders().contains(contender))
    };
    let everyone = Contender::value_variants().iter().copied();
    let contenders: Vec<_> = everyone.filter(takes_part).collect();
    if contenders.is_empty() {
        return Ok(());
    }
    let times_the_api = wants(Section::Updates) || wants(Section::Start);
    let needs_api =
        times_the_api || wants(Section::Policies) || Contender::PEERS.iter().any(takes_part);
    let source = if needs_api {
        Source::Api
    } else {
        Source::Files
    };
    let mut cluster = Cluster::new(options, source, &contenders)?;
    let node_port = nodeport::service();
    cluster.lab.write(&node_port)?;

    if wants(Section::Steering) {
        steering::run(options, &cluster, report.sheet(Section::Steering))?;
    }
    let largest = options.services();
    let smaller = options.effort(&[SMALL_SIZE, 1000][..], &[SMALL_SIZE]);
    let smaller = smaller
        .iter()
        .filter(|&&size| times_the_api && size < largest);
    let at_size = [
        Section::Nodeport,
        Section::Pods,
        Section::Programs,
        Section::Policies,
    ];
    if !times_the_api && !at_size.into_iter().any(wants) {
        return Ok(());
    }
    for &size in smaller.chain([&largest]) {
        cluster.grow(size, ENDPOINTS_EACH)?;
        if wants(Section::Start) {
            start::measure(options, &cluster, report.sheet(Section::Start));
        }
        if wants(Section::Updates) {
            updates::measure(options, &cluster, report.sheet(Section::Updates));
        }
        if wants(Section::Pods) && size < largest {
            start_all(&cluster, Section::Pods);
            pods::measure_connections(options, &cluster, report.sheet(Section::Pods));
        }
    }
    if wants(Section::Start) {
        start::judge(report.sheet(Section::Start), largest);
    }
    if wants(Section::Updates) {
        updates::judge(report.sheet(Section::Updates), largest);
    }
    for section in at_size.into_iter().filter(|&section| wants(section)) {
        start_all(&cluster, section);
        let sheet = report.sheet(section);
        match section {
            Section::Nodeport => nodeport::run(options, &cluster, &node_port, sheet)?,
            Section::Pods => pods::run(options, &cluster, sheet),
            Section::Policies => policies::run(options, &cluster, sheet)?,
            _ => programs::run(options, &cluster, sheet),
        }
    }
    Ok(())
}

/// Before the rounds, so that a start does not count as a turn. A failure shows in each row.
fn start_all(cluster: &Cluster, section: Section) {
    for station in cluster.stations_of(section.contenders()) {
        if let Err(error) = station.ensure_started() {
            progress(format!("{}: {error:#}", station.contender.label()));
        }
    }
}
