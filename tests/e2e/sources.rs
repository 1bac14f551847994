//! How the agent follows the API server and files when they misbehave, and what it reports.

use std::fs;

use crate::support::*;

/// Lets the user `limited` list and watch `resources`, and post Events.
fn grant(lab: &Lab, resources: &[&str]) -> Result<()> {
    let group = "rbac.authorization.k8s.io";
    lab.apply(&json!({
        "apiVersion": format!("{group}/v1"), "kind": "ClusterRole", "metadata": {"name": "limited"},
        "rules": [
            {"apiGroups": ["", "discovery.k8s.io"], "resources": resources, "verbs": ["list", "watch"]},
            {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
        ],
    }))?;
    lab.apply(&json!({
        "apiVersion": format!("{group}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": "limited"},
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "limited"},
        "subjects": [{"apiGroup": group, "kind": "User", "name": "limited"}],
    }))
}

#[test]
fn three_nodes_make_one_event_of_a_bad_annotation() -> Result<()> {
    cluster().proxies(3).run(|lab| {
        let backend = &lab.nodes[1].pods[0];
        let mut service = lab.create(
            Service::cluster_ip()
                .backends(&[backend])
                .annotate("scheduler", "fastest"),
        )?;
        let problems = r#"ebpf_proxy_problems{reason="InvalidAnnotation""#;
        for node in &lab.nodes {
            node.pods[0].reaches(service.on_cluster_ip(Family::V4.tcp()), &[backend])?;
            node.await_log(&[&service.name, "fastest"])?;
            ensure!(node.metric(problems)? == 1.0);
        }
        events::await_warnings(lab, &service.name, "fastest")?;

        lab.update(&mut service, |service| service.annotate("scheduler", "rr"))?;
        ensure!(lab.nodes[0].metric(problems)? == 0.0);
        ensure_eq!(events::await_warnings(lab, &service.name, "")?.len(), 1);
        Ok(())
    })
}

#[test]
fn a_pods_weight_that_the_scheduler_ignores_is_reported_by_its_node() -> Result<()> {
    cluster().proxies(2).run(|lab| {
        let [node, other, _] = &lab.nodes;
        let target = json!({"targetRef": {"kind": "Pod", "name": "heavy"}});
        let mut service = lab.create(
            Service::cluster_ip()
                .spec(json!({"selector": {"app": "web"}}))
                .endpoints([Endpoint::of(&node.pods[0]).with(target)]),
        )?;
        lab.apply(&json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {
                "namespace": "default", "name": "heavy",
                "labels": {"app": "web"}, "annotations": {"ebpf-proxy/weight": "5"},
            },
            "spec": {"nodeName": node.name, "containers": [{"name": "server", "image": "none"}]},
        }))?;
        events::await_warnings(
            lab,
            &service.name,
            "weight of its Pods: the scheduler random",
        )?;
        let problems = r#"ebpf_proxy_problems{reason="InvalidAnnotation""#;
        ensure_eq!(
            [node.metric(problems)?, other.metric(problems)?],
            [1.0, 0.0]
        );

        lab.update(&mut service, |service| service.annotate("scheduler", "wrr"))?;
        ensure_eq!(node.metric(problems)?, 0.0);
        Ok(())
    })
}

#[test]
fn missing_permissions_for_pods_and_nodes_block_no_service() -> Result<()> {
    cluster().proxies(0).run(|lab| {
        let [node, other, _] = &lab.nodes;
        let [kept, drained] = [&other.pods[0], &other.pods[1]];
        lab.apply(&json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {
                "namespace": "default", "name": "drained",
                "labels": {"app": "web"}, "annotations": {"ebpf-proxy/weight": "0"},
            },
            "spec": {"containers": [{"name": "server", "image": "none"}]},
        }))?;
        let target = json!({"targetRef": {"kind": "Pod", "name": "drained"}});
        let service = Service::cluster_ip()
            .spec(json!({"selector": {"app": "web"}}))
            .annotate("scheduler", "wrr")
            .endpoints([Endpoint::of(kept), Endpoint::of(drained).with(target)]);
        grant(lab, &["services", "endpointslices"])?;
        let mut kubeconfig: Value = serde_json::from_slice(&fs::read(lab.api()?.kubeconfig())?)?;
        kubeconfig["users"][0]["user"]["as"] = json!("limited");
        let path = lab.directory().join("limited");
        fs::write(&path, kubeconfig.to_string())?;
        node.start_proxy(&[&format!("--kubeconfig={}", path.display())])?;
        node.await_proxy()?;
        lab.settle()?;
        let log = node.with_proxy(|proxy| proxy.log())?;
        ensure!(
            !log.contains("cannot watch Pods"),
            "no Service needs them yet: {log}"
        );

        let service = lab.create(service)?;
        let request = service.on_cluster_ip(Family::V4.tcp());
        node.pods[0].reaches(request, &[kept, drained])?;
        events::await_warnings(lab, &service.name, "RBAC")?;
        grant(lab, &["services", "endpointslices", "pods"])?;
        eventually(|| node.pods[0].reaches(request, &[kept]))
    })
}

