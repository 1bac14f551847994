//! The `process_` metrics that every Prometheus client library has, and the build's version.

use std::fmt;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::time::{ClockId, clock_gettime};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use super::{labelled, single};

#[derive(Debug)]
pub struct Process;

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        if let Ok(cpu) = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID) {
            let seconds = ConstCounter::new(Duration::from(cpu).as_secs_f64());
            single(
                &mut encoder,
                "process_cpu_seconds",
                "CPU time used",
                seconds,
            )?;
        }
        for (name, help, value) in gauges().into_iter().flatten() {
            single(&mut encoder, name, help, ConstGauge::new(value as f64))?;
        }
        let version = [(env!("CARGO_PKG_VERSION"), ConstGauge::new(1_i64))];
        labelled(
            &mut encoder,
            "ebpf_proxy_build_info",
            "The agent's version",
            "version",
            version,
        )
    }
}

fn gauges() -> anyhow::Result<[(&'static str, &'static str, u64); 5]> {
    let process = procfs::process::Process::myself()?;
    let (stat, (max_fds, _)) = (process.stat()?, getrlimit(Resource::RLIMIT_NOFILE)?);
    let started = procfs::boot_time_secs()? + stat.starttime / procfs::ticks_per_second();
    Ok([
        (
            "process_resident_memory_bytes",
            "Resident memory, without the maps",
            stat.rss * procfs::page_size(),
        ),
        ("process_virtual_memory_bytes", "Virtual memory", stat.vsize),
        (
            "process_open_fds",
            "Open file descriptors",
            process.fd_count()? as u64,
        ),
        ("process_max_fds", "The limit on file descriptors", max_fds),
        (
            "process_start_time_seconds",
            "When the process started, in Unix time",
            started,
        ),
    ])
}
