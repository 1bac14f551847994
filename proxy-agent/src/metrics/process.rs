//! The `process_` metrics that every Prometheus client library has, and the build's version.

use std::{fmt, fs};

use nix::sys::resource::{Resource, getrlimit};
use nix::time::{ClockId, clock_gettime};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use super::{labelled, single};

#[derive(Debug)]
pub struct Process {
    started: f64,
}

impl Process {
    pub fn starting_now() -> Self {
        Self {
            started: jiff::Timestamp::now().as_duration().as_secs_f64(),
        }
    }
}

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        if let Ok(cpu) = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID) {
            let seconds = ConstCounter::new(std::time::Duration::from(cpu).as_secs_f64());
            single(
                &mut encoder,
                "process_cpu_seconds",
                "CPU time used",
                seconds,
            )?;
        }
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let open_files = fs::read_dir("/proc/self/fd").ok().map(Iterator::count);
        let file_limit = getrlimit(Resource::RLIMIT_NOFILE).ok();
        let gauges = [
            (
                "process_resident_memory_bytes",
                "Resident memory, without the maps",
                bytes(&status, "VmRSS:"),
            ),
            (
                "process_virtual_memory_bytes",
                "Virtual memory",
                bytes(&status, "VmSize:"),
            ),
            (
                "process_open_fds",
                "Open file descriptors",
                open_files.map(|count| count as f64),
            ),
            (
                "process_max_fds",
                "The limit on file descriptors",
                file_limit.map(|(soft, _)| soft as f64),
            ),
            (
                "process_start_time_seconds",
                "When the process started, in Unix time",
                Some(self.started),
            ),
        ];
        for (name, help, value) in gauges {
            if let Some(value) = value {
                single(&mut encoder, name, help, ConstGauge::new(value))?;
            }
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

/// Reads a line such as `VmRSS:  1024 kB`.
fn bytes(status: &str, key: &str) -> Option<f64> {
    let line = status.lines().find_map(|line| line.strip_prefix(key))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0)
}
