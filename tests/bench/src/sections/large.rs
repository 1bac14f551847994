//! 15 endpoints for every Service, in a real API server.

use std::fs;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use proxy_lab::{Lab, Source};
use serde_json::Value;

use super::start::{self, COLD_START, RESIDENT};
use super::{churn, others, updates};
use crate::cluster::{Cluster, in_parallel};
use crate::contender::Contender;
use crate::options::Options;
use crate::report::{Bound, Sheet};
use crate::rounds::{Entry, alternate};

const ENDPOINTS_EACH: u32 = 15;
const LISTS: &str = "the API server's lists alone";

pub fn run(options: &Options, sheet: &mut Sheet) -> Result<()> {
    let services = options.services();
    let mut cluster = Cluster::new(options, Source::Api, &Contender::PROXIES)?;
    for station in &mut cluster.stations {
        station.timeout = options.timeout_or(90);
    }
    cluster.grow(services, ENDPOINTS_EACH)?;

    if options.wants_row("the proxies") {
        measure_proxies(options, &cluster, sheet);
    }
    if options.wants_row("others' iptables-save and nft") {
        others::run(options, &cluster, sheet)?;
    }
    Ok(())
}

fn measure_proxies(options: &Options, cluster: &Cluster, sheet: &mut Sheet) {
    let services = cluster.size();
    let lists = Entry::new(LISTS, services, || Ok([time_lists(&cluster.lab)?]));
    let ours = Contender::Tc.label();
    // Ours first, so that it starts right after the lists.
    let starts = cluster
        .stations
        .iter()
        .rev()
        .map(|station| start::entry(station, services));
    alternate(sheet, [COLD_START], options.rounds(5, 3), [lists]);
    alternate(sheet, start::MEASURES, options.rounds(3, 2), starts);
    sheet.compare(
        COLD_START.of(ours, services),
        COLD_START.of(LISTS, services),
        Bound::AtMost(2.0),
    );
    sheet.require(RESIDENT.of(ours, services), Bound::AtMost(100.0));

    updates::measure(options, cluster, sheet);
    for station in cluster.stations_of(&[Contender::Tc]) {
        churn::run(options, cluster, station, sheet);
    }
}

/// Both lists at once, as plain JSON from the server's cache, read and thrown away.
fn time_lists(lab: &Lab) -> Result<f64> {
    const LISTS: [&str; 2] = ["api/v1/services", "apis/discovery.k8s.io/v1/endpointslices"];
    let api = lab.api()?;
    let config: Value = serde_json::from_slice(&fs::read(api.kubeconfig())?)?;
    let text = |pointer| {
        let value = config.pointer(pointer).and_then(Value::as_str);
        value.with_context(|| format!("the kubeconfig has no {pointer}"))
    };
    let (token, authority) = (
        text("/users/0/user/token")?,
        text("/clusters/0/cluster/certificate-authority")?,
    );
    let start = Instant::now();
    in_parallel(LISTS.len(), LISTS.len(), |index| {
        let url = format!("https://{}/{}?resourceVersion=0", api.address, LISTS[index]);
        let mut curl = lab.nodes[0].command("curl");
        curl.args([
            "--silent",
            "--show-error",
            "--fail",
            "--http1.1",
            "--max-time",
            "120",
        ])
        .args(["--cacert", authority, "--oauth2-bearer", token, &url]);
        ensure!(
            curl.stdout(Stdio::null()).status()?.success(),
            "cannot get {url}"
        );
        Ok(())
    })?;
    Ok(start.elapsed().as_secs_f64())
}
