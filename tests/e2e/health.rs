//! The health and metrics servers.

use std::net::Ipv4Addr;

use crate::support::*;

matrix!(tc_and_xdp: the_health_check_node_port_counts_ready_local_endpoints);
matrix!(once:
    a_node_that_is_going_away_is_unhealthy_but_alive(cluster()),
    dashboards_find_their_metrics(cluster()),
    drops_are_counted_by_reason,
);

fn the_health_check_node_port_counts_ready_local_endpoints(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let mut service = Service::load_balancer().spec(json!({"externalTrafficPolicy": "Local"}));
    let port = service.health_check_node_port();
    let cases = [
        (
            vec![
                Endpoint::of(&node.pods[0]),
                Endpoint::of(&node.pods[1]),
                Endpoint::of(&there.pods[0]),
            ],
            200,
            2,
        ),
        (
            vec![
                Endpoint::of(&node.pods[0]).terminating(),
                Endpoint::of(&there.pods[0]),
            ],
            503,
            0,
        ),
    ];
    for (endpoints, status, count) in cases {
        lab.update(&mut service, |service| service.endpoints(endpoints))?;
        let body = json!({"service": {"namespace": "default", "name": service.name}, "localEndpoints": count, "serviceProxyHealthy": true});
        for family in lab.families() {
            eventually(|| {
                let response = lab.outside.get((node.ip[family], port), "/healthz")?;
                ensure_eq!((response.status, &response.json()?), (status, &body));
                ensure_eq!(
                    response.headers["x-load-balancing-endpoint-weight"],
                    count.to_string()
                );
                Ok(())
            })?;
        }
    }
    lab.delete(&service)?;
    eventually(|| {
        lab.outside.fails(
            Request::new((node.ip[Family::V4], port), Transport::Tcp).impatient(),
            Failure::Refused,
        )
    })
}

fn a_node_that_is_going_away_is_unhealthy_but_alive(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let get = |path| lab.outside.get((node.ip[Family::V4], 10256), path);
    let tainted = json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}});
    for (patch, status) in [(tainted, 503), (json!({}), 200)] {
        lab.set_node(node, patch)?;
        eventually(|| {
            ensure_eq!(get("/healthz")?.status, status);
            Ok(())
        })?;
        let health = get("/healthz")?.json()?;
        ensure_eq!(health["nodeEligible"], status == 200);
        ensure!(
            health["lastUpdated"].is_string() && health["currentTime"].is_string(),
            "{health}"
        );
        ensure_eq!(get("/livez")?.status, 200);
    }
    Ok(())
}

fn dashboards_find_their_metrics(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    // Only changes made after the proxy's start are timed.
    let now = node.sh("date --utc +%Y-%m-%dT%H:%M:%S.%NZ")?;
    let stamped = json!({"metadata": {"annotations": {"endpoints.kubernetes.io/last-change-trigger-time": now.trim()}}});
    lab.create(Service::cluster_ip().slice("main", [Endpoint::of(&node.pods[1])], stamped))?;
    ensure_eq!(
        node.get((Ipv4Addr::LOCALHOST, 10249), "/proxyMode")?.status,
        200
    );
    for name in [
        "kubeproxy_network_programming_duration_seconds_count",
        "kubeproxy_sync_proxy_rules_duration_seconds_count",
        "kubeproxy_sync_proxy_rules_endpoint_changes_total",
        "kubeproxy_sync_proxy_rules_service_changes_total",
        "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
        "kubeproxy_proxy_livez_total",
        "process_resident_memory_bytes",
    ] {
        eventually(|| {
            ensure!(node.metric(name)? > 0.0, "{name} is 0");
            Ok(())
        })?;
    }
    Ok(())
}

fn drops_are_counted_by_reason(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let guarded = || Service::load_balancer().backends(&[&there.pods[0]]);
    for (service, failure, reason) in [
        (Service::load_balancer(), Failure::Refused, "no_endpoints"),
        (
            guarded().spec(json!({"externalTrafficPolicy": "Local"})),
            Failure::TimedOut,
            "no_local_endpoints",
        ),
        (
            guarded().spec(json!({"loadBalancerSourceRanges": ["192.0.2.0/24"]})),
            Failure::TimedOut,
            "source_not_allowed",
        ),
    ] {
        let service = lab.create(service)?;
        let count = || node.metric(&format!("ebpf_proxy_drops_total{{reason=\"{reason}\""));
        let before = count()?;
        lab.outside
            .fails(service.on_balancer(Family::V4.udp()), failure)?;
        ensure_eq!(count()? - before, 1.0, "for {reason}");
    }
    Ok(())
}
