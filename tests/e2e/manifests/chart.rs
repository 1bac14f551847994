//! What the chart makes of its values.

use std::fs;
use std::process::Command;

use super::{stored, workspace};
use crate::support::*;

const API_SERVER: &str = "https://192.0.2.1:6443";

fn render(values: Value) -> Result<Vec<Value>> {
    let mut helm = Command::new("helm");
    helm.args([
        "template",
        "ebpf-proxy",
        "--namespace=kube-system",
        "--kube-version=1.34.0",
    ]);
    for (key, value) in values.as_object().into_iter().flatten() {
        helm.arg(format!("--set-json={key}={value}"));
    }
    let yaml = output(helm.arg(workspace().join("manifests/chart")))?;
    Ok(serde_saphyr::from_multiple(&yaml)?)
}

fn named<'a>(objects: &'a [Value], kind: &str, name: &str) -> Result<&'a Value> {
    let is_it = |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == name;
    objects
        .iter()
        .find(is_it)
        .with_context(|| format!("no {kind} {name}"))
}

fn pod(objects: &[Value]) -> Result<&Value> {
    Ok(&named(objects, "DaemonSet", "ebpf-proxy")?["spec"]["template"]["spec"])
}

#[test]
fn a_bad_value_is_named() -> Result<()> {
    for (key, value, words) in [
        ("optin", json!(true), "optin"),
        ("healthPort", json!(70000), "healthPort"),
        ("clusterCIDR", json!("10.244.0.0"), "clusterCIDR"),
        ("extraArgs", json!("--xdp=native"), "extraArgs"),
        ("uninstall", json!({"drain": "soon"}), "drain"),
        ("apiServer", json!(""), "set apiServer"),
        ("apiServer", json!([]), "set apiServer"),
        (
            "updateStrategy",
            json!({"rollingUpdate": {"maxSurge": 1}}),
            "maxSurge",
        ),
        (
            "kubeProxy",
            json!({"configMap": "kube-proxy"}),
            "leave config and clusterCIDR empty",
        ),
    ] {
        let mut values = json!({"apiServer": API_SERVER, "config": {"mode": "ipvs"}});
        values[key] = value;
        let error = render(values)
            .err()
            .with_context(|| format!("{key} is taken"))?
            .to_string();
        let (_, complaint) = error
            .split_once("exit status")
            .context("helm did not run")?;
        ensure_mentions(complaint, &[words])?;
    }
    Ok(())
}

#[test]
fn the_released_values_alone_give_the_same_objects() -> Result<()> {
    let mut values = json!({"apiServer": API_SERVER});
    let usual = render(values.clone())?;
    // As under `helm upgrade --reuse-values`.
    let newer = "kubeProxy config optIn affinity extraLabels podLabels extraEnv extraVolumes extraVolumeMounts \
        uninstall podMonitor prometheusRule dashboard priorityClassName minReadySeconds updateStrategy";
    newer.split(' ').for_each(|key| values[key] = Value::Null);
    ensure_eq!(render(values)?, usual);
    Ok(())
}

#[test]
fn the_agent_reads_the_config_value_with_the_values_that_would_be_flags() -> Result<()> {
    let objects = render(json!({
        "apiServer": API_SERVER,
        "clusterCIDR": "10.244.0.0/16",
        "podMonitor": {"enabled": true},
        "config": {"mode": "ipvs", "conntrack": {"min": 2_000_000}},
    }))?;
    ensure_mentions(
        &pod(&objects)?.to_string(),
        &["--config=/etc/ebpf-proxy/config.yaml", "ebpf-proxy-config"],
    )?;
    let file = named(&objects, "ConfigMap", "ebpf-proxy-config")?["data"]["config.yaml"].as_str();
    lab().proxies(0).run(|lab| {
        let path = lab.directory().join("config.yaml");
        fs::write(&path, file.context("no file")?)?;
        let flags = [
            &format!("--config={}", path.display()),
            "--write-config-to=/dev/stdout",
        ];
        ensure_mentions(
            &output(&mut lab.nodes[0].proxy_command(&Proxy::agent(), &flags))?,
            &["ipvs", "2000000", "10.244.0.0/16", "0.0.0.0:10249"],
        )
    })
}

