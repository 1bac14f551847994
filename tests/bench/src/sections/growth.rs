//! ebpf-proxy alone, from files, at sizes that an API server on the same machine cannot hold.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use proxy_lab::{Lab, SERVER_PORT, Source};
use serde_json::json;

use super::{pods, start};
use crate::cluster::{Cluster, absent_pods, fillers, write_list};
use crate::contender::Contender;
use crate::options::Options;
use crate::report::{Bound, Measure, Sheet};
use crate::rounds::{Entry, Rounds, alternate, progress};
use crate::station::{Station, tcp_service};

const WRITES: Measure = Measure::cost("One endpoint joins or leaves 5,000", "map writes");

const ENDPOINTS_EACH: u32 = 10;
const SERVICES_IN_A_FILE: u32 = 100;
const WIDE_SLICES: u32 = 50;
const ENDPOINTS_IN_A_SLICE: u32 = 100;

pub fn run(options: &Options, sheet: &mut Sheet) -> Result<()> {
    let sizes @ [least, middle, most] = options.effort([500, 5000, 50_000], [100, 1000, 10_000]);
    let mut cluster = Cluster::new(options, Source::Files, &[Contender::Tc; 4])?;
    progress(format!(
        "Writing {most} Services with {ENDPOINTS_EACH} endpoints each"
    ));
    let directories = write_directories(&cluster.lab, sizes)?;
    for (station, directory) in cluster.stations.iter_mut().zip(directories) {
        station
            .flags
            .push(format!("--from-files={}", directory.display()));
    }
    let by_size = || cluster.stations.iter().zip(sizes);

    let starts = by_size().map(|(station, size)| start::entry(station, size));
    alternate(sheet, start::MEASURES, options.rounds(3, 1), starts);
    for measure in start::MEASURES {
        sheet.against_smaller(measure, most, middle, Bound::AtMost((most / middle).into()));
    }
    for row in [pods::CONNECTIONS, pods::SEGMENTS] {
        let entries =
            by_size().map(|(station, size)| row.entry(&cluster, station, size, options.turn(50)));
        alternate(sheet, [row.measure], options.rounds(31, 9), entries);
        sheet.against_smaller(row.measure, most, least, Bound::AtLeast(0.95));
    }

    let who = Contender::Tc.label();
    let changes = Entry::of_many(who, 0, || {
        writes_per_change(&cluster.lab, &cluster.stations[3])
    });
    alternate(sheet, [WRITES], Rounds::ONCE, [changes]);
    sheet.require(WRITES.of(who, 0), Bound::AtMost(4.0));
    Ok(())
}

/// A directory for each size, with the lab's own objects and that many Services.
fn write_directories(lab: &Lab, sizes: [u32; 3]) -> Result<[PathBuf; 3]> {
    let directories = sizes.map(|size| lab.directory().join(format!("{size}-services")));
    for directory in &directories {
        fs::create_dir(directory)?;
        for entry in fs::read_dir(lab.manifests()?)? {
            let entry = entry?;
            fs::copy(entry.path(), directory.join(entry.file_name()))?;
        }
    }
    let draft = lab.directory().join("draft.json");
    for first in (0..sizes[2]).step_by(SERVICES_IN_A_FILE as usize) {
        write_list(
            &draft,
            &fillers(first..first + SERVICES_IN_A_FILE, ENDPOINTS_EACH),
        )?;
        for (directory, _) in directories
            .iter()
            .zip(sizes)
            .filter(|(_, size)| first < *size)
        {
            fs::hard_link(&draft, directory.join(format!("{first}.json")))?;
        }
        fs::remove_file(&draft)?;
    }
    Ok(directories)
}

/// Takes an endpoint out of every fifth slice, and puts it back.
fn writes_per_change(lab: &Lab, station: &Station) -> Result<Vec<[f64; 1]>> {
    let service = (0..WIDE_SLICES).fold(tcp_service(SERVER_PORT), |service, number| {
        service.slice(
            &number.to_string(),
            absent_pods(ENDPOINTS_IN_A_SLICE),
            json!({}),
        )
    });
    lab.write(&service)?;
    let writes = || station.node.metric("ebpf_proxy_map_writes_total");
    station.awake(|process| {
        let mut samples = Vec::new();
        for whole in service.objects(lab.stack()).iter().skip(1).step_by(5) {
            let mut shorter = whole.clone();
            if let Some(endpoints) = shorter["endpoints"].as_array_mut() {
                endpoints.remove(samples.len());
            }
            for slice in [&shorter, whole] {
                let before = writes()?;
                lab.apply(slice)?;
                station.time_until(process, Instant::now(), || {
                    writes().is_ok_and(|now| now > before)
                })?;
                station.await_idle(process)?;
                samples.push([writes()? - before]);
            }
        }
        Ok(samples)
    })
}
