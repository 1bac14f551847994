//! What `manifests/` holds, against a real API server and a real agent.

mod chart;
mod monitoring;
mod uninstall;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// A script in `manifests/`, for the cluster's administrator.
fn as_administrator(lab: &Lab, script: &str) -> Result<Command> {
    let mut shell = lab.router.command("sh");
    shell
        .args(["-ec", script])
        .current_dir(workspace().join("manifests"))
        .env("KUBECONFIG", lab.api()?.kubeconfig())
        .env("HOME", lab.directory());
    Ok(shell)
}

fn administer(lab: &Lab, script: &str) -> Result<String> {
    output(&mut as_administrator(lab, script)?)
}

/// The objects as the API server would store them, without what differs between two requests.
fn stored(lab: &Lab, render: &str) -> Result<Vec<Value>> {
    let json = administer(
        lab,
        &format!("{render} | kubectl create --dry-run=server --validate=strict -o json -f -"),
    )?;
    let mut objects = serde_json::Deserializer::from_str(&json)
        .into_iter()
        .collect::<Result<Vec<Value>, _>>()?;
    for object in &mut objects {
        let metadata = object["metadata"].as_object_mut().context("no metadata")?;
        metadata.retain(|key, _| !["uid", "creationTimestamp"].contains(&key.as_str()));
    }
    objects.sort_by_key(|object| format!("{}{}", object["kind"], object["metadata"]["name"]));
    Ok(objects)
}

#[test]
fn the_overlays_are_valid_and_the_chart_installs_the_same_as_the_base() -> Result<()> {
    cluster().proxies(0).run(|lab| {
        for (overlay, words) in [
            ("kubeadm", "--config="),
            ("eks", "--config="),
            ("kubeadm-opt-in", "ebpf-proxy/enabled"),
            ("eks-opt-in", "ebpf-proxy/enabled"),
            ("kubeadm/uninstall", "--kubeconfig="),
            ("eks/uninstall", "--kubeconfig="),
        ] {
            let objects = Value::from(stored(
                lab,
                &format!("kubectl kustomize overlays/{overlay}"),
            )?)
            .to_string();
            ensure!(
                objects.contains(words) && !objects.contains("API_SERVER"),
                "{objects}"
            );
        }
        let mut base = stored(
            lab,
            "{ kubectl kustomize .; echo ---; kubectl kustomize pod-access; }",
        )?;
        let daemon_set = base
            .iter_mut()
            .find(|object| object["kind"] == "DaemonSet")
            .context("no DaemonSet")?;
        let container = &mut daemon_set["spec"]["template"]["spec"]["containers"][0];
        ensure!(container["image"] == concat!("localhost/ebpf-proxy:", env!("CARGO_PKG_VERSION")));
        // The chart takes from its values what the base takes from a ConfigMap.
        container["env"]
            .as_array_mut()
            .context("no env")?
            .truncate(1);
        let values = "apiServer=$(API_SERVER),clusterCIDR=$(CLUSTER_CIDR),podAccess=true";
        let chart = stored(
            lab,
            &format!("helm template ebpf-proxy chart --namespace=kube-system --set '{values}'"),
        )?;
        ensure!(
            chart == base,
            "the chart gives\n{}\nand the base\n{}",
            Value::from(chart),
            Value::from(base)
        );
        Ok(())
    })
}

#[test]
fn the_shipped_rbac_is_enough_for_services_and_events() -> Result<()> {
    cluster().proxies(0).run(|lab| {
        let [node, node2, _] = &lab.nodes;
        let token = administer(
            lab,
            "kubectl apply -k . > /dev/null; kubectl -n kube-system create token ebpf-proxy",
        )?;
        let kubeconfig = lab.directory().join("service-account");
        fs::write(
            &kubeconfig,
            lab.api()?.kubeconfig_for(token.trim()).to_string(),
        )?;
        node.start_proxy(&[&format!("--kubeconfig={}", kubeconfig.display())])?;
        let service = lab.create(
            Service::cluster_ip()
                .annotate("scheduler", "fastest")
                .backends(&[&node2.pods[0]]),
        )?;
        lab.channels().try_for_each(|channel| {
            node.pods[0].reaches(service.on_cluster_ip(channel), &[&node2.pods[0]])
        })?;
        eventually(|| {
            let events = lab
                .api()?
                .get("/api/v1/namespaces/default/events")?
                .to_string();
            ensure!(events.contains("fastest"), "{events}");
            Ok(())
        })?;
        let log = node.with_proxy(|agent| agent.log())?;
        ensure!(!log.to_lowercase().contains("forbidden"), "{log}");
        Ok(())
    })
}