#[test]
fn with_no_cluster_nothing_is_rendered_that_uninstalls() -> Result<()> {
    let objects = render(json!({"apiServer": API_SERVER, "uninstall": {"force": true}}))?;
    let kinds = Vec::from_iter(objects.iter().map(|object| &object["kind"]));
    ensure_eq!(
        kinds,
        [
            "ServiceAccount",
            "ClusterRole",
            "ClusterRoleBinding",
            "DaemonSet"
        ]
    );
    Ok(())
}

#[test]
fn the_daemon_set_takes_several_servers_a_priority_and_a_strategy() -> Result<()> {
    let spec = |mut values: Value| -> Result<Value> {
        values["apiServer"] = json!([API_SERVER, "https://[2001:db8::1]:6443"]);
        Ok(named(&render(values)?, "DaemonSet", "ebpf-proxy")?["spec"].clone())
    };
    let slow = spec(json!({
        "minReadySeconds": 30,
        "priorityClassName": "",
        "updateStrategy": {"rollingUpdate": {"maxUnavailable": 1}},
    }))?;
    ensure_eq!(slow["minReadySeconds"], 30);
    ensure_eq!(
        slow["updateStrategy"]["rollingUpdate"],
        json!({"maxSurge": 0, "maxUnavailable": 1})
    );
    let pod = &slow["template"]["spec"];
    ensure_eq!(pod["priorityClassName"], Value::Null);
    ensure_eq!(
        pod["containers"][0]["args"][0],
        format!("--master={API_SERVER},https://[2001:db8::1]:6443")
    );

    let manual =
        spec(json!({"priorityClassName": "high", "updateStrategy": {"type": "OnDelete"}}))?;
    ensure_eq!(manual["updateStrategy"], json!({"type": "OnDelete"}));
    ensure_eq!(manual["template"]["spec"]["priorityClassName"], "high");
    Ok(())
}

#[test]
fn an_images_tag_may_be_a_number() -> Result<()> {
    let objects = render(json!({"apiServer": API_SERVER, "image": {"tag": 20_270_102}}))?;
    ensure_eq!(
        pod(&objects)?["containers"][0]["image"],
        "localhost/ebpf-proxy:20270102"
    );
    Ok(())
}

#[test]
fn no_affinity_admits_a_disabled_node() -> Result<()> {
    let (pool, name) = (
        json!({"key": "pool", "operator": "Exists"}),
        json!({"key": "metadata.name", "operator": "In", "values": ["node1"]}),
    );
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let terms =
        json!({"nodeSelectorTerms": [{"matchExpressions": [pool]}, {"matchFields": [name]}]});
    let objects =
        render(json!({"apiServer": API_SERVER, "affinity": {"nodeAffinity": {required: terms}}}))?;
    let terms = &pod(&objects)?["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"];
    ensure_mentions(
        &terms[0].to_string(),
        &["ebpf-proxy/disabled", "fargate", "pool"],
    )?;
    ensure_mentions(
        &terms[1].to_string(),
        &["ebpf-proxy/disabled", "fargate", "node1"],
    )
}

