//! Traffic between two pods of one node, through a ClusterIP and past it.

use proxy_lab::SERVICE_PORT;

use super::Section;
use crate::cluster::Cluster;
use crate::contender::Contender;
use crate::load::Turn;
use crate::load::sockets::{LOAD_PORT, Workload};
use crate::options::Options;
use crate::report::{Bound, Measure, Sheet};
use crate::rounds::{Entry, Rounds, alternate};
use crate::station::{Station, v4};

#[derive(Clone, Copy)]
pub struct Row {
    pub measure: Measure<'static>,
    workload: Workload,
    /// Otherwise straight to the pod.
    to_service: bool,
}

pub const CONNECTIONS: Row = Row::new(
    "Pod to ClusterIP, new connections",
    Workload::Connections,
    true,
);
pub const SEGMENTS: Row = Row::new("Pod to ClusterIP, TCP packets", Workload::Segments, true);
const ROWS: [Row; 8] = [
    CONNECTIONS,
    SEGMENTS,
    Row::new("Pod to ClusterIP, UDP packets", Workload::Datagrams, true),
    Row::new("Pod to ClusterIP, bulk", Workload::Bulk, true),
    Row::new(
        "Not for a Service, new connections",
        Workload::Connections,
        false,
    ),
    Row::new("Not for a Service, TCP packets", Workload::Segments, false),
    Row::new("Not for a Service, UDP packets", Workload::Datagrams, false),
    Row::new("Not for a Service, bulk", Workload::Bulk, false),
];

impl Row {
    const fn new(name: &'static str, workload: Workload, to_service: bool) -> Self {
        let unit = match workload {
            Workload::Connections => "thousands a second",
            Workload::Segments | Workload::Datagrams => "kpps",
            Workload::Bulk => "Gbit/s",
        };
        Self {
            measure: Measure::rate(name, unit),
            workload,
            to_service,
        }
    }

    pub fn entry(self, station: &Station, services: u32, turn: Turn) -> Entry<'_, 1> {
        let [client, server] = &station.node.pods;
        let to = if self.to_service && station.contender != Contender::Limit {
            (v4(station.load_service.cluster_ip), SERVICE_PORT)
        } else {
            (v4(server.ip), LOAD_PORT)
        };
        Entry::new(station.contender.label(), services, move || {
            station.ensure_started()?;
            let rate = self.workload.rate(client, server, to.into(), turn);
            if self.workload == Workload::Connections {
                station.flush_conntrack()?;
            }
            Ok([rate?
                / if self.workload == Workload::Bulk {
                    1e9
                } else {
                    1e3
                }])
        })
    }

    /// Socket hooks leave UDP and other destinations to TC.
    fn suits_socket_hooks(self) -> bool {
        self.to_service && self.workload != Workload::Datagrams
    }

    fn measure(self, options: &Options, cluster: &Cluster, rounds: Rounds, sheet: &mut Sheet) {
        if !options.wants_row(self.measure.name) {
            return;
        }
        let entries = cluster
            .stations_of(Section::Pods.contenders())
            .filter(|station| station.contender != Contender::SocketLb || self.suits_socket_hooks())
            .map(|station| self.entry(station, cluster.size(), options.turn(50)));
        alternate(sheet, [self.measure], rounds, entries);
    }
}

/// For the chart against cluster size. Only a flow's first packet looks for its Service.
pub fn measure_connections(options: &Options, cluster: &Cluster, sheet: &mut Sheet) {
    CONNECTIONS.measure(options, cluster, options.rounds(9, 3), sheet);
}

pub fn run(options: &Options, cluster: &Cluster, sheet: &mut Sheet) {
    let services = cluster.size();
    for row in ROWS {
        row.measure(options, cluster, options.rounds(31, 9), sheet);
        if row.to_service {
            let least = if row.workload == Workload::Connections {
                1.0
            } else {
                1.2
            };
            sheet.against_kube_proxy(row.measure, Contender::Tc, services, Bound::AtLeast(least));
            sheet.against_limit(
                row.measure,
                Contender::SocketLb,
                services,
                Bound::AtLeast(0.98),
            );
        } else {
            sheet.against_limit(row.measure, Contender::Tc, services, Bound::AtLeast(0.97));
        }
    }
}
