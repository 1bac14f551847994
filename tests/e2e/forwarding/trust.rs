//! What a node takes from the tunnel.

use std::net::SocketAddr;

use proxy_common::tunnel::{Message, Vni, backend_id};
use proxy_common::{Address, V4, V6};

use super::*;

matrix!(each_cni: only_a_node_is_heard_and_only_about_a_local_backend(two()));
matrix!(once: source_ranges_and_entry_nodes_hold(two()));

/// What an entry node would send for a datagram from `client`.
fn request(client: SocketAddr, frontend: SocketAddr, backend: &Host) -> Result<Vec<u8>> {
    let id = |family| {
        let v4 = V4::from_ip(backend.ip[family]).map(|ip| backend_id(&ip, SERVER_PORT));
        v4.or(V6::from_ip(backend.ip[family]).map(|ip| backend_id(&ip, SERVER_PORT)))
    };
    let id = id(Family::of(client.ip())).context("no address")?;
    let header = Vni::new(Message::DirectRequest, id).header(proxy_common::Family::of(client.ip()));
    Ok([
        header.map(u32::to_ne_bytes).as_flattened(),
        &raw::udp(client, frontend, b"forged")?,
    ]
    .concat())
}

fn only_a_node_is_heard_and_only_about_a_local_backend(lab: &Lab) -> Result<()> {
    let [entry, other, third] = &lab.nodes;
    let (backend, bystander, remote) = (&other.pods[0], &other.pods[1], &third.pods[0]);
    let clients = many_clients(lab, 2)?;
    let ranges = json!({"loadBalancerSourceRanges": lab.families().flat_map(|family| {
        [lab.outside.ip, clients[0]].map(|ip| format!("{}/{}", ip[family], family.pick(32, 128)))
    }).collect::<Vec<_>>()});
    let mut service = create(lab, balancer("direct", &[backend]).spec(ranges))?;
    lab.update(&mut service, |service| service.backends(&[backend, remote]))?;
    let plain = lab.create(balancer("nat", &[backend]))?;
    other.nft(
        "table inet seen { counter forged {}; chain in { type filter hook prerouting priority 0
            udp sport 5000 counter name forged; }; }",
    )?;
    let refused = || anyhow::Ok(entry.metric(REFUSED)? + other.metric(REFUSED)?);
    for (served, family) in (1..).zip(lab.families()) {
        let send = |sender: &Host, source: &Host, inner: Vec<u8>| {
            let (from, to) = (source.ip[family], other.ip[family]);
            raw::send(
                sender,
                to,
                [raw::udp(
                    (from, 50_000).into(),
                    (to, TUNNEL_PORT).into(),
                    &inner,
                )?],
            )
        };
        let [allowed, banned] = [0, 1].map(|index| SocketAddr::new(clients[index][family], 5000));
        let (frontend, udp) = (service.on_balancer(family.udp()).to, family.udp());
        let good = || request(allowed, frontend, backend);
        for (what, sender, source, inner) in [
            ("from outside", &lab.outside, &lab.outside, good()?),
            ("from a pod here", bystander, bystander, good()?),
            (
                "from a pod here, as a node",
                bystander,
                &entry.host,
                good()?,
            ),
            (
                "from a pod that its node masquerades",
                &entry.pods[0],
                &entry.pods[0],
                good()?,
            ),
            (
                "from a pod, as its node",
                &entry.pods[0],
                &entry.host,
                good()?,
            ),
            (
                "for a Service under nat",
                entry,
                entry,
                request(allowed, plain.on_balancer(udp).to, backend)?,
            ),
            (
                "for a ClusterIP",
                entry,
                entry,
                request(allowed, service.on_cluster_ip(udp).to, backend)?,
            ),
            (
                "for no frontend",
                entry,
                entry,
                request(allowed, backend.direct(udp).to, backend)?,
            ),
            (
                "for no backend",
                entry,
                entry,
                request(allowed, frontend, bystander)?,
            ),
            (
                "for another node's backend",
                entry,
                entry,
                request(allowed, frontend, remote)?,
            ),
            (
                "outside the source ranges",
                entry,
                entry,
                request(banned, frontend, backend)?,
            ),
        ] {
            // IPv4's routing drops this one before any rule.
            let is_martian = what == "from a pod, as its node" && family == Family::V4;
            let before = refused()?;
            send(sender, source, inner)?;
            eventually(|| {
                ensure!(
                    is_martian || refused()? > before,
                    "{what} is not counted in {family:?}"
                );
                Ok(())
            })?;
            ensure_eq!(counted(other, "inet seen forged")?, served - 1, "{what}");
        }
        send(entry, entry, good()?)?;
        eventually(|| {
            ensure_eq!(counted(other, "inet seen forged")?, served);
            Ok(())
        })?;
    }
    Ok(())
}

fn source_ranges_and_entry_nodes_hold(lab: &Lab) -> Result<()> {
    let backend = &lab.nodes[1].pods[0];
    let mut service = create(lab, balancer("direct", &[backend]))?;
    let request = service.on_balancer(Family::V4.tcp());
    // The backend's node is no entry node, and still serves.
    lab.set_node(
        &lab.nodes[0],
        json!({"metadata": {"labels": {"edge": "true"}}}),
    )?;
    lab.update(&mut service, |service| {
        service
            .annotate("entry-nodes", "selector")
            .annotate("entry-node-selector", "edge=true")
    })?;
    sees_client(lab, request)?;
    lab.update(&mut service, |service| {
        service.annotate("entry-node-selector", "edge=false")
    })?;
    lab.outside.fails(request, Failure::Refused)?;
    let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.0/30"]});
    let service = lab.create(balancer("tunnel", &[backend]).spec(ranges))?;
    lab.outside.fails(
        service.on_balancer(Family::V4.tcp()).impatient(),
        Failure::TimedOut,
    )
}
