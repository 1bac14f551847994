//! What an uninstall makes of the agent's DaemonSet and of kube-proxy's.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetSpec};
use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use crate::config;

pub const AGENT: &str = "ebpf-proxy";
pub const CLEANUP: &str = "ebpf-proxy-cleanup";
const PROGRAM: &str = "proxy-agent";
/// No node has this label.
const HELD: &str = "ebpf-proxy/held";
const OUR_LABELS: &str = "ebpf-proxy/";

/// It runs on the agent's nodes, with its image, mounts and privileges. A pod is ready once its node is clean.
/// With no kube-proxy it has no pods until its [`release`].
pub fn cleanup(agent: &DaemonSet, drain: Duration, has_kube_proxy: bool) -> Result<DaemonSet> {
    let template = agent.spec.clone().unwrap_or_default().template;
    let pod = template.spec.unwrap_or_default();
    let proxy = pod.containers.iter().find(|it| it.name == PROGRAM);
    let proxy = proxy.with_context(|| format!("{AGENT} has no container named {PROGRAM}"))?;

    let mut arguments = vec![
        format!("--drain={}s", drain.as_secs_f64()),
        "--wait-for-agent".into(),
    ];
    arguments.extend(
        ["--pin-path", "--state-path"]
            .into_iter()
            .filter_map(|name| last_flag(proxy, name)),
    );
    arguments.extend(has_kube_proxy.then(|| "--wait-for-kube-proxy".into()));
    // With no ports and no requests, it fits on a node beside the agent.
    let container = |name: &str, arguments| Container {
        name: name.into(),
        command: Some(vec![PROGRAM.into(), "cleanup".into()]),
        args: Some(arguments),
        ports: None,
        resources: None,
        startup_probe: None,
        liveness_probe: None,
        readiness_probe: None,
        lifecycle: None,
        ..proxy.clone()
    };
    let labels = Some(BTreeMap::from([(
        "app.kubernetes.io/name".into(),
        CLEANUP.into(),
    )]));
    // Admission policies may ask for the others.
    let mut pod_metadata = template.metadata.unwrap_or_default();
    (pod_metadata.labels.get_or_insert_default()).extend(labels.clone().unwrap_or_default());
    let mut node_selector = pod.node_selector.clone().unwrap_or_default();
    node_selector.extend((!has_kube_proxy).then(|| (HELD.into(), "true".into())));
    let pod = PodSpec {
        node_selector: Some(node_selector),
        init_containers: Some(vec![container("cleanup", arguments)]),
        containers: vec![container("pause", vec!["pause".into()])],
        // Neither has anything to finish, nor a handler for SIGTERM.
        termination_grace_period_seconds: Some(1),
        ..pod.clone()
    };
    Ok(DaemonSet {
        metadata: ObjectMeta {
            name: Some(CLEANUP.into()),
            labels: labels.clone(),
            ..ObjectMeta::default()
        },
        spec: Some(DaemonSetSpec {
            selector: LabelSelector {
                match_labels: labels,
                match_expressions: None,
            },
            template: PodTemplateSpec {
                metadata: Some(pod_metadata),
                spec: Some(pod),
            },
            ..DaemonSetSpec::default()
        }),
        status: None,
    })
}

/// The merge patch that lets the cleanup begin, if it has not.
pub fn release(cleanup: &DaemonSet) -> Option<Value> {
    let pod = cleanup.spec.as_ref()?.template.spec.as_ref()?;
    let is_held = pod.node_selector.as_ref()?.contains_key(HELD);
    is_held.then(|| json!({"spec": {"template": {"spec": {"nodeSelector": {HELD: null}}}}}))
}

/// With its value.
fn last_flag(proxy: &Container, name: &str) -> Option<String> {
    let words = proxy.command.iter().chain(&proxy.args).flatten();
    let mut words = words.map(|word| config::normalize(word.into()).display().to_string());
    let mut value = None;
    while let Some(word) = words.next() {
        match word.split_once('=') {
            Some((flag, given)) if flag == name => value = Some(given.into()),
            None if word == name => value = words.next().or(value),
            _ => {}
        }
    }
    value.map(|value| format!("{name}={value}"))
}

/// Whether the controller has seen it as it is, and has found no node for it.
pub fn has_no_node(daemon_set: &DaemonSet) -> bool {
    let status = daemon_set.status.clone().unwrap_or_default();
    status.observed_generation >= daemon_set.metadata.generation
        && status.desired_number_scheduled == 0
}

