//! Pod traffic and an endpoint change on a node that has a CNI's usual rules and 100 network policies.

use anyhow::Result;
use proxy_lab::address::PODS;

use super::pods::{Path, Row};
use super::updates;
use crate::cluster::Cluster;
use crate::contender::Contender;
use crate::load::sockets::Workload::{Connections, Segments};
use crate::options::Options;
use crate::report::{Bound, Measure, Sheet};
use crate::rounds::{Rounds, alternate};
use crate::station::Station;

const POLICIES: u16 = 100;
/// Each of a pod's new connections meets this many on its way out, and as many on its way in.
const POLICIES_OF_A_POD: u16 = 10;

const ROWS: [Row; 2] = [
    Row::new(
        "With 100 policies, new connections",
        Connections,
        Path::SameNode,
    ),
    Row::new("With 100 policies, round trips", Segments, Path::SameNode),
];
const CHANGE: [Measure; 3] = [
    Measure::cost("With 100 policies, an endpoint change", "ms"),
    Measure::cost("With 100 policies, CPU per endpoint change", "ms"),
    Measure::cost("With 100 policies, the API write alone", "ms"),
];

/// The rules stay, so no other section may follow in this lab.
pub fn run(options: &Options, cluster: &Cluster, sheet: &mut Sheet) -> Result<()> {
    for station in cluster.stations_of(&Contender::PROXIES) {
        let rules = rules(station);
        station.node.sh(format!(
            "iptables-restore --noflush <<'RULES'\n{rules}RULES"
        ))?;
    }
    // A change also waits for each proxy to have taken the rules in.
    alternate(sheet, CHANGE, Rounds::ONCE, updates::entries(cluster));
    sheet.against_kube_proxy(
        CHANGE[0],
        Contender::Tc,
        cluster.size(),
        Bound::AtLeast(200.0),
    );
    for row in ROWS {
        row.measure(
            options,
            cluster,
            &Contender::PROXIES,
            options.rounds(31, 9),
            sheet,
        );
        row.judge(cluster, sheet);
    }
    Ok(())
}

/// As a policy engine lays them out in iptables: a chain for each policy, and one for each pod that tries its
/// policies in turn. Only the last of the measured pods' policies allows their traffic.
fn rules(station: &Station) -> String {
    const ALLOWED: &str = "0x10000/0x10000";
    let pods = PODS.cidr(station.family);
    let (mut chains, mut rules) = (String::new(), String::new());
    for policy in 1..=POLICIES {
        let ports = match policy {
            POLICIES => "1024:65535".into(),
            _ => format!("{policy},{}", 500 + policy),
        };
        chains += &format!(":policy-{policy} - [0:0]\n");
        for protocol in ["tcp", "udp"] {
            rules += &format!(
                "-A policy-{policy} -s {pods} -p {protocol} -m multiport --dports {ports} -j MARK --set-xmark {ALLOWED}\n"
            );
        }
    }
    let workloads = POLICIES / POLICIES_OF_A_POD;
    for workload in 1..=workloads {
        let chain = format!("workload-{workload}");
        let device = if workload == workloads {
            "pod+".into()
        } else {
            format!("other{workload}")
        };
        chains += &format!(":{chain} - [0:0]\n");
        rules += &format!(
            "-A cni-forward -i {device} -j {chain}\n\
             -A cni-forward -o {device} -j {chain}\n\
             -A {chain} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n\
             -A {chain} -m conntrack --ctstate INVALID -j DROP\n\
             -A {chain} -j MARK --set-xmark 0/0x10000\n"
        );
        for policy in (workload - 1) * POLICIES_OF_A_POD + 1..=workload * POLICIES_OF_A_POD {
            rules += &format!(
                "-A {chain} -j policy-{policy}\n-A {chain} -m mark --mark {ALLOWED} -j RETURN\n"
            );
        }
        rules += &format!("-A {chain} -j DROP\n");
    }
    format!(
        "*raw\n\
         -A PREROUTING -i pod+ -m rpfilter --validmark --invert -j DROP\n\
         COMMIT\n\
         *mangle\n\
         -A PREROUTING -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n\
         COMMIT\n\
         *filter\n\
         :cni-forward - [0:0]\n\
         {chains}{rules}\
         -I FORWARD -j cni-forward\n\
         -A FORWARD -m mark --mark {ALLOWED} -j ACCEPT\n\
         COMMIT\n"
    )
}
