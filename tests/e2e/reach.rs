//! Who reaches whom through a ClusterIP and a NodePort.

use crate::support::*;

matrix!(everywhere:
    every_client_reaches_every_backend(lab().proxies(3)),
    a_backend_reaches_itself,
    bulk_data_arrives_whole,
    other_traffic_is_left_alone,
);
matrix!(each_cni: a_pod_keeps_its_address_and_port);
matrix!(once: slices_join_on_port_name_and_protocol);

fn every_client_reaches_every_backend(lab: &Lab) -> Result<()> {
    let [here, _, other] = &lab.nodes;
    let backends = every_kind_of_backend(lab);
    let service = lab.create(Service::node_port().backends(&backends))?;
    let mut paths = paths(lab, &service);
    for (client, request) in udp_paths(lab, &service) {
        paths.push((
            client,
            Request {
                transport: Transport::UnconnectedUdp,
                ..request
            },
        ));
    }
    for channel in lab.channels() {
        paths.extend(
            [&here.pods[0], here, &lab.outside]
                .map(|client| (client, service.on_node(other, channel))),
        );
    }
    all_reach(&paths, &backends)
}

fn a_backend_reaches_itself(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    for backend in [&node.pods[0], node] {
        let service = lab.create(Service::node_port().backends(&[backend]))?;
        all_reach(&paths(lab, &service), &[backend])?;
    }
    Ok(())
}

fn a_pod_keeps_its_address_and_port(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    let client = &here.pods[0];
    for backend in [&here.pods[1], &there.pods[0]] {
        let service = lab.create(Service::cluster_ip().backends(&[backend]))?;
        for channel in lab.channels() {
            let held = Held::open(client, service.on_cluster_ip(channel))?;
            ensure_eq!(
                Some(held.first.client),
                held.connection.socket.local_addr()?.as_socket()
            );
            ensure_eq!(held.first.server, backend.direct(channel).to);
        }
    }
    Ok(())
}

fn bulk_data_arrives_whole(lab: &Lab) -> Result<()> {
    for backend in every_kind_of_backend(lab) {
        let service = lab.create(Service::node_port().backends(&[backend]))?;
        for (client, request) in tcp_paths(lab, &service) {
            client
                .answer(request.size(2_000_000))
                .with_context(|| format!("served by {backend}"))?;
        }
    }
    Ok(())
}

fn other_traffic_is_left_alone(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    let ports = vec![Port::new("web", "TCP", SERVICE_PORT, SERVER_PORT)];
    let service = lab.create(
        Service::node_port()
            .ports(ports)
            .backends(&[&there.pods[0]]),
    )?;
    lab.outside.serve_port(service.node_port)?;
    here.pods[1].serve_port(service.node_port)?;
    for channel in lab.channels() {
        let pairs: [(&Host, &Host); 4] = [
            (&here.pods[0], &there.pods[0]),
            (&there.pods[0], &here.pods[0]),
            (&lab.outside, here),
            (here, there),
        ];
        for (client, server) in pairs {
            let held = Held::open(client, server.direct(channel))?;
            ensure_eq!(
                Some(held.first.client),
                held.connection.socket.local_addr()?.as_socket()
            );
            ensure_eq!(held.first.backend, server.name);
        }
        // A NodePort's number means nothing on an address that is not the node's.
        for server in [&lab.outside, &here.pods[1]] {
            here.pods[0].reaches(service.on_node(server, channel), &[server])?;
        }
    }
    for family in lab.families() {
        lab.outside
            .fails(service.on_node(here, family.udp()), Failure::Refused)?;
    }
    Ok(())
}

fn slices_join_on_port_name_and_protocol(lab: &Lab) -> Result<()> {
    let [here, second, third] = &lab.nodes;
    let (old, new) = (&second.pods[0], &third.pods[0]);
    new.serve_port(9000)?;
    let ports = vec![
        Port::new("dns", "UDP", 53, SERVER_PORT),
        Port::new("dns-tcp", "TCP", 53, SERVER_PORT),
    ];
    let moved = json!({"ports": [
        {"name": "dns-tcp", "protocol": "TCP", "port": 9000},
        {"name": "unrelated", "protocol": "UDP", "port": 9000},
    ]});
    let service = lab.create(Service::cluster_ip().ports(ports).backends(&[old]).slice(
        "moved",
        [Endpoint::of(new)],
        moved,
    ))?;
    for family in lab.families() {
        here.pods[0].reaches(service.on_cluster_ip(family.udp()), &[old])?;
        here.pods[0].reaches(service.on_cluster_ip(family.tcp()), &[old, new])?;
        for _ in 0..20 {
            let answer = here.pods[0].answer(service.on_cluster_ip(family.tcp()))?;
            ensure_eq!(
                answer.server.port(),
                if answer.backend == new.name {
                    9000
                } else {
                    SERVER_PORT
                }
            );
        }
    }
    Ok(())
}
