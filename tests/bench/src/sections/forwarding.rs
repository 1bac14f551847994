//! `tunnel` and `direct` beside `nat`, from outside through a NodePort to a pod on another node.

use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;

use anyhow::{Result, ensure};
use proxy_lab::{
    Family, Host, Lab, PATIENCE, Port, SERVER_PORT, SERVICE_PORT, Service, Source, eventually,
};

use super::nodeport::frames;
use crate::cluster::Cluster;
use crate::contender::Contender::{Tc, Xdp};
use crate::load::wire::{SINK_PORT, Wire};
use crate::options::Options;
use crate::report::{Bound, Measure, Sheet};
use crate::rounds::{Entry, alternate};
use crate::station::Station;

const MODES: [&str; 3] = ["nat", "tunnel", "direct"];
const ENTRY_NODE: [Measure; 2] = [
    Measure::rate("Through the entry node, TC", "kpps"),
    Measure::rate("Through the entry node, XDP", "kpps"),
];
const BOTH_NODES: Measure = Measure::rate("Through both nodes, on one CPU", "kpps");
const DOWNLOAD: Measure = Measure::cost("A download's bytes on the entry node", "%");
const DOWNLOAD_BYTES: u64 = 64 << 20;
const DOWNLOAD_PORT: u16 = 9003;

pub fn run(options: &Options, sheet: &mut Sheet) -> Result<()> {
    let cluster = Cluster::new(options, Source::Files, &[Tc, Xdp])?;
    let (lab, host) = (&cluster.lab, &cluster.lab.nodes[0]);
    let backend = &host.pods[0];
    let ports = vec![
        Port::new("udp", "UDP", SERVICE_PORT, SINK_PORT),
        Port::new("tcp", "TCP", SERVICE_PORT, SERVER_PORT),
    ];
    let service = |mode, ports| {
        Service::node_port()
            .ports(ports)
            .backends(&[backend])
            .annotate("forwarding", mode)
    };
    let services = MODES.map(|mode| service(mode, ports.clone()));
    let downloads = MODES.map(|mode| {
        service(
            mode,
            vec![Port::new("tcp", "TCP", SERVICE_PORT, DOWNLOAD_PORT)],
        )
    });
    services
        .iter()
        .chain(&downloads)
        .try_for_each(|service| lab.write(service))?;
    host.start_proxy(&[])?;
    host.await_proxy()?;
    for station in &cluster.stations {
        station.awake(|_| {
            eventually(|| {
                let answer = lab
                    .outside
                    .answer(services[1].on_node(&station.node, Family::V4.tcp()))?;
                ensure!(
                    answer.client.ip() == station.ip(lab.outside.ip),
                    "the tunnel is not ready"
                );
                Ok(())
            })
        })?;
    }

    let first = &cluster.stations[0];
    let entries = MODES.iter().zip(&downloads);
    let entries = entries.map(|(&mode, service)| {
        Entry::new(mode, 0, move || download(lab, first, service, backend))
    });
    alternate(sheet, [DOWNLOAD], options.rounds(3, 1), entries);
    sheet.require(DOWNLOAD.of("direct", 0), Bound::AtMost(5.0));

    let mut measure = |measure: Measure<'static>, station: &Station, wire: Wire| {
        let mut entries = Vec::new();
        for (mode, service) in MODES.into_iter().zip(&services) {
            let (frames, wire) = (frames(station, &lab.router, service, 1)?, &wire);
            entries.push(Entry::new(mode, 0, move || {
                Ok([wire.rate(&frames, options.turn(50), options.timeout())? / 1e3])
            }));
        }
        alternate(sheet, [measure], options.rounds(41, 11), entries);
        for mode in &MODES[1..] {
            sheet.compare(
                measure.of(mode, 0),
                measure.of("nat", 0),
                Bound::AtLeast(0.9),
            );
        }
        anyhow::Ok(())
    };
    measure(
        BOTH_NODES,
        first,
        Wire::through(&first.node, &lab.router, backend)?,
    )?;
    for (row, station) in ENTRY_NODE.into_iter().zip(&cluster.stations) {
        measure(row, station, Wire::to(&station.node, &lab.router)?)?;
    }
    Ok(())
}

/// What the entry node receives, as a share of what the client does.
fn download(lab: &Lab, station: &Station, service: &Service, backend: &Host) -> Result<[f64; 1]> {
    let received = || -> Result<f64> {
        let script = "ip -stats -json link show eth0 | jq '.[0].stats64.rx.bytes'";
        Ok(station.node.sh(script)?.trim().parse()?)
    };
    let listener =
        backend.enter(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, DOWNLOAD_PORT))?))?;
    let to = service.on_node(&station.node, Family::V4.tcp()).to;
    let before = received()?;
    let mut client = lab
        .outside
        .enter(|| Ok(TcpStream::connect_timeout(&to, PATIENCE)?))?;
    client.set_read_timeout(Some(PATIENCE))?;
    let (mut server, _) = listener.accept()?;
    server.set_write_timeout(Some(PATIENCE))?;
    let bytes = thread::scope(|scope| {
        scope.spawn(move || io::copy(&mut io::repeat(0).take(DOWNLOAD_BYTES), &mut server));
        io::copy(&mut client, &mut io::sink())
    })?;
    ensure!(
        bytes == DOWNLOAD_BYTES,
        "the download ended after {bytes} bytes"
    );
    Ok([100.0 * (received()? - before) / bytes as f64])
}
