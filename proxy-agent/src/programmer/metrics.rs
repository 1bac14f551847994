//! The metrics of the maps that the agent writes.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use proxy_common::Frontend;
use zerocopy::TryFromBytes;

use super::growing::GrowingMaps;
use crate::plan::{Map, Maps};
use crate::registry::add;

type ByMap<M> = Family<[(&'static str, String); 2], M>;

pub struct Metrics {
    pub writes: Counter,
    pub drift_repairs: Counter,
    failures: ByMap<Counter>,
    full: ByMap<Counter>,
    entries: ByMap<Gauge>,
    capacity: ByMap<Gauge>,
}

impl Metrics {
    pub fn register(registry: &mut Registry, capacities: impl Iterator<Item = (Map, u32)>) -> Self {
        let registry = registry.sub_registry_with_prefix("ebpf_proxy");
        let metrics = Self {
            writes: add(
                registry,
                "map_writes",
                "Entries written to or deleted from the Service maps",
            ),
            failures: add(
                registry,
                "map_write_failures",
                "Writes that failed and will be tried again",
            ),
            full: add(
                registry,
                "map_full",
                "Writes that failed for want of room, with the flag to raise",
            ),
            entries: add(
                registry,
                "map_entries",
                "Entries in a map at the last check for drift",
            ),
            capacity: add(
                registry,
                "map_capacity",
                "Entries that a map can hold, with the flag that sets it",
            ),
            drift_repairs: add(
                registry,
                "drift_repairs",
                "Services, entries and attachments that someone else had changed",
            ),
        };
        for (map, capacity) in capacities.filter(|&(map, _)| can_fill(map)) {
            let labels = labels(map);
            metrics.capacity.get_or_create(&labels).set(capacity.into());
            // A series that appears with its first failure would hide that one from `increase`.
            metrics.failures.get_or_create(&labels).inc_by(0);
            metrics.full.get_or_create(&labels).inc_by(0);
        }
        metrics
    }
}

fn labels(map: Map) -> [(&'static str, String); 2] {
    [("map", map.to_string()), ("flag", map.flag().to_owned())]
}

fn can_fill(map: Map) -> bool {
    !Map::FILTERS.contains(&map)
}

/// The pinned maps, with every use of them counted.
pub struct MeteredMaps {
    pub maps: GrowingMaps,
    pub metrics: Metrics,
    /// A frontend that netfilter translates has been written.
    pub has_netfilter_frontend: AtomicBool,
}

impl MeteredMaps {
    fn count(&self, map: Map, result: io::Result<()>) -> io::Result<()> {
        if let Err(error) = &result {
            self.metrics.failures.get_or_create(&labels(map)).inc();
            if error.kind() == io::ErrorKind::StorageFull {
                self.metrics.full.get_or_create(&labels(map)).inc();
            }
        } else {
            self.metrics.writes.inc();
        }
        result
    }
}

impl Maps for MeteredMaps {
    fn put(&self, map: Map, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.count(map, self.maps.put(map, key, value))?;
        if matches!(map, Map::Frontends(_))
            && Frontend::try_read_from_bytes(value).is_ok_and(|it| it.by_netfilter)
        {
            self.has_netfilter_frontend.store(true, Relaxed);
        }
        Ok(())
    }

    fn delete(&self, map: Map, key: &[u8]) -> io::Result<()> {
        self.count(map, self.maps.delete(map, key))
    }

    fn batch(&self, map: Map, keys: &[u8], values: Option<&[u8]>) -> usize {
        let done = self.maps.batch(map, keys, values);
        self.metrics.writes.inc_by(done as u64);
        done
    }

    fn look_up(&self, map: Map, key: &[u8]) -> io::Result<Option<Box<[u8]>>> {
        self.maps.look_up(map, key)
    }

    fn scan(&self, map: Map, visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()> {
        let mut entries = 0;
        self.maps.scan(map, &mut |key, value| {
            entries += 1;
            visit(key, value);
        })?;
        if can_fill(map) {
            self.metrics
                .entries
                .get_or_create(&labels(map))
                .set(entries);
        }
        Ok(())
    }

    fn now(&self) -> io::Result<u32> {
        self.maps.now()
    }
}
