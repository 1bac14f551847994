//! The node's own requests for frontends whose next hop does not answer, or is not the way to their backend.

use proxy_lab::address::{CLUSTER_IPS, LAN};

use crate::support::*;

/// With no socket hooks, so that TCP too is caught on its way out.
pub fn lab_on_tc() -> Builder {
    lab().flag("--socket-lb=off")
}

matrix!(each_cni:
    an_address_that_nobody_announces_is_served(lab_on_tc()),
    a_gateway_that_does_not_answer_is_not_needed(lab_on_tc()),
);
matrix!(once:
    one_socket_sends_datagrams_of_every_size(lab_on_tc()),
    a_service_range_with_no_gateway_is_served(lab_on_tc()),
    a_host_that_owns_the_address_keeps_its_traffic(lab_on_tc()),
    the_routes_are_repaired_and_cleaned_up(lab_on_tc().flag("--sync-period=1s")),
);

fn external(address: Addresses) -> Service {
    Service::cluster_ip().spec(json!({"externalIPs": [address[Family::V4], address[Family::V6]]}))
}

fn from_the_node(lab: &Lab, address: Addresses, port: u16) -> Vec<Path<'_>> {
    let request =
        |channel: Channel| Request::new((address[channel.family], port), channel.transport);
    let paths = lab
        .channels()
        .map(|channel| (&lab.nodes[0].host, request(channel)));
    paths.collect()
}

fn await_served(paths: &[Path], backend: &Host) -> Result<()> {
    for &(client, request) in paths {
        eventually(|| client.answer(request.impatient()))?;
    }
    all_reach(paths, &[backend])
}

fn rules_and_routes(lab: &Lab) -> Result<String> {
    lab.nodes[0].sh("ip -4 rule; ip -6 rule; ip route show table all | grep ebpf-proxy || true")
}

fn routed_frontends(lab: &Lab) -> Result<usize> {
    Ok(rules_and_routes(lab)?
        .lines()
        .filter(|line| line.contains("dev ebpf-proxy") && line.contains(" src "))
        .count())
}

fn an_address_that_nobody_announces_is_served(lab: &Lab) -> Result<()> {
    let (node, address) = (&lab.nodes[0], LAN.host(240));
    node.sysctl("ipv4/conf/all/rp_filter", 1)?;
    let paths = from_the_node(lab, address, SERVICE_PORT);
    let mut service = external(address);
    for backend in every_kind_of_backend(lab) {
        lab.update(&mut service, |service| service.backends(&[backend]))?;
        await_served(&paths, backend)?;
        for &(client, request) in &paths {
            eventually(|| client.answer(request.size(9000).impatient()))?;
        }
    }
    lab.update(&mut service, |service| service.backends(&[]))?;
    all_fail(&paths, Failure::Refused)
}

fn a_gateway_that_does_not_answer_is_not_needed(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    node.sh_per_family(|family| {
        let (range, gateway) = (CLUSTER_IPS.cidr(family), LAN.host(240)[family]);
        format!("ip route add {range} via {gateway}")
    })?;
    for backend in every_kind_of_backend(lab) {
        let service = lab.create(Service::cluster_ip().backends(&[backend]))?;
        let mut paths = from_the_node(lab, service.cluster_ip, SERVICE_PORT);
        all_reach(&paths, &[backend])?;
        // On an overlay our device has a smaller MTU than the uplink, by which the node sizes its packets.
        for (_, request) in &mut paths {
            let is_tcp = request.transport == Transport::Tcp;
            *request = request.size(if is_tcp { 1 << 20 } else { 500 });
        }
        all_reach(&paths, &[backend])?;
    }
    Ok(())
}

/// Small datagrams go by our device, and large ones by their route.
fn one_socket_sends_datagrams_of_every_size(lab: &Lab) -> Result<()> {
    let service = lab.create(Service::cluster_ip().backends(&every_kind_of_backend(lab)))?;
    for (client, request) in from_the_node(lab, service.cluster_ip, SERVICE_PORT) {
        for [first, second] in [[100, 1000], [1000, 100]] {
            let mut held = Held::open(client, request.size(first))?;
            for size in [second, first] {
                held.connection.request.size = size;
                held.check()?;
            }
        }
    }
    Ok(())
}

fn a_service_range_with_no_gateway_is_served(lab: &Lab) -> Result<()> {
    let backend = &lab.nodes[1].pods[0];
    let service = lab.create(Service::cluster_ip().backends(&[backend]))?;
    lab.nodes[0]
        .sh_per_family(|family| format!("ip route add {} dev eth0", CLUSTER_IPS.cidr(family)))?;
    let paths = from_the_node(lab, service.cluster_ip, SERVICE_PORT);
    await_served(&paths, backend)?;
    lab.nodes[0].stop_proxy(Signal::KILL)?;
    all_reach(&paths, &[backend])
}

pub fn a_host_that_owns_the_address_keeps_its_traffic(lab: &Lab) -> Result<()> {
    let [node, owner, third] = &lab.nodes;
    let paths = from_the_node(lab, owner.ip, SERVER_PORT);
    let connect = |family: Family| Held::open(node, owner.direct(family.tcp()));
    let mut earlier = lab.families().map(connect).collect::<Result<Vec<_>>>()?;

    let service = external(owner.ip).ports(Port::tcp_and_udp(SERVER_PORT, SERVER_PORT));
    let mut service = lab.create(service.backends(&[&third.pods[0]]))?;
    eventually(|| {
        ensure_eq!(routed_frontends(lab)?, 4);
        Ok(())
    })?;
    all_reach(&paths, &[&third.pods[0]])?;
    Held::check_all(&mut earlier)?;

    lab.update(&mut service, |service| service.backends(&[owner]))?;
    all_reach(&paths, &[owner])
}

fn the_routes_are_repaired_and_cleaned_up(lab: &Lab) -> Result<()> {
    let (node, backend, address) = (&lab.nodes[0], &lab.nodes[1].pods[0], LAN.host(240));
    let untouched = lab.nodes[2].sh("ip -4 rule; ip -6 rule")?;
    let service = lab.create(external(address).backends(&[backend]))?;
    let paths = from_the_node(lab, address, SERVICE_PORT);
    // Only these wait for the routes.
    let large = Vec::from_iter(paths.iter().map(|&(node, it)| (node, it.size(1000))));
    await_served(&large, backend)?;

    node.sh("ip rule delete priority 32765")?;
    await_served(&paths, backend)?;
    await_served(&large, backend)?;
    eventually(|| {
        ensure!(
            node.metric("ebpf_proxy_drift_repairs_total")? > 0.0,
            "no repair is counted"
        );
        Ok(())
    })?;

    // Only the routes that a connection still needs outlive the Service.
    let mut held = Held::open_all(&paths)?;
    held.retain(|held| held.connection.request.transport == Transport::Tcp);
    lab.delete(&service)?;
    eventually(|| {
        ensure_eq!(routed_frontends(lab)?, held.len());
        Ok(())
    })?;
    Held::check_all(&mut held)?;

    node.stop_proxy(Signal::TERM)?;
    node.cli(&["cleanup"])?;
    ensure_eq!(rules_and_routes(lab)?, untouched);
    Ok(())
}
