//! Keeping traffic on its node.

use crate::support::*;

matrix!(tc_and_xdp:
    internal_policy_local_never_leaves_the_node,
    prefer_local_leaves_only_when_it_must,
    a_full_local_backend_overflows,
    overflow_with_nowhere_to_go_stays_local,
);
matrix!(once: the_flag_is_the_default_for_prefer_local(lab().flag("--prefer-local")));

fn internal_policy_local_never_leaves_the_node(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    let (local, remote) = (&here.pods[1], &there.pods[0]);
    let mut service = lab.create(
        Service::node_port()
            .backends(&[local, remote])
            .spec(json!({"internalTrafficPolicy": "Local"})),
    )?;
    for channel in lab.channels() {
        here.pods[0].reaches(service.on_cluster_ip(channel), &[local])?;
        here.reaches(service.on_cluster_ip(channel), &[local])?;
        lab.outside
            .reaches(service.on_node(here, channel), &[local, remote])?;
    }
    lab.update(&mut service, |service| service.backends(&[remote]))?;
    lab.channels().try_for_each(|channel| {
        here.pods[0].fails(service.on_cluster_ip(channel), Failure::TimedOut)
    })
}

fn prefer_local_leaves_only_when_it_must(lab: &Lab) -> Result<()> {
    let [here, second, third] = &lab.nodes;
    let (local, remote) = (&here.pods[1], [&second.pods[0], &third.pods[0]]);
    let mut service = lab.create(
        Service::node_port()
            .backends(&[local, remote[0], remote[1]])
            .annotate("prefer-local", "true"),
    )?;
    all_reach(&paths(lab, &service), &[local])?;
    for channel in lab.channels() {
        ensure_eq!(
            lab.outside
                .answer(service.on_node(here, channel))?
                .client
                .ip(),
            lab.outside.ip[channel.family]
        );
    }
    let endpoints = [
        Endpoint::of(local).terminating(),
        Endpoint::of(remote[0]),
        Endpoint::of(remote[1]),
    ];
    lab.update(&mut service, |service| service.endpoints(endpoints))?;
    all_reach(&paths(lab, &service), &remote)
}

fn the_flag_is_the_default_for_prefer_local(lab: &Lab) -> Result<()> {
    let backends = [&lab.nodes[0].pods[1], &lab.nodes[1].pods[0]];
    let mut service = lab.create(Service::node_port().backends(&backends))?;
    all_reach(&paths(lab, &service), &backends[..1])?;
    lab.update(&mut service, |service| {
        service.annotate("prefer-local", "false")
    })?;
    all_reach(&paths(lab, &service), &backends)
}

fn limited_to_three(backends: &[&Host]) -> Service {
    Service::node_port()
        .backends(backends)
        .annotate("prefer-local", "true")
        .annotate("local-max-connections", "3")
}

fn a_full_local_backend_overflows(lab: &Lab) -> Result<()> {
    let (local, remote) = (&lab.nodes[0].pods[1], &lab.nodes[1].pods[0]);
    let service = lab.create(limited_to_three(&[local, remote]))?;
    for (client, request) in tcp_paths(lab, &service) {
        let mut held = Held::open_many(client, request, 6)?;
        let served_by: Vec<_> = held.iter().map(|held| &held.first.backend).collect();
        ensure_eq!(
            served_by,
            [[&local.name; 3], [&remote.name; 3]].concat(),
            "from {client} to {request}"
        );

        held.remove(0).finish()?;
        held.push(Held::open(client, request)?);
        ensure_eq!(
            held[5].first.backend,
            local.name,
            "once there is room, from {client} to {request}"
        );
        held.into_iter().try_for_each(Held::finish)?;
    }
    Ok(())
}

fn overflow_with_nowhere_to_go_stays_local(lab: &Lab) -> Result<()> {
    let service = lab.create(limited_to_three(&[&lab.nodes[0].pods[1]]))?;
    Held::check_all(&mut Held::open_all(&paths(lab, &service))?)
}
