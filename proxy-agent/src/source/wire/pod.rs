use serde::Deserialize;

use super::{Convert, Metadata, Object, labels, unicast};
use crate::document::or_default;
use crate::model::{self, Labels, Placement, PodId, Term, Toleration};

pub type Pod = Object<Spec, Status>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    #[serde(deserialize_with = "labels")]
    node_selector: Labels,
    affinity: Option<Affinity>,
    #[serde(deserialize_with = "or_default")]
    tolerations: Vec<Toleration>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Affinity {
    node_affinity: Option<NodeAffinity>,
}

#[derive(Deserialize)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Option<Vec<Term>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    phase: Option<String>,
    #[serde(rename = "podIP")]
    pod_ip: Option<String>,
    #[serde(rename = "podIPs", deserialize_with = "or_default")]
    pod_ips: Vec<PodIp>,
}

#[derive(Deserialize)]
struct PodIp {
    ip: String,
}

impl Convert for Pod {
    type Model = model::Pod;

    const KIND: &str = "Pod";

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn convert(self, _: &str) -> Result<Option<model::Pod>, String> {
        let Self {
            metadata,
            spec,
            status,
        } = self;
        let phase = status.phase.unwrap_or_default().to_ascii_lowercase();
        if matches!(phase.as_str(), "succeeded" | "failed") {
            return Ok(None);
        }
        let weight = model::read_weight(
            &metadata.annotations,
            format_args!("Pod {}", metadata.name()),
        );
        let addresses = status
            .pod_ips
            .into_iter()
            .map(|entry| entry.ip)
            .chain(status.pod_ip);
        let required = spec
            .affinity
            .and_then(|affinity| affinity.node_affinity?.required);
        Ok(Some(model::Pod {
            id: PodId::of(metadata.name()),
            labels: metadata.labels,
            addresses: addresses.filter_map(|text| unicast(&text)).collect(),
            weight: weight.clone().unwrap_or_default(),
            placement: Placement {
                node_selector: spec.node_selector,
                terms: required.map(|selector| selector.node_selector_terms.unwrap_or_default()),
                tolerations: spec.tolerations,
            },
            problem: weight.err(),
        }))
    }
}
