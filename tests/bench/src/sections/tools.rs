//! ebpf-proxy alone, from files: how long each subcommand takes on a small node and on a very large one.

use std::process::Stdio;
use std::time::Instant;

use anyhow::{Result, ensure};
use proxy_lab::{Port, SERVER_PORT, SERVICE_PORT, Service, Source};

use super::{ENDPOINTS_EACH, nodeport};
use crate::cluster::Cluster;
use crate::contender::Contender::Tc;
use crate::load::wire::Wire;
use crate::options::{Options, SMALL_SIZE};
use crate::report::{Measure, Sheet};
use crate::rounds::{Entry, Rounds, alternate, progress};
use crate::station::Station;

const FLOWS_OF_A_SERVICE: u32 = 5;
const PORTS: u16 = 2000;
const FLOWS: Measure = Measure::cost("Flows on the node", "");

pub fn run(options: &Options, sheet: &mut Sheet) -> Result<()> {
    let mut cluster = Cluster::new(options, Source::Files, &[Tc])?;
    // The flows must outlast the commands.
    cluster.stations[0]
        .flags
        .push("--conntrack-udp-timeout=30m".into());
    let ports = (1..=PORTS).map(|port| Port::new(&format!("p{port}"), "TCP", port, SERVER_PORT));
    let wide = Service::cluster_ip().ports(ports.collect());
    let wide = wide.backends(&[cluster.stations[0].probe_backend(0)]);
    let node_port = nodeport::service();
    cluster.lab.write(&node_port)?;

    for size in [SMALL_SIZE, options.effort(50_000, 5000)] {
        if size > SMALL_SIZE {
            cluster.lab.write(&wide)?;
        }
        cluster.grow(size, ENDPOINTS_EACH)?;
        let station = &cluster.stations[0];
        open_flows(options, &cluster, &node_port, FLOWS_OF_A_SERVICE * size)?;
        let flows = Entry::new(Tc.label(), size, || {
            Ok([station.node.metric("ebpf_proxy_flows")?])
        });
        alternate(sheet, [FLOWS], Rounds::ONCE, [flows]);
        for (row, words) in commands(station, (size > SMALL_SIZE).then_some(&wide)) {
            if options.wants_row(row) {
                let entry = Entry::new(Tc.label(), size, || time(station, &words));
                alternate(
                    sheet,
                    [Measure::cost(row, "s")],
                    options.rounds(3, 1),
                    [entry],
                );
            }
        }
        let cleanup = Entry::new(Tc.label(), size, || {
            let start = Instant::now();
            station.stop().map(|()| [start.elapsed().as_secs_f64()])
        });
        alternate(
            sheet,
            [Measure::cost("`cleanup`", "s")],
            Rounds::ONCE,
            [cleanup],
        );
    }
    Ok(())
}

/// Each row's name and its command line.
fn commands(station: &Station, wide: Option<&Service>) -> Vec<(&'static str, String)> {
    let service = &station.probe_service;
    let (name, address) = (&service.name, station.ip(service.cluster_ip));
    let cgroup = station.node.cgroup().display();
    let mut commands = vec![
        ("`status`", "status".into()),
        ("`check`", format!("check --cgroup-root={cgroup}")),
        ("`services`", "services".into()),
        ("`services NAME`", format!("services {name}")),
        (
            "`services --address`",
            format!("services --address={address}"),
        ),
        ("`flows`", "flows".into()),
        ("`flows NAME`", format!("flows {name}")),
        ("`flows --summary`", "flows --summary".into()),
        ("`explain NAME`", format!("explain default/{name}")),
        (
            "`explain ADDRESS:PORT`",
            format!("explain {address}:{SERVICE_PORT}"),
        ),
        ("`bundle`", "bundle -".into()),
    ];
    commands.extend(wide.map(|wide| {
        (
            "`explain NAME`, of 2,000 ports",
            format!("explain default/{}", wide.name),
        )
    }));
    commands
}

/// In steps, between which the flow table grows.
fn open_flows(options: &Options, cluster: &Cluster, service: &Service, flows: u32) -> Result<()> {
    const STEP: usize = 20_000;
    progress(format!("Opening {flows} flows"));
    let (station, router) = (&cluster.stations[0], &cluster.lab.router);
    let wire = Wire::to(&station.node, router)?;
    let frames = nodeport::frames(station, router, service, flows)?;
    station.awake(|process| {
        frames.chunks(STEP).try_for_each(|frames| {
            wire.rate(frames, options.turn(250), options.timeout())?;
            station.await_idle(process)
        })
    })
}

fn time(station: &Station, words: &str) -> Result<[f64; 1]> {
    let mut command = station.node.cli_command(&Vec::from_iter(words.split(' ')));
    let start = Instant::now();
    let output = command.stdout(Stdio::null()).output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok([start.elapsed().as_secs_f64()])
}
