//! ebpf-proxy alone, from files: a start, and one endpoint's change in a large file or a large Service.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use proxy_lab::{Lab, SERVER_PORT, Service, Source, Stack};
use serde_json::{Value, json};

use crate::cluster::{Cluster, absent_pods, fillers, slice_of};
use crate::contender::Contender::Tc;
use crate::options::{Options, SMALL_SIZE};
use crate::report::{Measure, Sheet};
use crate::rounds::{Entry, Rounds, alternate};
use crate::station::{Station, tcp_service};

const CHANGES: usize = 6;

/// Each file's objects. The last is a slice.
type Files = Vec<Vec<Value>>;

#[derive(Clone, Copy)]
enum Form {
    JsonList,
    YamlList,
    YamlDocuments,
}

pub fn run(options: &Options, sheet: &mut Sheet) -> Result<()> {
    let cluster = Cluster::new(options, Source::Files, &[Tc])?;
    let (lab, station) = (&cluster.lab, &cluster.stations[0]);
    // It goes in the file that changes.
    lab.remove(&slice_of(&station.probe_service))?;
    let mut measure = |case: &str, services, form, files: Files| {
        if !options.wants_row(case) {
            return Ok(());
        }
        let (directory, who) = (lab.manifests()?, Tc.label());
        let path = |number| directory.join(format!("measured-{number}.yaml"));
        for (number, objects) in files.iter().enumerate() {
            fs::write(path(number), text(form, objects)?)?;
        }
        let last = files.len() - 1;
        let write = |turn| write_version(lab, station, &path(last), form, &files[last], turn);
        write(0)?;
        let names =
            ["start", "one change", "CPU for one change"].map(|what| format!("{case}, {what}"));
        let start = Entry::new(who, services, || Ok([station.cold_start()?.as_secs_f64()]));
        alternate(
            sheet,
            [Measure::cost(&names[0], "s")],
            Rounds::ONCE,
            [start],
        );
        let changes = Entry::of_many(who, services, || {
            (1..=CHANGES)
                .map(|turn| time_change(station, turn, write))
                .collect()
        });
        let measures = [&names[1], &names[2]].map(|name| Measure::cost(name, "ms"));
        alternate(sheet, measures, Rounds::ONCE, [changes]);
        station.stop()?;
        anyhow::Ok((0..files.len()).try_for_each(|number| fs::remove_file(path(number)))?)
    };

    let objects = |service: &Service| service.objects(Stack::V4Only);
    for size in [SMALL_SIZE, options.services()] {
        let each: Files = fillers(0..size, 2).iter().map(objects).collect();
        for (case, form) in [
            ("One JSON List", Form::JsonList),
            ("One YAML List", Form::YamlList),
            ("One file of YAML documents", Form::YamlDocuments),
        ] {
            measure(case, size, form, vec![each.concat()])?;
        }
        measure("A file for each Service", size, Form::YamlDocuments, each)?;
    }
    for (scheduler, weights) in [("random", 1), ("wrr", 1), ("wrr", 3), ("mh", 1)] {
        let service = tcp_service(SERVER_PORT).annotate("scheduler", scheduler);
        let service = (0..50).fold(service, |service, number| {
            let weight = json!({"ebpf-proxy/weight": (1 + number % weights).to_string()});
            let patch = if weights > 1 {
                json!({"metadata": {"annotations": weight}})
            } else {
                json!({})
            };
            service.slice(&number.to_string(), absent_pods(100), patch)
        });
        let files = objects(&service).into_iter().map(|object| vec![object]);
        let with = if weights > 1 { " with weights" } else { "" };
        let case = format!("5,000 endpoints under {scheduler}{with}");
        measure(&case, 0, Form::JsonList, files.collect())?;
    }
    Ok(())
}

/// In odd turns the last slice lacks an endpoint, and the probe has its other backend.
fn write_version(
    lab: &Lab,
    station: &Station,
    path: &Path,
    form: Form,
    objects: &[Value],
    turn: usize,
) -> Result<()> {
    let mut objects = objects.to_vec();
    let endpoints = objects
        .last_mut()
        .and_then(|slice| slice["endpoints"].as_array_mut());
    if let Some(endpoints) = endpoints {
        endpoints.drain(..turn % 2);
    }
    let probe = station.probe_service.clone();
    objects.push(slice_of(&probe.backends(&[station.probe_backend(turn)])));
    let draft = lab.directory().join("draft");
    fs::write(&draft, text(form, &objects)?)?;
    Ok(fs::rename(draft, path)?)
}

fn time_change(
    station: &Station,
    turn: usize,
    write: impl Fn(usize) -> Result<()>,
) -> Result<[f64; 2]> {
    station.awake(|process| {
        let before = process.cpu_time()?;
        write(turn)?;
        let time = station.time_until(process, Instant::now(), || {
            let answer = station.client().ask(station.probe());
            answer.is_ok_and(|answer| answer.backend == station.probe_backend(turn).name)
        })?;
        station.await_idle(process)?;
        Ok([time, process.cpu_time()? - before].map(|time| time.as_secs_f64() * 1000.0))
    })
}

/// YAML is in its block style, as `kubectl` prints it.
fn text(form: Form, objects: &[Value]) -> Result<String> {
    let list = || json!({"apiVersion": "v1", "kind": "List", "items": objects});
    Ok(match form {
        Form::JsonList => list().to_string(),
        Form::YamlList => serde_saphyr::to_string(&list())?,
        Form::YamlDocuments => serde_saphyr::to_string_multiple(objects)?,
    })
}
