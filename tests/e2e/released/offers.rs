//! The released metrics, JSON outputs, HTTP routes and Helm values, against their snapshots.

use std::net::Ipv4Addr;

use super::snapshot;
use crate::support::*;

matrix!(once: metrics_json_and_routes_stay(lab().flag("--sync-period=1s").flag("--logging-format=json")));

const HEALTH_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;

/// Each leaf of `value`, as `describe` gives it, under the keys that lead to it.
fn leaves(value: &Value, at: &str, describe: fn(&Value) -> Option<String>) -> Vec<String> {
    match value {
        Value::Object(fields) if !fields.is_empty() => (fields.iter())
            .flat_map(|(key, inner)| leaves(inner, &format!("{at}.{key}"), describe))
            .collect(),
        Value::Array(items) if !items.is_empty() => (items.iter())
            .flat_map(|inner| leaves(inner, &format!("{at}[]"), describe))
            .collect(),
        leaf => Vec::from_iter(describe(leaf).map(|leaf| format!("{at}: {leaf}"))),
    }
}

fn type_of(leaf: &Value) -> Option<String> {
    let name = match leaf {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        // Whether these are empty is a matter of the moment.
        Value::Array(_) | Value::Object(_) => return None,
    };
    Some(name.into())
}

#[test]
fn helm_values_and_their_defaults_stay() -> Result<()> {
    let values: Value =
        serde_saphyr::from_str(include_str!("../../../manifests/chart/values.yaml"))?;
    snapshot::assert_kept(
        "helm-values",
        leaves(&values, "values", |leaf| Some(leaf.to_string())),
    );
    Ok(())
}

fn metrics_json_and_routes_stay(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    // Between them, these give a value to every field that may have none.
    let endpoints = [
        Endpoint::of(&node.pods[1]),
        Endpoint::of(&there.pods[1]).terminating(),
    ];
    let full = Service::load_balancer()
        .annotate("scheduler", "wlc")
        .annotate("prefer-local", "true")
        .annotate("local-max-connections", "9")
        .spec(json!({
            "externalTrafficPolicy": "Local",
            "sessionAffinity": "ClientIP",
            "loadBalancerSourceRanges": ["192.0.2.0/24"],
        }));
    let full = lab.create(full.endpoints(endpoints))?;
    let plain = Service::node_port().annotate("scheduler", "fastest");
    let plain = lab.create(plain.backends(&[&there.pods[0]]))?;
    let empty = lab.create(Service::cluster_ip())?;
    let gone = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    let _open = Held::open_all(&[paths(lab, &plain), paths(lab, &gone)].concat())?;
    lab.delete(&gone)?;

    let mut outputs = subcommands(lab, &full, &plain, &empty)?;
    let log = node.with_proxy(|agent| agent.log())?;
    let start = log
        .lines()
        .find(|line| line.contains("starting ebpf-proxy"));
    outputs.push((
        "log".into(),
        serde_json::from_str(start.context("no start in the log")?)?,
    ));

    let service_path = format!("/services/default/{}", full.name);
    let mut routes = Vec::new();
    for (server, port, path) in [
        ("health", HEALTH_PORT, "/healthz"),
        ("health", HEALTH_PORT, "/livez"),
        ("health", HEALTH_PORT, &service_path),
        ("metrics", METRICS_PORT, "/healthz"),
        ("metrics", METRICS_PORT, "/metrics"),
        ("metrics", METRICS_PORT, "/proxyMode"),
        ("healthCheckNodePort", full.health_check_node_port(), "/"),
    ] {
        let response = eventually(|| node.get((Ipv4Addr::LOCALHOST, port), path))?;
        let route = format!("{server} {}", path.replace(&full.name, "NAME"));
        routes.push(format!("{route}: {}", response.status));
        for (name, value) in &response.headers {
            if !["date", "content-length"].contains(&name.as_str()) {
                routes.push(format!("{route}: {name}: {}", value.to_str()?));
            }
        }
        outputs.extend(response.json().map(|body| (route, body)));
    }
    snapshot::assert_kept("routes", routes);
    let shapes = outputs
        .iter()
        .flat_map(|(name, value)| leaves(value, name, type_of));
    snapshot::assert_kept("json", shapes);

    eventually(|| node.metric("ebpf_proxy_map_entries{map=\"names\""))?;
    let page = node
        .get((Ipv4Addr::LOCALHOST, METRICS_PORT), "/metrics")?
        .body;
    snapshot::assert_kept("metrics", page.lines().filter_map(series));
    Ok(())
}

fn subcommands(
    lab: &Lab,
    full: &Service,
    plain: &Service,
    empty: &Service,
) -> Result<Vec<(String, Value)>> {
    let (node, tcp) = (&lab.nodes[0], Family::V4.tcp());
    let mut outputs = Vec::new();
    let mut run = |words: &[&str]| {
        let text = node.cli(&[words, &["--output=json"]].concat())?;
        outputs.push((words[0].to_owned(), serde_json::from_str(&text)?));
        anyhow::Ok(())
    };
    run(&["services"])?;
    run(&["flows"])?;
    let from = format!("--from={}", node.pods[0].ip[Family::V4]);
    for service in [full, plain, empty, &Service::cluster_ip()] {
        run(&["explain", &service.on_cluster_ip(tcp).to.to_string(), &from])?;
    }

    let trace = node.spawn("trace", &mut node.cli_command(&["trace", "--output=json"]))?;
    let events = eventually(|| {
        lab.outside.answer(plain.on_node(node, tcp))?;
        node.pods[0].fails(empty.on_cluster_ip(tcp), Failure::Refused)?;
        let log = trace.log()?;
        ensure_mentions(&log, &["opened", "refused"])?;
        Ok(log
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<Vec<Value>, _>>()?)
    })?;
    outputs.extend(events.into_iter().map(|event| ("trace".to_owned(), event)));
    Ok(outputs)
}

/// A metric's type, or a sample's name and labels.
fn series(line: &str) -> Option<String> {
    match line.strip_prefix("# TYPE ") {
        Some(declaration) => Some(declaration.to_owned()),
        None if line.starts_with('#') => None,
        None => Some(
            line.rsplit_once(' ')?
                .0
                .replace(env!("CARGO_PKG_VERSION"), "VERSION"),
        ),
    }
}
