//! From writing an EndpointSlice to the first answer from its new endpoint.

use std::time::{Duration, Instant};

use anyhow::Result;
use proxy_lab::Lab;

use crate::cluster::{Cluster, slice_of};
use crate::contender::Contender;
use crate::options::{Options, SMALL_SIZE};
use crate::process::ProxyProcess;
use crate::report::{Bound, Measure, Sheet};
use crate::rounds::{Entry, alternate};
use crate::station::Station;

const LATENCY: Measure = Measure::cost("Endpoint change, API write to first answer", "ms");
const CPU: Measure = Measure::cost("CPU per endpoint change", "ms");
const API_WRITE: Measure = Measure::cost("The API write alone, until it is acknowledged", "ms");

/// A turn ends with either of these.
const MOST_CHANGES: usize = 12;
const TURN: Duration = Duration::from_secs(2);

pub fn measure(options: &Options, cluster: &Cluster, sheet: &mut Sheet) {
    alternate(
        sheet,
        [LATENCY, CPU, API_WRITE],
        options.rounds(3, 2),
        entries(cluster),
    );
}

/// A sample is the time to the first answer, the proxy's CPU time, and the time of the API write.
pub fn entries(cluster: &Cluster) -> impl Iterator<Item = Entry<'_, 3>> {
    cluster.stations_of(&Contender::PROXIES).map(|station| {
        _ = station.ensure_started();
        let mut mover = Mover {
            lab: &cluster.lab,
            station,
            moves: 0,
        };
        Entry::of_many(station.contender.label(), cluster.size(), move || {
            station.awake(|process| mover.turn(process))
        })
    })
}

/// Moves a Service's one endpoint between two pods.
struct Mover<'a> {
    lab: &'a Lab,
    station: &'a Station,
    moves: usize,
}

impl Mover<'_> {
    fn turn(&mut self, process: &mut ProxyProcess) -> Result<Vec<[f64; 3]>> {
        // Not counted: the proxy may still be catching up with the others' turns.
        self.change(process)?;
        let (start, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < MOST_CHANGES && start.elapsed() < TURN {
            samples.push(self.change(process)?);
        }
        Ok(samples)
    }

    fn change(&mut self, process: &mut ProxyProcess) -> Result<[f64; 3]> {
        let (station, client) = (self.station, self.station.client());
        // An earlier measurement may have left the endpoint on either pod.
        let current = client.answer(station.probe())?.backend;
        self.moves += usize::from(station.probe_backend(self.moves).name == current);
        let backend = station.probe_backend(self.moves);
        let slice = slice_of(&station.probe_service.clone().backends(&[backend]));
        let has_moved = || {
            let answer = client.ask(station.probe());
            answer.is_ok_and(|answer| answer.backend == backend.name)
        };

        let (lab, cpu_before, start) = (self.lab, process.cpu_time()?, Instant::now());
        lab.apply(&slice)?;
        let written = start.elapsed();
        let latency = station.time_until(process, start, has_moved)?;
        station.await_idle(process)?;
        let cpu = process.cpu_time()? - cpu_before;
        Ok([latency, cpu, written].map(|time| time.as_secs_f64() * 1000.0))
    }
}

pub fn judge(sheet: &mut Sheet, services: u32) {
    sheet.against_kube_proxy(LATENCY, Contender::Tc, services, Bound::AtLeast(200.0));
    sheet.against_smaller(LATENCY, services, SMALL_SIZE, Bound::AtMost(1.5));
    sheet.against_kube_proxy(CPU, Contender::Tc, services, Bound::AtLeast(500.0));
}
