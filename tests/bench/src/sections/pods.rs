//! Traffic between two pods, through a ClusterIP and past it.

use anyhow::Result;
use proxy_lab::SERVICE_PORT;

use self::Path::*;
use super::Section;
use crate::cluster::{Cluster, in_parallel};
use crate::contender::Contender;
use crate::load::Turn;
use crate::load::sockets::LOAD_PORT;
use crate::load::sockets::Workload::{self, *};
use crate::options::Options;
use crate::report::{Bound, Measure, Sheet};
use crate::rounds::{Entry, Rounds, alternate};
use crate::station::Station;

#[derive(Clone, Copy)]
pub struct Row {
    pub measure: Measure<'static>,
    workload: Workload,
    path: Path,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    SameNode,
    OtherNode,
    /// Straight to a pod of the same node.
    NoService,
    /// From the node itself, to a pod of its own.
    FromNode,
}

pub const CONNECTIONS: Row = Row::new("Pod to ClusterIP, new connections", Connections, SameNode);
pub const SEGMENTS: Row = Row::new("Pod to ClusterIP, round trips", Segments, SameNode);
const DATAGRAMS: Row = Row::new("Pod to ClusterIP, UDP packets", Datagrams, SameNode);
const ROWS: [Row; 15] = [
    CONNECTIONS,
    Row::new(
        "Pod to ClusterIP, one request for each connection",
        Requests,
        SameNode,
    ),
    SEGMENTS,
    DATAGRAMS,
    Row::new("Pod to ClusterIP, bulk", Bulk, SameNode),
    Row::new("To another node, new connections", Connections, OtherNode),
    Row::new("To another node, round trips", Segments, OtherNode),
    Row::new("To another node, bulk", Bulk, OtherNode),
    Row::new("Not for a Service, new connections", Connections, NoService),
    Row::new("Not for a Service, round trips", Segments, NoService),
    Row::new("Not for a Service, UDP packets", Datagrams, NoService),
    Row::new("Not for a Service, bulk", Bulk, NoService),
    Row::new("Node to ClusterIP, new connections", Connections, FromNode),
    Row::new("Node to ClusterIP, round trips", Segments, FromNode),
    Row::new("Node to ClusterIP, bulk", Bulk, FromNode),
];
const ON_TWO_CPUS: [(&str, Row); 2] = [
    ("Two CPUs, new connections", CONNECTIONS),
    ("Two CPUs, UDP packets", DATAGRAMS),
];

impl Row {
    pub const fn new(name: &'static str, workload: Workload, path: Path) -> Self {
        let unit = match workload {
            Connections | Requests => "thousands a second",
            Segments | Datagrams => "kpps",
            Bulk => "Gbit/s",
        };
        Self {
            measure: Measure::rate(name, unit),
            workload,
            path,
        }
    }

    pub fn entry<'a>(
        self,
        cluster: &'a Cluster,
        station: &'a Station,
        services: u32,
        turn: Turn,
    ) -> Entry<'a, 1> {
        Entry::new(station.contender.label(), services, move || {
            Ok([self.rate(cluster, station, 1, turn)?])
        })
    }

    /// The sum over a client and a server on each of `cpus`.
    fn rate(self, cluster: &Cluster, station: &Station, cpus: usize, turn: Turn) -> Result<f64> {
        let (client, server, service) = match self.path {
            OtherNode => (
                station.client(),
                &cluster.lab.nodes[0].pods[0],
                &station.remote_service,
            ),
            FromNode => (&*station.node, &station.node.pods[1], &station.load_service),
            _ => (
                station.client(),
                &station.node.pods[1],
                &station.load_service,
            ),
        };
        let to = match self.path == NoService || station.contender == Contender::Limit {
            true => (station.ip(server.ip), LOAD_PORT),
            false => (station.ip(service.cluster_ip), SERVICE_PORT),
        };
        station.ensure_started()?;
        let rates = in_parallel(cpus, cpus, |cpu| {
            self.workload
                .rate(client, server, to.into(), cpu as u16, turn)
        });
        if matches!(self.workload, Connections | Requests) {
            station.flush_conntrack()?;
            cluster.lab.nodes[0].sh("conntrack --flush")?;
        }
        Ok(rates?.iter().sum::<f64>() / if self.workload == Bulk { 1e9 } else { 1e3 })
    }

    /// The fast path's other modes take part only where they differ from the default.
    fn is_for(self, contender: Contender) -> bool {
        match contender {
            Contender::All => self.path == NoService,
            Contender::Stack => matches!(self.path, SameNode | OtherNode),
            _ => true,
        }
    }

    pub fn measure(
        self,
        options: &Options,
        cluster: &Cluster,
        who: &[Contender],
        rounds: Rounds,
        sheet: &mut Sheet,
    ) {
        if !options.wants_row(self.measure.name) {
            return;
        }
        let entries = cluster
            .stations_of(who)
            .filter(|station| self.is_for(station.contender))
            .map(|station| self.entry(cluster, station, cluster.size(), options.turn(50)));
        alternate(sheet, [self.measure], rounds, entries);
    }

    pub fn measure_and_judge(self, options: &Options, cluster: &Cluster, sheet: &mut Sheet) {
        self.measure(
            options,
            cluster,
            Section::Pods.contenders(),
            options.rounds(31, 9),
            sheet,
        );
        self.judge(cluster, sheet);
    }

    pub fn judge(self, cluster: &Cluster, sheet: &mut Sheet) {
        let (measure, services) = (self.measure, cluster.size());
        let [for_connections, for_others] = match self.path {
            NoService => [1.0, 1.25],
            SameNode => [1.05, 1.35],
            OtherNode => [1.0, if self.workload == Bulk { 1.0 } else { 1.15 }],
            FromNode => [0.95, 0.97],
        };
        let least = Bound::AtLeast(if matches!(self.workload, Connections | Requests) {
            for_connections
        } else {
            for_others
        });
        if self.path == NoService {
            sheet.against_kube_proxy(measure, Contender::Tc, services, Bound::AtLeast(0.98));
            sheet.against_limit(measure, Contender::All, services, least);
        } else {
            sheet.against_kube_proxy(measure, Contender::Tc, services, least);
            sheet.against_kube_proxy(measure, Contender::Stack, services, Bound::AtLeast(0.92));
        }
    }
}

/// For the chart against cluster size. Only a flow's first packet looks for its Service.
pub fn measure_connections(options: &Options, cluster: &Cluster, sheet: &mut Sheet) {
    CONNECTIONS.measure(
        options,
        cluster,
        Section::Pods.contenders(),
        options.rounds(9, 3),
        sheet,
    );
}

pub fn run(options: &Options, cluster: &Cluster, sheet: &mut Sheet) {
    for row in ROWS {
        row.measure_and_judge(options, cluster, sheet);
    }
    for (name, row) in ON_TWO_CPUS
        .into_iter()
        .filter(|(name, _)| options.wants_row(name))
    {
        let (measure, turn) = (Measure::rate(name, "times one CPU's"), options.turn(150));
        let entries = cluster
            .stations_of(&[Contender::Limit, Contender::Nftables, Contender::Tc])
            .map(|station| {
                Entry::new(station.contender.label(), cluster.size(), move || {
                    Ok([row.rate(cluster, station, 2, turn)?
                        / row.rate(cluster, station, 1, turn)?])
                })
            });
        alternate(sheet, [measure], options.rounds(15, 5), entries);
        sheet.require_median(
            measure.of(Contender::Tc.label(), cluster.size()),
            Bound::AtLeast(1.8),
        );
    }
}