#[test]
fn monitoring_is_optional_and_holds_the_shipped_files() -> Result<()> {
    let plain = Value::from(render(json!({"apiServer": API_SERVER}))?).to_string();
    ensure!(!plain.contains("monitoring.coreos.com") && !plain.contains("grafana"));

    let on = json!({"enabled": true});
    let relabelings =
        json!([{"sourceLabels": ["__meta_kubernetes_pod_node_name"], "targetLabel": "node"}]);
    let metric_relabelings = json!([{"action": "labeldrop", "regex": "pod"}]);
    let monitor = json!({"enabled": true, "relabelings": relabelings, "metricRelabelings": metric_relabelings});
    let objects = render(
        json!({"apiServer": API_SERVER, "podMonitor": monitor, "prometheusRule": on, "dashboard": on}),
    )?;
    let container = &pod(&objects)?["containers"][0];
    let endpoint = &named(&objects, "PodMonitor", "ebpf-proxy")?["spec"]["podMetricsEndpoints"][0];
    ensure_eq!(endpoint["relabelings"], relabelings);
    ensure_eq!(endpoint["metricRelabelings"], metric_relabelings);
    ensure_eq!(
        container["ports"],
        json!([{"name": endpoint["port"], "containerPort": 10249}])
    );
    ensure_mentions(
        &container["args"].to_string(),
        &["--metrics-bind-address=0.0.0.0:10249"],
    )?;
    let shipped = |name| fs::read_to_string(workspace().join("manifests/monitoring").join(name));
    ensure_eq!(
        named(&objects, "PrometheusRule", "ebpf-proxy")?["spec"],
        serde_saphyr::from_str::<Value>(&shipped("alerts.yaml")?)?
    );
    ensure_eq!(
        named(&objects, "ConfigMap", "ebpf-proxy-dashboard")?["data"]["ebpf-proxy.json"],
        shipped("dashboard.json")?
    );
    Ok(())
}

#[test]
fn the_api_server_takes_every_addition() -> Result<()> {
    let values = json!({
        "apiServer": API_SERVER,
        "config": {"mode": "nftables"},
        "optIn": true,
        "podAccess": true,
        "nodeSelector": {"pool": "edge"},
        "dashboard": {"enabled": true},
        "extraLabels": {"team": "network", "app.kubernetes.io/name": "other"},
        "podLabels": {"tier": "node"},
        "extraEnv": [{"name": "HTTPS_PROXY", "value": "http://192.0.2.2:3128"}],
        "extraVolumes": [{"name": "authority", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "authority", "mountPath": "/authority"}],
    });
    cluster().proxies(0).run(|lab| {
        let with_hooks = |values: Value| {
            let helm = "helm template chart --namespace=kube-system --dry-run=server -f -";
            stored(lab, &format!("echo '{values}' | {helm}"))
        };
        let eks = json!({"configMap": "kube-proxy-config", "key": "config", "kubeconfigConfigMap": "kube-proxy"});
        ensure_kube_proxys_config_maps_are_mounted(&with_hooks(json!({"kubeProxy": eks}))?)?;

        let objects = with_hooks(values)?;
        for object in &objects {
            ensure_eq!(
                object["metadata"]["labels"]["team"],
                "network",
                "in {object}"
            );
        }
        ensure_eq!(
            pod(&objects)?["nodeSelector"],
            json!({"pool": "edge", "ebpf-proxy/enabled": "true"})
        );
        ensure_mentions(
            &named(&objects, "DaemonSet", "ebpf-proxy")?["spec"]["template"].to_string(),
            &[
                "tier",
                "team",
                "checksum/config",
                "HTTPS_PROXY",
                "emptyDir",
                "/authority",
            ],
        )
    })
}

fn ensure_kube_proxys_config_maps_are_mounted(objects: &[Value]) -> Result<()> {
    let job = &named(objects, "Job", "ebpf-proxy-uninstall")?["spec"]["template"]["spec"];
    for pod in [pod(objects)?, job] {
        ensure_eq!(
            pod["containers"][0]["args"],
            json!(["--config=/var/lib/kube-proxy/config"])
        );
        let sources =
            r#"[{"configMap":{"name":"kube-proxy-config"}},{"configMap":{"name":"kube-proxy"}}]"#;
        ensure_mentions(
            &pod.to_string(),
            &[sources, r#""mountPath":"/var/lib/kube-proxy""#],
        )?;
    }
    Ok(())
}
