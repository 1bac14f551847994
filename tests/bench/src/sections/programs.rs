//! The programs that a running agent has loaded: their sizes, and their time for a packet.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use aya::programs::{ProgramInfo, loaded_programs};
use proxy_lab::address::PODS;
use proxy_lab::{Host, SERVICE_PORT};

use super::{Section, nodeport};
use crate::cluster::Cluster;
use crate::contender::Contender;
use crate::load::frames::{Device, Frame, ends, outside_client};
use crate::load::sockets::LOAD_PORT;
use crate::load::test_run::Fate::{self, Translated, Untouched};
use crate::load::test_run::Hook;
use crate::load::wire;
use crate::options::Options;
use crate::report::{Failure, Measure, Sheet};
use crate::rounds::{Entry, alternate};
use crate::station::Station;

const RUNS_IN_A_TURN: usize = 2000;
const INSTRUCTION_BYTES: u32 = 8;
const TIME: &str = "time per packet";

pub fn run(options: &Options, cluster: &Cluster, sheet: &mut Sheet) {
    let services = cluster.size();
    let mut timer = Timer {
        options,
        services,
        sheet,
    };
    for station in cluster.stations_of(Section::Programs.contenders()) {
        if let Err(error) = timer.measure(station, &cluster.lab.router) {
            let cell = Measure::cost(station.contender.label(), "").of(TIME, services);
            timer.sheet.series_mut(cell).failure = Some(Failure::of(&error));
        }
    }
}

struct Timer<'a> {
    options: &'a Options,
    services: u32,
    sheet: &'a mut Sheet,
}

impl Timer<'_> {
    fn measure(&mut self, station: &Station, router: &Host) -> Result<()> {
        let ids = station.with_process(|process| process.program_ids())?;
        // Others on the machine may unload a program during the walk.
        let programs = loaded_programs().flatten();
        let programs: Vec<_> = programs.filter(|info| ids.contains(&info.id())).collect();
        programs.iter().for_each(|info| self.record_size(info));
        let named = |name| {
            let program = programs
                .iter()
                .find(|info| info.name_as_str() == Some(name));
            program.with_context(|| format!("the agent has not loaded {name}"))
        };
        match station.contender {
            Contender::Tc => self.time_tc(station, named("tc_ingress")?, named("tc_egress")?),
            Contender::Xdp => self.time_xdp(station, router, named("xdp_uplink")?),
            _ => Ok(()),
        }
    }

    fn record_size(&mut self, info: &ProgramInfo) {
        let name = format!("`{}`", info.name_as_str().unwrap_or_default());
        let instructions = info
            .size_translated()
            .map(|bytes| bytes / INSTRUCTION_BYTES);
        for (column, count) in [
            ("instructions", instructions),
            ("verifier steps", info.verified_instruction_count()),
        ] {
            let cell = Measure::cost(&name, "").of(column, self.services);
            self.sheet.series_mut(cell).samples = count.into_iter().map(f64::from).collect();
        }
    }

    /// On the client pod's device.
    fn time_tc(
        &mut self,
        station: &Station,
        ingress: &ProgramInfo,
        egress: &ProgramInfo,
    ) -> Result<()> {
        let (node, [client, server]) = (&station.node, &station.node.pods);
        let (near, far) = (Device::of(node, "pod0")?, Device::of(node, "pod1")?);
        let pod = Device::of(client, "eth0")?;
        let ingress = Hook::tc(node, ingress, &near, &near)?;
        let egress = Hook::tc(node, egress, &far, &near)?;

        let from = |port| SocketAddr::new(station.ip(client.ip), port);
        let service = SocketAddr::new(station.ip(station.load_service.cluster_ip), SERVICE_PORT);
        let request = near.frame_from(&pod, from(1024), service);
        let [source, backend] = ends(&ingress.pass(&request)?)?;
        let reply = pod.frame_from(&near, backend, source);
        let direct = SocketAddr::new(station.ip(server.ip), LOAD_PORT);
        let outgoing = near.frame_from(&pod, from(1025), direct);
        let incoming = pod.frame_from(&near, direct, from(1025));
        // Each has a source of its own among the pods' addresses.
        let first = |run: u32| {
            let neighbour = station.ip(PODS.host(0xff00 + run / 60_000));
            let source = SocketAddr::new(neighbour, 1024 + (run % 60_000) as u16);
            near.frame_from(&pod, source, service)
        };

        self.time("`tc_ingress`, open flow", &ingress, Translated, |_| request);
        self.time("`tc_egress`, its reply", &egress, Translated, |_| reply);
        self.time("`tc_ingress`, no Service", &ingress, Untouched, |_| {
            outgoing
        });
        self.time("`tc_egress`, no Service", &egress, Untouched, |_| incoming);
        self.time("`tc_ingress`, new flow", &ingress, Translated, first);
        Ok(())
    }

    fn time_xdp(&mut self, station: &Station, router: &Host, program: &ProgramInfo) -> Result<()> {
        let node = &station.node;
        let (uplink, gateway) = (Device::of(node, "eth0")?, Device::of(router, "lan")?);
        let hook = Hook::xdp(node, program, &uplink)?;

        let other = uplink.frame_from(
            &gateway,
            outside_client(station.family, 0),
            nodeport::backend(station),
        );
        self.time("`xdp_uplink`, no Service", &hook, Untouched, |_| other);

        let mut object = wire::load("reflector")?;
        let bare = Hook::xdp(
            node,
            &wire::program(&mut object, "reflector")?.info()?,
            &uplink,
        )?;
        self.time("The clock and a bare reflector", &bare, Untouched, |_| {
            other
        });
        Ok(())
    }

    /// `frame` gives the packet for each run.
    fn time(&mut self, name: &str, hook: &Hook, fate: Fate, frame: impl Fn(u32) -> Frame) {
        if !self.options.wants_row(name) {
            return;
        }
        let mut frames = (0..).map(frame);
        let entry = Entry::new(TIME, self.services, || {
            let frames: Vec<_> = frames.by_ref().take(RUNS_IN_A_TURN).collect();
            Ok([hook.mean_nanos(&frames, fate)?])
        });
        let rounds = self.options.rounds(15, 5);
        alternate(self.sheet, [Measure::cost(name, "ns")], rounds, [entry]);
    }
}
