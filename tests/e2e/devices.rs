//! Devices, addresses and neighbours that come and go.

use proxy_lab::address::{LAN, SPARE};

use crate::support::*;

matrix!(each_cni: pods_come_and_go);
matrix!(everywhere: unknown_neighbours_are_resolved);
matrix!(tc_and_xdp: node_addresses_come_and_go, a_new_uplink_is_served);

fn pods_come_and_go(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let remote = &there.pods[0];
    let mut service = lab.create(Service::node_port().backends(&[remote]))?;
    for _ in 0..3 {
        let pod = node.add_pod()?;
        for channel in lab.channels() {
            eventually(|| pod.answer(remote.direct(channel).impatient()))?;
            pod.reaches(service.on_cluster_ip(channel), &[remote])?;
        }
        lab.update(&mut service, |service| service.backends(&[&pod]))?;
        all_reach(&paths(lab, &service), &[&pod])?;
        lab.channels()
            .try_for_each(|channel| pod.reaches(service.on_cluster_ip(channel), &[&pod]))?;
        pod.sh("ip link delete eth0")?;
        lab.update(&mut service, |service| service.backends(&[remote]))?;
    }
    all_reach(&paths(lab, &service), &[remote])
}

fn unknown_neighbours_are_resolved(lab: &Lab) -> Result<()> {
    for backend in every_kind_of_backend(lab) {
        let service = lab.create(Service::node_port().backends(&[backend]))?;
        // UDP, because TCP would hide a dropped first packet.
        for (client, request) in udp_paths(lab, &service) {
            lab.nodes[0].sh("ip neighbour flush all")?;
            client
                .answer(request)
                .with_context(|| format!("served by {backend}"))?;
        }
    }
    Ok(())
}

fn node_addresses_come_and_go(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let (backend, floating) = (&there.pods[0], LAN.host(99));
    let service = lab.create(Service::node_port().backends(&[backend]))?;
    node.add_address("eth0", floating, LAN)?;
    for channel in lab.channels() {
        eventually(|| {
            lab.outside
                .reaches(service.on_node_address(floating, channel), &[backend])
        })?;
    }

    // The address moves to a machine that is no node.
    node.sh_per_family(|family| {
        format!(
            "ip address delete {}/{} dev eth0",
            floating[family],
            LAN.prefix_length(family)
        )
    })?;
    lab.outside.add_address("eth0", floating, LAN)?;
    for family in lab.families() {
        lab.outside.serve((floating[family], service.node_port))?;
    }
    for channel in lab.channels() {
        eventually(|| {
            node.pods[0].reaches(
                service.on_node_address(floating, channel).impatient(),
                &[&lab.outside],
            )
        })?;
    }
    Ok(())
}

fn a_new_uplink_is_served(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let backends = every_kind_of_backend(lab);
    let service = lab.create(Service::node_port().backends(&backends))?;
    for _ in 0..2 {
        let client = crate::networks::second_network(lab)?;
        for channel in lab.channels() {
            eventually(|| {
                client.reaches(service.on_node_address(SPARE.host(1), channel), &backends)
            })?;
        }
        node.sh("ip link delete eth1")?;
    }
    all_reach(&paths(lab, &service), &backends)
}
