//! What other software pays for reading and changing the firewall, while 100 endpoints change a second.

use std::process::Stdio;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use proxy_lab::Node;

use super::churn;
use crate::cluster::Cluster;
use crate::contender::Contender;
use crate::options::Options;
use crate::report::{Bound, Measure, Sheet};
use crate::rounds::{Entry, alternate};
use crate::station::Station;

/// Each commit restarts a listing, so one may never end. It then counts as having taken this long.
const MOST_SECONDS: f64 = 20.0;
/// As a policy engine has them.
const RULES: u32 = 2000;

const COMMANDS: [(Measure, &str); 4] = [
    (
        Measure::cost("Under churn, iptables-save", "ms"),
        "iptables-nft-save",
    ),
    (
        Measure::cost("Under churn, nft adds a rule to another table", "ms"),
        "nft add rule ip others rules counter",
    ),
    (
        Measure::cost("Under churn, nft lists another table", "ms"),
        "nft list table ip others",
    ),
    (
        Measure::cost("Under churn, nft lists the ruleset, up to 20 s", "ms"),
        "nft list ruleset",
    ),
];

pub fn run(options: &Options, cluster: &Cluster, sheet: &mut Sheet) -> Result<()> {
    const CONTENDERS: [Contender; 2] = [Contender::Nftables, Contender::Tc];
    let (services, changes) = (cluster.size(), options.effort(1500, 300));
    for station in cluster.stations_of(&CONTENDERS) {
        _ = station.ensure_started();
        add_others_rules(&station.node)?;
    }
    for (measure, command) in COMMANDS {
        let entries = cluster.stations_of(&CONTENDERS).map(|station| {
            Entry::of_many(station.contender.label(), services, move || {
                station.awake(|_| time_under_churn(cluster, station, changes, command))
            })
        });
        alternate(sheet, [measure], options.rounds(2, 1), entries);
        let [theirs, ours] = CONTENDERS.map(|who| measure.of(who.label(), services));
        sheet.compare(ours, theirs, Bound::AtMost(1.0));
    }
    Ok(())
}

fn add_others_rules(node: &Node) -> Result<()> {
    let rules = (1..=RULES).map(|port| format!("-A OTHERS -p tcp --dport {port} -j DROP\n"));
    let rules = String::from_iter(rules);
    node.sh(format!(
        "iptables-nft-restore --noflush <<END\n*filter\n:OTHERS -\n{rules}COMMIT\nEND"
    ))?;
    node.nft("table ip others { chain rules {}; }")
}

/// Runs a command again and again. The changes go on until the last run has ended.
fn time_under_churn(
    cluster: &Cluster,
    station: &Station,
    changes: usize,
    command: &str,
) -> Result<Vec<[f64; 1]>> {
    let node = &station.node;
    let (start, length) = (Instant::now(), churn::INTERVAL * changes as u32);
    thread::scope(|scope| {
        let runs = scope.spawn(|| {
            let mut samples = Vec::new();
            while start.elapsed() < length {
                samples.push([time(node, command)?]);
                // Out of step with the proxy's commits, and leaving it some CPU.
                thread::sleep(churn::INTERVAL * 17);
            }
            Ok(samples)
        });
        while !runs.is_finished() {
            churn::change(cluster, station, 200)?;
        }
        runs.join().expect("timing does not panic")
    })
}

fn time(node: &Node, command: &str) -> Result<f64> {
    const TIMED_OUT: i32 = 124;
    let mut timeout = node.command("timeout");
    timeout
        .arg(MOST_SECONDS.to_string())
        .args(command.split(' '));
    let start = Instant::now();
    let status = timeout.stdout(Stdio::null()).status()?;
    ensure!(
        matches!(status.code(), Some(0 | TIMED_OUT)),
        "{command}: {status}"
    );
    Ok(start.elapsed().as_secs_f64().min(MOST_SECONDS) * 1000.0)
}
