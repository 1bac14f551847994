//! Which nodes accept a Service's traffic from outside.

use crate::support::*;

matrix!(tc_and_xdp:
    a_node_with_no_backend_is_closed_to_outsiders_only(lab().proxies(3)),
    labels_and_cordons_close_nodes(lab().proxies(3)),
);
matrix!(once: the_health_check_node_port_agrees);

/// Waits until exactly these nodes, counted from 1, are open, by their NodePorts and by their health paths.
pub fn await_open(lab: &Lab, service: &Service, open: &[usize]) -> Result<()> {
    for (node, number) in lab.nodes.iter().zip(1..) {
        let is_open = open.contains(&number);
        eventually(|| {
            for request in lab.channels().map(|channel| service.on_node(node, channel)) {
                if is_open {
                    lab.outside.answer(request).map(drop)
                } else {
                    lab.outside.fails(request, Failure::Refused)
                }?;
            }
            let health = lab.outside.get(
                (node.ip[Family::V4], 10256),
                &format!("/services/default/{}", service.name),
            )?;
            let weight = health
                .headers
                .get("x-load-balancing-endpoint-weight")
                .context("no weight")?;
            let expected = if is_open {
                (200, health.json()?["localEndpoints"].to_string())
            } else {
                (503, "0".to_owned())
            };
            ensure_eq!((health.status, weight.to_str()?.to_owned()), expected);
            Ok(())
        })
        .with_context(|| format!("wanting the nodes {open:?} open"))?;
    }
    Ok(())
}

fn a_node_with_no_backend_is_closed_to_outsiders_only(lab: &Lab) -> Result<()> {
    let [first, second, _] = &lab.nodes;
    let (local, remote) = (&first.pods[1], &second.pods[0]);
    let mut service = lab.create(Service::load_balancer().backends(&[remote]))?;
    await_open(lab, &service, &[1, 2, 3])?;
    let mut held = Held::open_all(&paths(lab, &service))?;

    lab.update(&mut service, |service| {
        service.annotate("entry-nodes", "with-backends")
    })?;
    await_open(lab, &service, &[2])?;
    Held::check_all(&mut held)?;
    for channel in lab.channels() {
        lab.outside
            .fails(service.on_balancer(channel), Failure::Refused)?;
        for request in [
            service.on_cluster_ip(channel),
            service.on_node(first, channel),
            service.on_balancer(channel),
        ] {
            all_reach(&[(&first.pods[0], request), (first, request)], &[remote])?;
        }
    }
    lab.update(&mut service, |service| service.backends(&[local, remote]))?;
    await_open(lab, &service, &[1, 2])
}

fn labels_and_cordons_close_nodes(lab: &Lab) -> Result<()> {
    let [first, second, third] = &lab.nodes;
    let service = Service::node_port()
        .backends(&[&second.pods[0]])
        .annotate("entry-nodes", "selector");
    let mut service = lab.create(service.annotate(
        "entry-node-selector",
        "topology.kubernetes.io/zone notin (west), !batch",
    ))?;
    await_open(lab, &service, &[1, 2])?;

    for label in [
        "batch",
        "node.kubernetes.io/exclude-from-external-load-balancers",
    ] {
        lab.set_node(first, json!({"metadata": {"labels": {label: ""}}}))?;
        await_open(lab, &service, &[2])?;
        lab.set_node(first, json!({}))?;
        await_open(lab, &service, &[1, 2])?;
    }

    for node in [first, second] {
        lab.set_node(node, json!({"spec": {"unschedulable": true}}))?;
    }
    lab.settle()?;
    await_open(lab, &service, &[2])?;
    lab.update(&mut service, |service| service.backends(&[&third.pods[0]]))?;
    await_open(lab, &service, &[])?;
    lab.update(&mut service, |service| {
        service.annotate("entry-nodes", "all")
    })?;
    await_open(lab, &service, &[1, 2, 3])
}

fn the_health_check_node_port_agrees(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = Service::load_balancer()
        .backends(&[&node.pods[0]])
        .spec(json!({"externalTrafficPolicy": "Local"}));
    let mut service = service.annotate("entry-nodes", "selector");
    for (zone, status) in [("east", 200), ("west", 503)] {
        lab.update(&mut service, |service| {
            service.annotate(
                "entry-node-selector",
                &format!("topology.kubernetes.io/zone={zone}"),
            )
        })?;
        eventually(|| {
            ensure_eq!(
                lab.outside
                    .get((node.ip[Family::V4], service.health_check_node_port()), "/")?
                    .status,
                status
            );
            Ok(())
        })?;
    }
    Ok(())
}
