//! 100 endpoint changes a second, while a client keeps connecting to a Service that is changing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use proxy_lab::{Host, Request};

use crate::cluster::{Cluster, absent_pods, in_parallel, slice_of};
use crate::options::Options;
use crate::report::{Bound, Measure, Sheet};
use crate::rounds::{Entry, Rounds, alternate};
use crate::station::{LOOPBACK, Station};

const P99: Measure = Measure::cost(
    "Under churn, watch event to map, 99th percentile at most",
    "ms",
);
const RATE: Measure = Measure::rate("Under churn, changes applied", "a second");
const MADE: Measure = Measure::rate("Under churn, connections made", "");
const FAILED: Measure = Measure::cost("Under churn, connections failed", "");
const RESIDENT: Measure = Measure::cost("Under churn, peak resident memory", "MiB");

pub const INTERVAL: Duration = Duration::from_millis(10);
/// Enough to keep the pace while single writes are slow.
const WRITERS: usize = 8;
const METRICS_PORT: u16 = 10249;

pub fn run(options: &Options, cluster: &Cluster, station: &Station, sheet: &mut Sheet) {
    let (who, services) = (station.contender.label(), cluster.size());
    let changes = options.effort(6000, 1000);
    let entry = Entry::new(who, services, || {
        station.awake(|process| {
            let (before, start) = (histogram(&station.node)?, Instant::now());
            let (made, failed) = connect_during(station, || change(cluster, station, changes))?;
            let elapsed = start.elapsed();
            station.await_idle(process)?;
            let (applied, p99) = count_and_p99(&before, &histogram(&station.node)?)?;
            let rate = applied / elapsed.as_secs_f64();
            Ok([
                p99 * 1000.0,
                rate,
                made.into(),
                failed.into(),
                process.peak_resident_mib()?,
            ])
        })
    });
    alternate(
        sheet,
        [P99, RATE, MADE, FAILED, RESIDENT],
        Rounds::ONCE,
        [entry],
    );
    for (measure, most) in [(P99, 50.0), (FAILED, 0.0), (RESIDENT, 100.0)] {
        sheet.require(measure.of(who, services), Bound::AtMost(most));
    }
    sheet.require(RATE.of(who, services), Bound::AtLeast(99.0));
}

/// Each change replaces one endpoint: every tenth that of the client's Service.
pub fn change(cluster: &Cluster, station: &Station, count: usize) -> Result<()> {
    let (lab, fillers) = (&cluster.lab, &cluster.fillers);
    let probes = [0, 1].map(|number| {
        slice_of(
            &station
                .probe_service
                .clone()
                .backends(&[station.probe_backend(number)]),
        )
    });
    let start = Instant::now();
    in_parallel(WRITERS, count, |index| {
        let slice = if index % 10 == 0 {
            probes[index / 10 % 2].clone()
        } else {
            let filler = &fillers[index % fillers.len()];
            let mut slice = slice_of(filler);
            let newcomer = slice_of(&filler.clone().endpoints(absent_pods(1)));
            slice["endpoints"][0] = newcomer["endpoints"][0].clone();
            slice
        };
        sleep((INTERVAL * index as u32).saturating_sub(start.elapsed()));
        lab.apply(&slice)
    })
    .map(drop)
}

/// How many connections were made during `work`, and how many of them failed.
fn connect_during(station: &Station, work: impl FnOnce() -> Result<()>) -> Result<(u32, u32)> {
    let client = station.client();
    let request = Request {
        // Short of the second after which a lost SYN is sent again.
        timeout: Duration::from_millis(900),
        ..station.probe()
    };
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let connections = scope.spawn(|| {
            let (mut made, mut failed) = (0, 0);
            while !done.load(Ordering::Relaxed) {
                made += 1;
                failed += u32::from(client.ask(request).is_err());
                sleep(Duration::from_millis(1));
            }
            (made, failed)
        });
        let outcome = work();
        done.store(true, Ordering::Relaxed);
        outcome.map(|()| connections.join().expect("connecting does not panic"))
    })
}

/// Each bucket's upper bound in seconds, and its cumulative count.
fn histogram(node: &Host) -> Result<Vec<(f64, f64)>> {
    let page = node.get((LOOPBACK, METRICS_PORT), "/metrics")?.body;
    let bucket = |line: &str| {
        let rest = line.strip_prefix("ebpf_proxy_update_duration_seconds_bucket{le=\"")?;
        let (bound, count) = rest.split_once("\"} ")?;
        Some((bound.parse().ok()?, count.parse().ok()?))
    };
    Ok(page.lines().filter_map(bucket).collect())
}

/// Of what was observed between two readings. The percentile is the upper bound of its bucket.
fn count_and_p99(before: &[(f64, f64)], after: &[(f64, f64)]) -> Result<(f64, f64)> {
    let added = after.iter().zip(before);
    let mut added = added.map(|(after, before)| (after.0, after.1 - before.1));
    let (_, total) = added
        .clone()
        .next_back()
        .context("the agent has no histogram of updates")?;
    let bucket = added.find(|&(bound, count)| bound.is_finite() && count >= 0.99 * total);
    Ok((
        total,
        bucket
            .context("the 99th percentile is past the last bucket")?
            .0,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_percentile_leaves_out_what_came_before() {
        let buckets = |counts: [f64; 3]| {
            [0.001, 0.05, f64::INFINITY]
                .into_iter()
                .zip(counts)
                .collect::<Vec<_>>()
        };
        let before = buckets([0.0, 0.0, 500.0]);
        let p99 = |after| count_and_p99(&before, &buckets(after)).ok();
        assert_eq!(p99([99.0, 99.0, 600.0]), Some((100.0, 0.001)));
        assert_eq!(p99([98.0, 100.0, 600.0]), Some((100.0, 0.05)));
        assert_eq!(p99([0.0, 98.0, 600.0]), None);
    }
}
