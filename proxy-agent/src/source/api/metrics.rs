//! Requests to the API server, under client-go's names, and when each resource was last heard of.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant, SystemTime};

use hyper::{Method, StatusCode, Uri};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

/// kube-proxy's, so that its dashboards can add both up.
const BUCKETS: [f64; 12] = [
    0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0,
];

type Labels<const N: usize> = [(&'static str, String); N];

#[derive(Clone)]
pub struct Metrics {
    requests: Family<Labels<3>, Counter>,
    durations: Family<Labels<2>, Histogram>,
    contacts: Contacts,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            requests: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(BUCKETS)),
            contacts: Contacts::default(),
        }
    }
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register(
            "rest_client_requests",
            "Requests to the API server",
            metrics.requests.clone(),
        );
        registry.register(
            "rest_client_request_duration_seconds",
            "Time until the API server begins to answer",
            metrics.durations.clone(),
        );
        registry.register_collector(Box::new(metrics.contacts.clone()));
        metrics
    }

    /// Of the watch of Services or of slices, whichever is further behind.
    pub fn last_contact(&self) -> Option<SystemTime> {
        let contacts = self.contacts.lock();
        let watches = contacts.iter().filter_map(Weak::upgrade);
        let essential = watches.filter(|it| matches!(&*it.resource, "services" | "endpointslices"));
        let seconds = essential.map(|it| it.unix_seconds.load(Ordering::Relaxed));
        Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min()?))
    }

    pub(super) fn request(&self, server: &Uri, method: &Method) -> Measurement {
        Measurement {
            metrics: self.clone(),
            host: (server.authority()).map_or_else(String::new, ToString::to_string),
            method: method.to_string(),
            started: Instant::now(),
            status: None,
        }
    }

    /// For one watch. It counts towards its resource for as long as it is held.
    pub(super) fn contact(&self, resource: String) -> Arc<Contact> {
        let contact = Arc::new(Contact {
            resource,
            unix_seconds: AtomicU64::new(0),
        });
        let mut all = self.contacts.lock();
        all.retain(|contact| contact.strong_count() > 0);
        all.push(Arc::downgrade(&contact));
        contact
    }
}

/// Counts its request when it is dropped, so one that is given up on counts too.
pub struct Measurement {
    metrics: Metrics,
    host: String,
    method: String,
    started: Instant,
    pub status: Option<StatusCode>,
}

impl Drop for Measurement {
    fn drop(&mut self) {
        let code = self.status.as_ref().map_or("<error>", StatusCode::as_str);
        let (host, method) = (("host", self.host.clone()), self.method.clone());
        let labels = [
            ("code", code.to_owned()),
            host.clone(),
            ("method", method.clone()),
        ];
        self.metrics.requests.get_or_create(&labels).inc();
        let durations = self
            .metrics
            .durations
            .get_or_create(&[host, ("verb", method)]);
        durations.observe(self.started.elapsed().as_secs_f64());
    }
}

#[derive(Default)]
pub struct Contact {
    resource: String,
    unix_seconds: AtomicU64,
}

impl Contact {
    pub fn record(&self, at: SystemTime) {
        let seconds = |at: SystemTime| {
            (at.duration_since(SystemTime::UNIX_EPOCH)).map_or(0, |since| since.as_secs())
        };
        // A time in the future stems from before the clock was set back.
        let known = self.unix_seconds.load(Ordering::Relaxed);
        let latest = seconds(at).max(known).min(seconds(SystemTime::now()));
        self.unix_seconds.store(latest, Ordering::Relaxed);
    }
}

#[derive(Clone, Debug, Default)]
struct Contacts(Arc<Mutex<Vec<Weak<Contact>>>>);

impl Contacts {
    fn lock(&self) -> MutexGuard<'_, Vec<Weak<Contact>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Collector for Contacts {
    /// Pods have several watches, of which the one that is furthest behind counts.
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut oldest = BTreeMap::new();
        for contact in self.lock().iter().filter_map(Weak::upgrade) {
            let seconds = contact.unix_seconds.load(Ordering::Relaxed);
            let entry = oldest.entry(contact.resource.clone()).or_insert(seconds);
            *entry = seconds.min(*entry);
        }
        let mut family = encoder.encode_descriptor(
            "ebpf_proxy_api_last_contact_timestamp_seconds",
            "When the watch of a resource was last known to work",
            None,
            MetricType::Gauge,
        )?;
        oldest.into_iter().try_for_each(|(resource, seconds)| {
            ConstGauge::new(seconds).encode(family.encode_family(&[("resource", resource)])?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resource_is_as_stale_as_its_stalest_watch_that_still_runs() {
        let mut registry = Registry::default();
        let metrics = Metrics::register(&mut registry);
        let sample = || {
            let page = crate::metrics::encode(&registry).unwrap();
            let (_, rest) = page.split_once("{resource=\"pods\"} ")?;
            rest.lines().next().map(str::to_owned)
        };
        let [behind, ahead] = [10, 20].map(|seconds| {
            let contact = metrics.contact("pods".to_owned());
            contact.record(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
            contact.record(SystemTime::UNIX_EPOCH);
            contact
        });
        assert_eq!(sample().unwrap(), "10");
        drop(behind);
        assert_eq!(sample().unwrap(), "20");
        drop(ahead);
        assert_eq!(sample(), None);
    }
}