/// How far the cleanup is, unless it is done.
pub fn unfinished(cleanup: &DaemonSet) -> Option<String> {
    let status = cleanup.status.clone().unwrap_or_default();
    if status.observed_generation < cleanup.metadata.generation {
        return Some(format!("the controller manager has not seen {CLEANUP}"));
    }
    let (clean, all) = (status.number_ready, status.desired_number_scheduled);
    (clean < all).then(|| format!("{clean} of {all} nodes are clean"))
}

/// The merge patch that takes our labels out of a DaemonSet's choice of nodes, if they are in it.
pub fn without_our_labels(daemon_set: &DaemonSet) -> Option<Value> {
    let pod = daemon_set.spec.as_ref()?.template.spec.as_ref()?;
    let mut patch = Value::Null;
    for key in pod.node_selector.iter().flat_map(BTreeMap::keys) {
        if key.starts_with(OUR_LABELS) {
            patch["nodeSelector"][key] = Value::Null;
        }
    }
    let affinity = pod
        .affinity
        .as_ref()
        .and_then(|it| it.node_affinity.as_ref());
    let required = affinity.and_then(|it| {
        it.required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    if let Some(before) = required {
        let (mut after, mut admits_any) = (before.clone(), false);
        for term in &mut after.node_selector_terms {
            if let Some(expressions) = &mut term.match_expressions {
                expressions.retain(|expression| !expression.key.starts_with(OUR_LABELS));
                // Left as it is, an empty term would match no node.
                admits_any |= expressions.is_empty() && term.match_fields.is_none();
            }
        }
        if after != *before {
            after.node_selector_terms.dedup();
            patch["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!((!admits_any).then_some(after));
        }
    }
    (!patch.is_null()).then(|| json!({"spec": {"template": {"spec": patch}}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn daemon_set(pod: Value) -> DaemonSet {
        serde_json::from_value(json!({"spec": {"selector": {}, "template": {"spec": pod}}}))
            .unwrap()
    }

    fn patch_of(pod: Value) -> Option<Value> {
        without_our_labels(&daemon_set(pod)).map(|patch| patch["spec"]["template"]["spec"].clone())
    }

    fn requiring(required: Value) -> Value {
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}})
    }

    fn terms(terms: &[&[&str]]) -> Value {
        let exists = |key: &&str| json!({"key": key, "operator": "Exists"});
        let term =
            |keys: &&[&str]| json!({"matchExpressions": Vec::from_iter(keys.iter().map(exists))});
        requiring(json!({"nodeSelectorTerms": Vec::from_iter(terms.iter().map(term))}))
    }

    #[test]
    fn only_our_labels_leave_kube_proxys_choice_of_nodes() {
        let (enabled, disabled) = ("ebpf-proxy/enabled", "ebpf-proxy/disabled");
        assert_eq!(
            patch_of(json!({"nodeSelector": {disabled: "true", "os": "linux"}})),
            Some(json!({"nodeSelector": {disabled: null}}))
        );
        assert_eq!(
            patch_of(terms(&[&["os", enabled], &["os", disabled]])),
            Some(terms(&[&["os"]]))
        );
        assert_eq!(
            patch_of(terms(&[&[enabled], &["os"]])),
            Some(requiring(Value::Null))
        );
        assert_eq!(patch_of(terms(&[&["os"]])), None);
    }

    #[test]
    fn only_a_cleanup_with_no_kube_proxy_waits_for_its_release() {
        let agent = daemon_set(json!({"containers": [{"name": PROGRAM}]}));
        let is_held = |has_kube_proxy| {
            release(&cleanup(&agent, Duration::ZERO, has_kube_proxy).unwrap()).is_some()
        };
        assert_eq!([true, false].map(is_held), [false, true]);
    }

    #[test]
    fn the_cleanup_gets_the_agents_last_pin_path() {
        for (args, path) in [
            (json!(["--xdp=native"]), None),
            (
                json!(["--pin-path=/a", "--pin_path=/b_c"]),
                Some("--pin-path=/b_c"),
            ),
            (json!(["--pin-path", "/a"]), Some("--pin-path=/a")),
        ] {
            let proxy = serde_json::from_value(json!({"name": PROGRAM, "args": args})).unwrap();
            assert_eq!(last_flag(&proxy, "--pin-path").as_deref(), path);
        }
    }
}
