//! Packets from outside, through a NodePort, to backends on another node.

use std::net::SocketAddr;
use std::ops::Range;

use anyhow::Result;
use proxy_lab::address::Subnet;
use proxy_lab::{Endpoint, Host, Port, SERVICE_PORT, Service};

use super::Section;
use crate::cluster::Cluster;
use crate::contender::Contender;
use crate::load::frames::{Device, Frame, outside_client};
use crate::load::wire::{self, SINK_PORT, Wire};
use crate::options::Options;
use crate::report::{Bound, Measure, Sheet};
use crate::rounds::{Entry, alternate};
use crate::station::Station;

const ONE_FLOW: Measure = Measure::rate("NodePort, one flow", "kpps");
const NO_CHECKSUM: Measure = Measure::rate("NodePort, one flow with no checksum", "kpps");
const MANY_FLOWS: Measure = Measure::rate("NodePort, 100,000 flows", "kpps");

pub const FLOWS: u32 = 100_000;
/// With fewer, 100,000 flows would use up most of the ports that source NAT has.
const BACKENDS: u32 = 8;
/// Its pods are routed to the router, where the sink is.
const ABSENT_NODE: u8 = 200;

pub fn service() -> Service {
    let pods = (1..=BACKENDS).map(|number| Subnet::pods_of(ABSENT_NODE).host(number));
    Service::node_port()
        .ports(vec![Port::new("udp", "UDP", SERVICE_PORT, SINK_PORT)])
        .endpoints(pods.map(Endpoint::at))
}

pub fn backend(station: &Station) -> SocketAddr {
    SocketAddr::new(station.ip(Subnet::pods_of(ABSENT_NODE).host(1)), SINK_PORT)
}

pub fn run(
    options: &Options,
    cluster: &Cluster,
    service: &Service,
    sheet: &mut Sheet,
) -> Result<()> {
    measure(
        options,
        cluster,
        service,
        &[(ONE_FLOW, 1), (NO_CHECKSUM, 1), (MANY_FLOWS, FLOWS)],
        sheet,
    )
}

/// Each row has its number of flows.
pub fn measure(
    options: &Options,
    cluster: &Cluster,
    service: &Service,
    rows: &[(Measure<'static>, u32)],
    sheet: &mut Sheet,
) -> Result<()> {
    let (router, services) = (&cluster.lab.router, cluster.size());
    let mut wires = Vec::new();
    let mut reflectors = Vec::new();
    for station in cluster.stations_of(Section::Nodeport.contenders()) {
        wires.push((station, Wire::to(&station.node, router)?));
        if station.contender == Contender::Limit {
            reflectors.push(wire::attach("reflector", &station.node, "eth0")?);
        }
    }
    for &(measure, flows) in rows {
        // Many flows all send their samples at once, so a turn lasts from one such time to the next.
        let (turn, rounds, targets) = match flows {
            1 => (options.turn(50), options.rounds(41, 11), [1.7, 2.1, 0.92]),
            _ => (options.turn(3000), options.rounds(3, 1), [1.5, 2.0, 0.92]),
        };
        if !options.wants_row(measure.name) {
            continue;
        }
        let mut entries = Vec::new();
        for (station, wire) in &wires {
            let mut frames = frames(station, router, service, flows)?;
            if measure.name == NO_CHECKSUM.name {
                const UDP_CHECKSUM: Range<usize> = 40..42;
                frames
                    .iter_mut()
                    .for_each(|frame| frame[UDP_CHECKSUM].fill(0));
            }
            entries.push(Entry::new(station.contender.label(), services, move || {
                station.ensure_started()?;
                if station.contender.is_ours() && flows > 1 {
                    // The flow tables and the cache grow in several steps, and shrink during others' long turns.
                    let steps = if station.contender == Contender::Stack {
                        1
                    } else {
                        3
                    };
                    station.awake(|process| {
                        (0..steps).try_for_each(|_| {
                            // A failure shows in the turn itself.
                            let _ = wire.rate(&frames, turn, options.timeout());
                            station.await_idle(process)
                        })
                    })?;
                }
                let rate = wire.rate(&frames, turn, options.timeout());
                if flows > 1 {
                    station.flush_conntrack()?;
                }
                Ok([rate? / 1e3])
            }));
        }
        alternate(sheet, [measure], rounds, entries);
        for (ours, least) in [Contender::Tc, Contender::Xdp, Contender::Stack]
            .into_iter()
            .zip(targets)
        {
            sheet.against_kube_proxy(measure, ours, services, Bound::AtLeast(least));
        }
    }
    Ok(())
}

pub fn frames(
    station: &Station,
    router: &Host,
    service: &Service,
    flows: u32,
) -> Result<Vec<Frame>> {
    let (uplink, gateway) = (
        Device::of(&station.node, "eth0")?,
        Device::of(router, "lan")?,
    );
    let to = match station.contender {
        Contender::Limit => backend(station),
        _ => SocketAddr::new(station.ip(station.node.ip), service.node_port),
    };
    Ok((0..flows)
        .map(|flow| uplink.frame_from(&gateway, outside_client(station.family, flow), to))
        .collect())
}
