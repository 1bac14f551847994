//! Manifests in, ports out. Each file in `cases/` is a list of steps: documents that change the
//! cluster, then `#>` lines with the result for every Service that the step touched.

mod render;

use std::fs;
use std::path::Path;

use proxy_agent::model::{Defaults, Model};
use proxy_agent::source::files::{Catalog, Content};
use proxy_common::Scheduler;

const NODE: &str = "here";
const RESULT: &str = "#>";
/// Starts a step. What follows on the line names the file that the step's documents replace.
const STEP: &str = "#= ";

/// Returns the case's text with the results that the model gives.
fn play(case: &str) -> String {
    let defaults = Defaults {
        scheduler: Scheduler::Random,
        prefer_local: false,
    };
    let (mut model, mut catalog) = (Model::new(NODE, defaults), Catalog::default());
    let scratch = tempfile::NamedTempFile::new().unwrap();
    let mut played = String::new();
    for step in case.split(STEP).skip(1) {
        let (heading, body) = step.split_once('\n').unwrap();
        let input = body.lines().filter(|line| !line.starts_with(RESULT));
        let input = input.collect::<Vec<_>>().join("\n").trim_end().to_owned();
        fs::write(&scratch, &input).unwrap();
        let file = Path::new(heading.split(':').next().unwrap()).into();
        catalog.set(&file, Content::read(scratch.path(), NODE));
        for change in catalog.take_changes() {
            model.apply(change);
        }
        let reports = catalog.take_reports();
        let problems = reports.iter().flat_map(|report| &report.problems);
        let mut lines: Vec<_> = problems.map(render::problem).collect();
        for name in model.take_touched() {
            lines.extend(render::service(
                &name,
                model.view(&name).map(|view| view.evaluate()),
            ));
        }
        played += format!("{STEP}{heading}\n{input}").trim_end();
        played.extend(lines.iter().map(|line| format!("\n{RESULT} {line}")));
        played += "\n\n";
    }
    played.trim_end().to_owned() + "\n"
}

fn check(name: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/model/cases/{name}.yaml"));
    let expected = fs::read_to_string(&path).unwrap();
    let played = play(&expected);
    if played != expected {
        let (_, actual) = tempfile::NamedTempFile::with_suffix(".yaml")
            .unwrap()
            .keep()
            .unwrap();
        fs::write(&actual, played).unwrap();
        panic!(
            "the results differ: diff {} {}",
            path.display(),
            actual.display()
        );
    }
}

macro_rules! cases {
    ($($name:ident),* $(,)?) => {$(
        #[test]
        fn $name() {
            check(stringify!($name));
        }
    )*};
}

cases!(
    annotations,
    claims,
    entry_nodes,
    frontends,
    hints,
    manifests,
    schedulable,
    sets,
    weights
);
