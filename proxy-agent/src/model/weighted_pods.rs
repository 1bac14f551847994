//! The Pods that have a weight, known only so that a Service which ignores it can say so.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::{Endpoint, ObjectName, Pod, PodId};

/// By namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WeightedPods(HashMap<Box<str>, HashSet<Target>>);

/// How an endpoint finds its Pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Target {
    Named(PodId),
    At(IpAddr),
}

impl WeightedPods {
    /// Those of `pods` that have the annotation, with a good value or a bad one.
    pub(crate) fn among<'a>(
        pods: impl IntoIterator<Item = (&'a ObjectName, &'a Arc<Pod>)>,
    ) -> Self {
        let mut weighted = Self::default();
        for (name, pod) in pods {
            if pod.weight.is_some() || pod.problem.is_some() {
                let targets = weighted.0.entry(name.namespace().into()).or_default();
                targets.insert(Target::Named(pod.id));
                targets.extend(pod.addresses.iter().copied().map(Target::At));
            }
        }
        weighted
    }

    pub(super) fn back_any<'a>(
        &self,
        service: &ObjectName,
        mut endpoints: impl Iterator<Item = &'a Endpoint>,
    ) -> bool {
        let target = |it: &Endpoint| it.pod.map_or(Target::At(it.address), Target::Named);
        let targets = self.0.get(service.namespace());
        targets.is_some_and(|targets| endpoints.any(|it| targets.contains(&target(it))))
    }
}
