//! The benchmark behind `cargo xtask bench`. `docs/performance.md` gives its method.

mod cluster;
mod contender;
mod kernel_memory;
mod load;
mod options;
mod process;
mod report;
mod rounds;
mod sections;
mod station;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::options::{Helper, Options};
use crate::report::Report;

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<()> {
    if let Some(Helper::Sockets(job)) = &options.helper {
        return job.work().map(|rate| println!("{rate}"));
    }
    let (report, outcome) = match &options.from {
        Some(path) => (Report::read(path)?, Ok(())),
        None => {
            let mut report = Report::begin(&options)?;
            let outcome = sections::run(&options, &mut report);
            (report, outcome)
        }
    };
    // What was measured before a failure is kept.
    if !report.sheets.is_empty() {
        println!("{}", report.markdown(None));
        report.save(&options.output)?;
        rounds::progress(format!("Wrote {}", options.output.display()));
    }
    outcome?;
    if options.publish {
        report.publish(&options::workspace().join("docs"))?;
        rounds::progress("Wrote docs/performance.md");
    }
    Ok(())
}
