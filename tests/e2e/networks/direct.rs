//! A client that asks a Service, and also its backend directly, from one port.

use std::net::UdpSocket;
use std::ops::RangeFrom;

use proxy_lab::address::PODS;

use super::ports::from_port;
use crate::support::*;

matrix!(everywhere: from_a_pod_and_from_the_node, from_outside);
matrix!(everywhere: after_a_flood_of_other_udp);

#[test]
fn on_a_bridge_without_br_netfilter() -> Result<()> {
    lab().cni(Cni::Bridge).run(|lab| {
        lab.nodes[0].sysctl("bridge/bridge-nf-call-iptables", 0)?;
        lab.nodes[0].sysctl("bridge/bridge-nf-call-ip6tables", 0)?;
        from_a_pod_and_from_the_node(lab)
    })
}

/// In both orders, with the first connection still open, finished and reset.
fn ensure_apart(
    client: &Host,
    [one, other]: [Request; 2],
    ports: &mut RangeFrom<u16>,
) -> Result<()> {
    for order in [[one, other], [other, one]] {
        let mut next_pair = || {
            let port = ports.next().unwrap_or_default();
            order.map(|request| (client, from_port(client, request, port)))
        };
        let case = || format!("{} and then {}", order[0], order[1]);
        Held::check_all(&mut Held::open_all(&next_pair()).with_context(case)?)
            .with_context(case)?;
        if one.transport == Transport::Tcp {
            for close in [Held::finish, Held::reset] {
                let [(_, first), (_, second)] = next_pair();
                close(Held::open(client, first)?)?;
                client.answer(second).with_context(case)?;
            }
        }
    }
    Ok(())
}

fn from_a_pod_and_from_the_node(lab: &Lab) -> Result<()> {
    let (node, mut ports) = (&lab.nodes[0], 20_000..);
    for backend in every_kind_of_backend(lab)
        .into_iter()
        .chain([&node.pods[0]])
    {
        let service = lab.create(Service::node_port().backends(&[backend]))?;
        for client in [&node.pods[0], node] {
            for channel in lab.channels() {
                for request in [
                    service.on_cluster_ip(channel),
                    service.on_node(node, channel),
                ] {
                    ensure_apart(client, [request, backend.direct(channel)], &mut ports)?;
                }
            }
        }
    }
    Ok(())
}

fn from_outside(lab: &Lab) -> Result<()> {
    let (node, mut ports) = (&lab.nodes[0], 20_000..);
    // Or the client would be told to go past the node.
    lab.outside.sh("sysctl -qw net.ipv4.conf.all.accept_redirects=0 net.ipv4.conf.eth0.accept_redirects=0 net.ipv6.conf.eth0.accept_redirects=0")?;
    lab.outside.sh_per_family(|family| {
        format!("ip route add {} via {}", PODS.cidr(family), node.ip[family])
    })?;
    for backend in [&node.pods[1], node] {
        for policy in ["Cluster", "Local"] {
            let service = Service::node_port().spec(json!({"externalTrafficPolicy": policy}));
            let service = lab.create(service.backends(&[backend]))?;
            for channel in lab.channels() {
                let requests = [service.on_node(node, channel), backend.direct(channel)];
                ensure_apart(&lab.outside, requests, &mut ports).context(policy)?;
            }
        }
    }

    // No socket of either end is on the node. Its replies come back through it, as its masquerade sees to.
    let remote = &lab.nodes[1].pods[0];
    node.nft(r#"table inet gateway { chain out { type nat hook postrouting priority srcnat; iifname eth0 oifname != "pod*" masquerade; }; }"#)?;
    let service = lab.create(Service::node_port().backends(&[remote]))?;
    for request in lab.families().map(|family| remote.direct(family.udp())) {
        // Once it knows the path's MTU, a flow that only ever has fragments.
        eventually(|| lab.outside.answer(request.size(3000).impatient()))?;
        let channel = Family::of(request.to.ip()).udp();
        ensure_apart(
            &lab.outside,
            [service.on_node(node, channel), request.size(3000)],
            &mut ports,
        )?;
    }
    lab.channels().try_for_each(|channel| {
        ensure_apart(
            &lab.outside,
            [service.on_node(node, channel), remote.direct(channel)],
            &mut ports,
        )
    })
}

/// The direct flow is idle and has no socket left, but conntrack still has it.
fn after_a_flood_of_other_udp(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let (client, backend) = (&node.pods[0], &lab.nodes[1].pods[0]);
    let service = lab.create(Service::cluster_ip().backends(&[backend]))?;
    let port_seen = |request, port| -> Result<u16> {
        let answer = client.answer(from_port(client, request, port))?;
        Ok(answer.client.port())
    };
    for family in lab.families() {
        // Netfilter has the Service too.
        eventually(|| node.answer(service.on_cluster_ip(family.udp()).impatient()))?;
        for port in 20_000..20_004 {
            ensure_eq!(port_seen(backend.direct(family.udp()), port)?, port);
        }
    }

    node.sh("ip route add blackhole 198.19.7.0/24")?;
    node.pods[1].enter(|| {
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        for host in ["198.19.7.1", "198.19.7.2", "198.19.7.3", "198.19.7.4"] {
            for port in 1..=u16::MAX {
                socket.send_to(b"", (host, port))?;
            }
        }
        Ok(())
    })?;

    for family in lab.families() {
        let request = service.on_cluster_ip(family.udp());
        for port in 20_000..20_004 {
            ensure!(port_seen(request, port)? != port, "{request} from {port}");
        }
        for port in 700..710 {
            ensure!(port_seen(request, port)? < 1024, "{request} from {port}");
        }
        // A doubt changes no port, unless netfilter cannot be asked.
        if lab.cni() == Cni::Routed {
            for port in 21_000..21_020 {
                ensure_eq!(port_seen(request, port)?, port);
            }
            ensure!(
                node.metric("ebpf_proxy_flow_fallbacks_total{reason=\"possible_clash\"")? >= 4.0
            );
        }
    }
    Ok(())
}
