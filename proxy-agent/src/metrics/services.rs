//! `--service-metrics`: what the programs count for each Service port.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, MapError, PerCpuHashMap};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;
use proxy_common::{ServiceId, ServiceName, ServiceTotals};
use tracing::warn;

use super::backends::Backends;
use super::waiting::Waiting;
use crate::bpf::table::Table;
use crate::model::ObjectName;
use crate::options::ServiceMetrics;
use crate::plan::decode_name;

/// In the order of [`ServiceTotals`]' fields.
const METRICS: [(&str, &str); size_of::<ServiceTotals>() / size_of::<u64>()] = [
    (
        "ebpf_proxy_service_connections",
        "New connections and UDP flows",
    ),
    (
        "ebpf_proxy_service_failures",
        "Handshakes that a backend refused or ignored, and UDP's port-unreachable errors",
    ),
    (
        "ebpf_proxy_service_retries",
        "Failures after which another backend was tried",
    ),
    ("ebpf_proxy_service_packets", "Packets in both directions"),
    (
        "ebpf_proxy_service_bytes",
        "Their bytes, from the IP header on",
    ),
];

type Totals = [u64; METRICS.len()];

#[derive(Debug)]
struct Services(PathBuf);

pub fn register(registry: &mut Registry, pin_path: &Path, wanted: ServiceMetrics) -> Result<()> {
    registry.register_collector(Box::new(Waiting(pin_path.to_owned())));
    match wanted {
        ServiceMetrics::Off => return Ok(()),
        ServiceMetrics::Ports => {}
        ServiceMetrics::Backends => {
            registry.register_collector(Box::new(Backends(pin_path.to_owned())))
        }
    }
    let services = Services(pin_path.to_owned());
    // A new port may get the id of one that an earlier run has deleted.
    services
        .read()
        .context("cannot read the map service_totals")?;
    registry.register_collector(Box::new(services));
    Ok(())
}

impl Services {
    /// Over all CPUs and both families. It deletes the entries of ports that are gone.
    fn read(&self) -> Result<BTreeMap<(ObjectName, Box<str>), Totals>> {
        let names = Table::<ServiceId, ServiceName>::open(&self.0, "names")?;
        let map = Map::PerCpuHashMap(MapData::from_pin(self.0.join("service_totals"))?);
        let mut map = PerCpuHashMap::<_, ServiceId, Totals>::try_from(map)?;
        let mut ports = BTreeMap::<_, Totals>::new();
        for id in map
            .keys()
            .collect::<Result<std::collections::BTreeSet<_>, _>>()?
        {
            let Some((service, port)) = names.get(&id)?.as_ref().and_then(decode_name) else {
                // Another scrape may have been quicker.
                let _ = map.remove(&id);
                continue;
            };
            let of_cpus = match map.get(&id, 0) {
                Err(MapError::KeyNotFound) => continue,
                found => found?,
            };
            let totals = ports.entry((service, port.name)).or_default();
            for of_cpu in of_cpus.iter() {
                totals
                    .iter_mut()
                    .zip(of_cpu)
                    .for_each(|(total, count)| *total += count);
            }
        }
        Ok(ports)
    }
}

impl Collector for Services {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let ports = self.read().unwrap_or_else(|error| {
            warn!("a scrape lacks the Services' counters: {error:#}");
            BTreeMap::new()
        });
        for (index, (name, help)) in METRICS.into_iter().enumerate() {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for ((service, port), totals) in &ports {
                let labels = [
                    ("namespace", service.namespace()),
                    ("service", service.name()),
                    ("port", port),
                ];
                ConstCounter::new(totals[index]).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
