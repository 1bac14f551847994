//! Which endpoints serve: conditions, hints and affinity.

use std::thread;
use std::time::Duration;

use crate::support::*;

matrix!(tc_and_xdp: terminating_endpoints_are_the_last_resort, hints_narrow_the_choice, affinity_holds_a_client);
matrix!(once: affinity_expires, hints_follow_the_nodes_zone);

fn terminating_endpoints_are_the_last_resort(lab: &Lab) -> Result<()> {
    let [here, second, third] = &lab.nodes;
    let (leaving, unstated, unready) = (&here.pods[1], &second.pods[0], &third.pods[0]);
    let endpoints = [
        Endpoint::of(unstated).with(json!({"conditions": null})),
        Endpoint::of(leaving).terminating(),
        Endpoint::of(unready)
            .with(json!({"conditions": {"ready": false, "serving": false, "terminating": true}})),
    ];
    let mut service = lab.create(Service::node_port().endpoints(endpoints.clone()))?;
    all_reach(&paths(lab, &service), &[unstated])?;

    let local = lab.create(
        Service::node_port()
            .endpoints(endpoints.clone())
            .spec(json!({"externalTrafficPolicy": "Local"})),
    )?;
    lab.channels().try_for_each(|channel| {
        lab.outside
            .reaches(local.on_node(here, channel), &[leaving])
    })?;

    lab.update(&mut service, |service| {
        service.endpoints(endpoints[1..].to_vec())
    })?;
    all_reach(&paths(lab, &service), &[leaving])?;
    lab.update(&mut service, |service| {
        service.endpoints(endpoints[2..].to_vec())
    })?;
    all_fail(&paths(lab, &service), Failure::Refused)
}

fn for_zone(backend: &Host, zone: &str) -> Endpoint {
    Endpoint::of(backend).with(json!({"hints": {"forZones": [{"name": zone}]}}))
}

fn hints_narrow_the_choice(lab: &Lab) -> Result<()> {
    let [a, b, c] = lab.nodes.each_ref().map(|node| &node.pods[1]);
    let for_node = |endpoint: Endpoint, node: &str| {
        endpoint.with(json!({"hints": {"forNodes": [{"name": node}]}}))
    };
    let [east_a, east_b, west_c] = [
        for_zone(a, "east"),
        for_zone(b, "east"),
        for_zone(c, "west"),
    ];
    let cases = [
        (
            "zone hints",
            vec![east_a.clone(), east_b.clone(), west_c.clone()],
            vec![a, b],
        ),
        (
            "one without a hint",
            vec![east_a.clone(), Endpoint::of(b), west_c.clone()],
            vec![a, b, c],
        ),
        (
            "none for this zone",
            vec![for_zone(b, "west"), west_c.clone()],
            vec![b, c],
        ),
        (
            "node hints",
            vec![for_node(east_a, "node1"), for_node(east_b.clone(), "node2")],
            vec![a],
        ),
        (
            "none for this node",
            vec![for_node(east_b, "node2"), for_node(west_c, "node3")],
            vec![b],
        ),
    ];
    let mut service = Service::node_port().spec(json!({"trafficDistribution": "PreferClose"}));
    for (case, endpoints, backends) in cases {
        lab.update(&mut service, |service| service.endpoints(endpoints))?;
        all_reach(&paths(lab, &service), &backends).context(case)?;
    }
    Ok(())
}

fn hints_follow_the_nodes_zone(lab: &Lab) -> Result<()> {
    let (east, west) = (&lab.nodes[1].pods[0], &lab.nodes[2].pods[0]);
    let service = lab
        .create(Service::node_port().endpoints([for_zone(east, "east"), for_zone(west, "west")]))?;
    all_reach(&paths(lab, &service), &[east])?;
    lab.set_node(
        &lab.nodes[0],
        json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "west"}}}),
    )?;
    eventually(|| all_reach(&paths(lab, &service), &[west]))
}

fn sticky(lab: &Lab, seconds: u32) -> (Service, Vec<&Host>) {
    let backends: Vec<_> = lab.nodes[1..].iter().flat_map(|node| &node.pods).collect();
    let affinity = json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": seconds}}});
    (
        Service::load_balancer().backends(&backends).spec(affinity),
        backends,
    )
}

fn affinity_holds_a_client(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let (service, backends) = sticky(lab, 600);
    let mut service = lab.create(service)?;
    for channel in lab.channels() {
        for client in [&lab.outside, &node.pods[0], node] {
            let (balancer, node_port) =
                (service.on_balancer(channel), service.on_node(node, channel));
            let stuck_to = |backends: &[&Host]| {
                let name = client.answer(balancer)?.backend;
                let index = backends
                    .iter()
                    .position(|backend| backend.name == name)
                    .context("a removed backend answered")?;
                all_reach(
                    &[(client, balancer), (client, node_port)],
                    &[backends[index]],
                )
                .map(|()| index)
            };
            let mut rest = backends.clone();
            rest.remove(stuck_to(&backends)?);
            lab.update(&mut service, |service| service.backends(&rest))?;
            let moved_to = rest[stuck_to(&rest)?];
            lab.update(&mut service, |service| service.backends(&backends))?;
            client
                .reaches(balancer, &[moved_to])
                .context("after the first backend came back")?;
        }
    }

    let clients = many_clients(lab, 40)?;
    for family in lab.families() {
        let ask = |ip: &Addresses| {
            lab.outside
                .answer(service.on_balancer(family.tcp()).source((ip[family], 0)))
                .map(|answer| answer.backend)
        };
        let picks: Vec<_> = clients.iter().map(ask).collect::<Result<_>>()?;
        ensure!(
            picks.iter().any(|pick| *pick != picks[0]),
            "all clients are stuck to {}",
            picks[0]
        );
    }
    lab.update(&mut service, |service| {
        service.spec(json!({"sessionAffinity": "None", "sessionAffinityConfig": null}))
    })?;
    all_reach(&paths(lab, &service), &backends)
}

fn affinity_expires(lab: &Lab) -> Result<()> {
    let service = lab.create(sticky(lab, 1).0)?;
    let picks = || -> Result<Vec<_>> {
        paths(lab, &service)
            .iter()
            .map(|(client, request)| Ok(client.answer(*request)?.backend))
            .collect()
    };
    let first = picks()?;
    eventually(|| {
        // Any request would renew the affinity, so there is nothing to poll.
        thread::sleep(Duration::from_secs(2));
        ensure!(picks()? != first, "no client has moved");
        Ok(())
    })
}
