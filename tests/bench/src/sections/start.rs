//! From a node with no rules and no maps to the first answer, and the memory that took.

use std::time::Duration;

use anyhow::Result;
use proxy_lab::{Lab, Source};

use super::ENDPOINTS_EACH;
use crate::cluster::Cluster;
use crate::contender::Contender;
use crate::options::{Options, SMALL_SIZE};
use crate::report::{Bound, Measure, Sheet};
use crate::rounds::{Entry, Rounds, alternate};
use crate::station::Station;

pub const COLD_START: Measure = Measure::cost("Cold start to serving", "s");
pub const RESIDENT: Measure = Measure::cost("Peak resident memory", "MiB");
pub const WITH_MAPS: Measure = Measure::cost("Peak resident memory and maps", "MiB");
pub const MEASURES: [Measure; 3] = [COLD_START, RESIDENT, WITH_MAPS];
const WITH_RULES: Measure = Measure::cost("Peak resident memory, maps and nftables", "MiB");
const DUAL_STACK: Measure = Measure::cost("Peak resident memory and maps, dual-stack", "MiB");

/// A start that takes longer is made only twice.
const SLOW: Duration = Duration::from_secs(10);

/// One of each of [`MEASURES`].
fn sample(station: &Station) -> Result<[f64; 3]> {
    let time = station.cold_start()?;
    station.with_process(|process| {
        let resident = process.peak_resident_mib()?;
        Ok([time.as_secs_f64(), resident, resident + process.maps_mib()?])
    })
}

pub fn entry(station: &Station, services: u32) -> Entry<'_, 3> {
    Entry::new(station.contender.label(), services, move || sample(station))
}

pub fn measure(options: &Options, cluster: &Cluster, sheet: &mut Sheet) {
    let stations = || cluster.stations_of(&Contender::PROXIES);
    // Weighing the rules ends the proxy, so it comes first: the last start serves the other sections.
    let weighed = stations().map(|station| {
        Entry::new(station.contender.label(), cluster.size(), move || {
            let [time, resident, with_maps] = sample(station)?;
            Ok([
                time,
                resident,
                with_maps,
                with_maps + station.stop_and_weigh_rules()?,
            ])
        })
    });
    alternate(
        sheet,
        [COLD_START, RESIDENT, WITH_MAPS, WITH_RULES],
        Rounds::ONCE,
        weighed,
    );
    let rounds = options.rounds(2, 1);
    let rounds = Rounds {
        allowance: rounds.allowance.map(|usual| usual.min(SLOW)),
        ..rounds
    };
    alternate(
        sheet,
        MEASURES,
        rounds,
        stations().map(|station| entry(station, cluster.size())),
    );
}

pub fn measure_dual_stack(options: &Options, sheet: &mut Sheet) -> Result<()> {
    let mut cluster = Cluster::on(
        Lab::builder().source(Source::Api),
        options,
        &Contender::PROXIES,
    )?;
    cluster.grow(SMALL_SIZE, ENDPOINTS_EACH)?;
    let entries = cluster.stations.iter().map(|station| {
        Entry::new(station.contender.label(), SMALL_SIZE, move || {
            sample(station).map(|[.., with_maps]| [with_maps])
        })
    });
    alternate(sheet, [DUAL_STACK], options.rounds(3, 1), entries);
    sheet.against_kube_proxy(DUAL_STACK, Contender::Tc, SMALL_SIZE, Bound::AtLeast(1.67));
    Ok(())
}

pub fn judge(sheet: &mut Sheet, services: u32) {
    for (measure, services, least) in [
        (COLD_START, services, 20.0),
        (RESIDENT, services, 5.0),
        (WITH_MAPS, SMALL_SIZE, 1.67),
        (WITH_MAPS, services, 3.33),
        (WITH_RULES, SMALL_SIZE, 1.67),
        (WITH_RULES, services, 3.33),
    ] {
        sheet.against_kube_proxy(measure, Contender::Tc, services, Bound::AtLeast(least));
    }
}