#[test]
fn a_node_with_no_object_is_served_and_reports_its_syncs() -> Result<()> {
    cluster().proxies(0).run(|lab| {
        let [node, other, _] = &lab.nodes;
        lab.remove(&node.object())?;
        node.start_proxy(&[])?;
        node.await_proxy()?;
        node.await_log(&["there is no Node", "--hostname-override"])?;

        let future = json!({"endpoints.kubernetes.io/last-change-trigger-time": "2200-01-01T00:00:00Z"});
        let service = Service::node_port()
            .families(&[Family::V4])
            .spec(json!({"internalTrafficPolicy": "Local"}))
            .slice("main", [Endpoint::of(&other.pods[0])], json!({"metadata": {"annotations": future}}));
        let service = lab.create(service)?;
        lab.outside.reaches(service.on_node(node, Family::V4.tcp()), &[&other.pods[0]])?;
        let lacking = r#"kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family="IPv4",traffic_policy="internal""#;
        ensure!(node.metric(lacking)? == 2.0, "one for TCP and one for UDP");
        ensure!(node.metric("kubeproxy_network_programming_duration_seconds_count")? == 1.0);
        ensure!(node.metric("ebpf_proxy_update_duration_seconds_count")? >= 2.0);
        lab.delete(&service)?;
        ensure!(node.metric(lacking)? == 0.0);
        Ok(())
    })
}

#[test]
fn a_file_that_is_broken_at_a_restart_removes_nothing() -> Result<()> {
    lab().run(|lab| {
        let [node, other, _] = &lab.nodes;
        let (client, backend, channel) = (&node.pods[0], &other.pods[0], Family::V4.tcp());
        let [whole, split, later] = [(); 3].map(|()| Service::node_port().backends(&[backend]));
        let (mut in_file, of_split) = (whole.objects(lab.stack()), split.objects(lab.stack()));
        lab.apply(&of_split[0])?;
        in_file.extend_from_slice(&of_split[1..]);
        let path = lab.manifests()?.join("mine.json");
        fs::write(&path, json!({"kind": "List", "items": in_file}).to_string())?;
        lab.settle()?;

        node.stop_proxy(Signal::KILL)?;
        fs::write(&path, "kind: List\nitems: [\n")?;
        node.start_proxy(&[])?;
        node.await_log(&["mine.json", "line"])?;
        for service in [&whole, &split, &lab.create(later)?] {
            client.reaches(service.on_cluster_ip(channel), &[backend])?;
        }

        fs::remove_file(&path)?;
        eventually(|| {
            lab.outside
                .fails(whole.on_node(node, channel), Failure::Refused)?;
            client.fails(split.on_cluster_ip(channel), Failure::Refused)
        })
    })
}

#[test]
fn a_watch_whose_connection_dies_silently_is_replaced() -> Result<()> {
    cluster().run(|lab| {
        let [node, other, _] = &lab.nodes;
        let sockets = node.sh("ss -Htn state established '( dport = :6443 )'")?;
        let local_ends = sockets.lines().filter_map(|line| line.split_whitespace().nth(2));
        let ports: Vec<_> = local_ends.filter_map(|end| end.rsplit(':').next()).collect();
        node.nft(format!(
            "table inet silence {{ chain in {{ type filter hook input priority 0; tcp dport {{ {} }} drop; }}; }}",
            ports.join(", ")
        ))?;
        let service = Service::cluster_ip().backends(&[&other.pods[0]]);
        lab.write(&service)?;
        let request = service.on_cluster_ip(Family::V4.tcp()).impatient();
        eventually(|| node.pods[0].answer(request))?;
        node.await_log(&["cannot watch Services", "timed out"])
    })
}
