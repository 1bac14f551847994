//! The main rows again, in IPv6 and on an overlay. Each has a lab of its own, with few Services.

use anyhow::Result;
use proxy_lab::{Cni, Lab, Source, Stack};

use super::nodeport;
use super::pods::{Path, Row};
use crate::cluster::Cluster;
use crate::contender::Contender::{self, *};
use crate::load::sockets::Workload::{Bulk, Connections, Segments};
use crate::options::Options;
use crate::report::{Measure, Sheet};

const CONTENDERS: [Contender; 5] = [Limit, Iptables, Nftables, Tc, Xdp];

const IPV6: [Row; 3] = [
    Row::new(
        "IPv6, pod to ClusterIP, new connections",
        Connections,
        Path::SameNode,
    ),
    Row::new(
        "IPv6, pod to ClusterIP, round trips",
        Segments,
        Path::SameNode,
    ),
    Row::new("IPv6, pod to ClusterIP, bulk", Bulk, Path::SameNode),
];
const IPV6_NODE_PORT: Measure = Measure::rate("IPv6, NodePort, one flow", "kpps");
const OVERLAY: Row = Row::new(
    "To another node over VXLAN, round trips",
    Segments,
    Path::OtherNode,
);

pub fn run(options: &Options, sheet: &mut Sheet) -> Result<()> {
    let lab = || Lab::builder().source(Source::Api);
    let cluster = Cluster::on(lab().stack(Stack::V6Only), options, &CONTENDERS)?;
    let node_port = nodeport::service();
    cluster.lab.write(&node_port)?;
    for row in IPV6 {
        row.measure_and_judge(options, &cluster, sheet);
    }
    nodeport::measure(options, &cluster, &node_port, &[(IPV6_NODE_PORT, 1)], sheet)?;
    drop(cluster);

    let cluster = Cluster::on(
        lab().stack(Stack::V4Only).cni(Cni::Vxlan),
        options,
        &CONTENDERS[..4],
    )?;
    OVERLAY.measure_and_judge(options, &cluster, sheet);
    Ok(())
}
