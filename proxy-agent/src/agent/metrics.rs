//! The loop's metrics, under kube-proxy's names where the meaning holds.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant, SystemTime};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use proxy_common::{Family, FrontendKind};

use crate::model::{ObjectName, ServicePort, Slice};
use crate::registry::{add, add_as};

type Labels<const N: usize> = [(&'static str, &'static str); N];
type Timestamps = family::Family<Labels<1>, Gauge<f64, AtomicU64>>;
type Durations = family::Family<Labels<1>, Histogram>;

pub struct Metrics {
    pub services: Changes,
    pub slices: Changes,
    last_queued: Timestamps,
    last_synced: Timestamps,
    sync: Durations,
    full_sync: Durations,
    partial_sync: Durations,
    programming: Durations,
    update: Histogram,
    no_local_endpoints: family::Family<Labels<2>, Gauge>,
    /// What each Service adds to `no_local_endpoints`, if anything.
    lacking: HashMap<ObjectName, Vec<Labels<2>>>,
    started: SystemTime,
    /// Of the changes that are not in the maps yet.
    arrivals: Vec<Instant>,
    triggers: Vec<(Family, SystemTime)>,
}

pub struct Changes {
    total: Counter,
    pending: Gauge,
}

impl Changes {
    fn register(registry: &mut Registry, what: &str) -> Self {
        let name = format!("kubeproxy_sync_proxy_rules_{what}_changes");
        Self {
            total: add(registry, &name, "Changes received"),
            pending: add(
                registry,
                &format!("{name}_pending"),
                "Changes not in the maps yet",
            ),
        }
    }

    pub fn count(&self) {
        self.total.inc();
        self.pending.inc();
    }
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let sync_buckets = || {
            Durations::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 15)))
        };
        let metrics = Self {
            services: Changes::register(registry, "service"),
            slices: Changes::register(registry, "endpoint"),
            last_queued: add(
                registry,
                "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds",
                "When a change last arrived",
            ),
            last_synced: add(
                registry,
                "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
                "When the maps were last brought up to date",
            ),
            sync: add_as(
                registry,
                "kubeproxy_sync_proxy_rules_duration_seconds",
                "Time to bring the maps up to date",
                sync_buckets(),
            ),
            full_sync: add_as(
                registry,
                "kubeproxy_sync_full_proxy_rules_duration_seconds",
                "Time to write every Service",
                sync_buckets(),
            ),
            partial_sync: add_as(
                registry,
                "kubeproxy_sync_partial_proxy_rules_duration_seconds",
                "Time to write the Services that changed",
                sync_buckets(),
            ),
            programming: add_as(
                registry,
                "kubeproxy_network_programming_duration_seconds",
                "Time from a Pod's or Service's change to the maps",
                Durations::new_with_constructor(programming_histogram),
            ),
            update: add_as(
                registry,
                "ebpf_proxy_update_duration_seconds",
                "Time from a watch event to the maps",
                Histogram::new(UPDATE_BUCKETS),
            ),
            no_local_endpoints: add(
                registry,
                "kubeproxy_sync_proxy_rules_no_local_endpoints_total",
                "Service ports with a Local traffic policy whose endpoints are all elsewhere",
            ),
            lacking: HashMap::new(),
            started: SystemTime::now(),
            arrivals: Vec::new(),
            triggers: Vec::new(),
        };
        for family in Family::ALL {
            drop(metrics.programming.get_or_create(&[label(family)]));
            for internal in [true, false] {
                metrics
                    .no_local_endpoints
                    .get_or_create(&policy_labels(family, internal))
                    .set(0);
            }
        }
        metrics
    }

    /// `arrived` is `None` before the first sync, when a change waits for others.
    pub fn queued(&mut self, arrived: Option<Instant>) {
        self.arrivals.extend(arrived);
        stamp(&self.last_queued);
    }

    /// Takes note of a slice's change. One from before the start says nothing of our speed.
    pub fn triggered(&mut self, slice: &Slice) {
        let time = slice.triggered.filter(|&time| time > self.started);
        self.triggers.extend(time.map(|time| (slice.family, time)));
    }

    pub fn synced(&mut self, took: Duration, full: bool) {
        for arrived in self.arrivals.drain(..) {
            self.update.observe(arrived.elapsed().as_secs_f64());
        }
        for (family, time) in self.triggers.drain(..) {
            let took = time.elapsed().unwrap_or_default().as_secs_f64();
            self.programming
                .get_or_create(&[label(family)])
                .observe(took);
        }
        let by_kind = if full {
            &self.full_sync
        } else {
            &self.partial_sync
        };
        for family in Family::ALL {
            for durations in [&self.sync, by_kind] {
                durations
                    .get_or_create(&[label(family)])
                    .observe(took.as_secs_f64());
            }
        }
        self.services.pending.set(0);
        self.slices.pending.set(0);
        stamp(&self.last_synced);
    }

    pub fn count_ports(&mut self, name: &ObjectName, ports: &[ServicePort]) {
        for labels in self.lacking.remove(name).unwrap_or_default() {
            self.no_local_endpoints.get_or_create(&labels).dec();
        }
        for port in ports
            .iter()
            .filter(|port| port.local.is_empty() && !port.cluster.is_empty())
        {
            for internal in [true, false] {
                let mut frontends = port
                    .frontends
                    .iter()
                    .filter(|frontend| frontend.local_policy);
                if frontends.any(|frontend| (frontend.kind == FrontendKind::ClusterIp) == internal)
                {
                    let labels = policy_labels(port.name.family, internal);
                    self.no_local_endpoints.get_or_create(&labels).inc();
                    self.lacking.entry(name.clone()).or_default().push(labels);
                }
            }
        }
    }
}

const UPDATE_BUCKETS: [f64; 15] = [
    0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0,
    5.0,
];

/// kube-proxy's buckets, so that a cluster in the middle of a migration can be summed.
fn programming_histogram() -> Histogram {
    let seconds = (1..60)
        .chain((60..120).step_by(5))
        .chain((120..=300).step_by(30));
    Histogram::new([0.25, 0.5].into_iter().chain(seconds.map(f64::from)))
}

fn label(family: Family) -> (&'static str, &'static str) {
    match family {
        Family::V4 => ("ip_family", "IPv4"),
        Family::V6 => ("ip_family", "IPv6"),
    }
}

fn policy_labels(family: Family, internal: bool) -> Labels<2> {
    let policy = if internal { "internal" } else { "external" };
    [label(family), ("traffic_policy", policy)]
}

fn stamp(timestamps: &Timestamps) {
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64();
    for family in Family::ALL {
        timestamps.get_or_create(&[label(family)]).set(now);
    }
}
