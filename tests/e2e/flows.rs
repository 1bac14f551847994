//! What becomes of open flows when a Service changes, and of new ones when it has no backend.

use crate::support::*;

matrix!(everywhere: no_backend_is_refused, udp_moves_to_a_live_backend);
matrix!(tc_and_xdp:
    tcp_outlives_its_endpoint_and_its_service,
    udp_keeps_its_backend,
    udp_ends_with_its_last_backend_and_with_its_service,
);
matrix!(once: idle_flows_expire_with_no_agent(
    lab().flag("--conntrack-udp-timeout=3s").flag("--conntrack-udp-timeout-stream=3s")
));

fn no_backend_is_refused(lab: &Lab) -> Result<()> {
    let service = lab.create(Service::node_port())?;
    all_fail(&paths(lab, &service), Failure::Refused)
}

fn tcp_outlives_its_endpoint_and_its_service(lab: &Lab) -> Result<()> {
    let new = &lab.nodes[2].pods[0];
    for old in every_kind_of_backend(lab) {
        let mut service = lab.create(Service::node_port().backends(&[old]))?;
        let paths = tcp_paths(lab, &service);
        let mut held = Held::open_all(&paths)?;
        lab.update(&mut service, |service| service.backends(&[new]))?;
        all_reach(&paths, &[new])?;
        Held::check_all(&mut held)?;
        lab.update(&mut service, |service| service.backends(&[]))?;
        Held::check_all(&mut held)?;
        lab.delete(&service)?;
        Held::check_all(&mut held)?;
    }
    Ok(())
}

fn udp_keeps_its_backend(lab: &Lab) -> Result<()> {
    let backends = every_kind_of_backend(lab);
    let mut service = lab.create(Service::node_port().backends(&backends[..2]))?;
    let mut held = Held::open_all(&udp_paths(lab, &service))?;
    lab.update(&mut service, |service| service.backends(&backends))?;
    (0..10).try_for_each(|_| Held::check_all(&mut held))
}

fn udp_moves_to_a_live_backend(lab: &Lab) -> Result<()> {
    let mut service = lab.create(Service::node_port().backends(&[&lab.nodes[2].pods[0]]))?;
    let mut held = Held::open_all(&udp_paths(lab, &service))?;
    for backend in every_kind_of_backend(lab) {
        lab.update(&mut service, |service| service.backends(&[backend]))?;
        for held in &mut held {
            let answer = held.ask().with_context(|| format!("moving to {backend}"))?;
            ensure_eq!(
                (&answer.backend, answer.peer),
                (&backend.name, held.first.peer)
            );
        }
    }
    Ok(())
}

fn udp_ends_with_its_last_backend_and_with_its_service(lab: &Lab) -> Result<()> {
    let backend = &lab.nodes[1].pods[0];
    let mut service = lab.create(Service::node_port().backends(&[backend]))?;
    let mut held = Held::open_all(&udp_paths(lab, &service))?;

    lab.update(&mut service, |service| service.backends(&[]))?;
    for held in &mut held {
        ensure_eq!(
            held.connection.ask(),
            Err(Failure::Refused),
            "on {}",
            held.connection.request
        );
    }
    lab.update(&mut service, |service| service.backends(&[backend]))?;
    held.iter_mut().try_for_each(|held| held.ask().map(drop))?;

    lab.delete(&service)?;
    for held in &mut held {
        let outcome = held.connection.ask();
        ensure!(
            matches!(outcome, Err(Failure::Refused | Failure::Unreachable)),
            "{}: {outcome:?}",
            held.connection.request
        );
    }
    Ok(())
}

fn idle_flows_expire_with_no_agent(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::cluster_ip().backends(&[&there.pods[0]]))?;
    node.stop_proxy(Signal::KILL)?;
    let is_listed = |client: std::net::SocketAddr| {
        anyhow::Ok(node.cli(&["flows"])?.contains(&client.to_string()))
    };
    let mut tcp = Held::open(&node.pods[0], service.on_cluster_ip(Family::V4.tcp()))?;
    let mut clients = Vec::new();
    for family in lab.families() {
        clients.push(eventually(|| {
            let client = node.pods[1]
                .answer(service.on_cluster_ip(family.udp()))?
                .client;
            ensure!(is_listed(client)?, "the flow from {client} is not listed");
            Ok(client)
        })?);
    }
    for client in clients {
        eventually(|| {
            ensure!(!is_listed(client)?, "the flow from {client} lives on");
            Ok(())
        })?;
    }
    ensure!(
        is_listed(tcp.first.client)?,
        "an idle TCP connection has expired too"
    );
    tcp.check()
}
