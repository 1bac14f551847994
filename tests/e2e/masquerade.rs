//! The flags that say who is a pod, who is masqueraded, and where NodePorts are.

use std::net::Ipv4Addr;

use proxy_lab::address::{CLUSTER_IPS, LAN, Subnet};

use crate::support::*;

matrix!(tc_and_xdp: the_node_reaches_node_ports_on_localhost, pods_are_told_by_cluster_cidr, node_ports_are_limited_to_the_chosen_addresses);
matrix!(each_cni: masquerade_all_hides_pods(lab().flag("--masquerade-all")));
matrix!(once:
    pods_are_told_by_node_cidr(lab().flag("--detect-local-mode=NodeCIDR")),
    pods_are_told_by_device_name(lab().flag("--detect-local-mode=InterfaceNamePrefix").flag("--pod-interface-name-prefix=pod")),
);

use only_local_pods_keep_their_address as pods_are_told_by_node_cidr;
use only_local_pods_keep_their_address as pods_are_told_by_device_name;
use only_pods_keep_their_address as pods_are_told_by_cluster_cidr;

#[test]
fn pods_are_told_by_bridge() -> Result<()> {
    let lab = lab()
        .cni(Cni::Bridge)
        .flag("--detect-local-mode=BridgeInterface")
        .flag("--pod-bridge-interface=pods");
    lab.run(only_local_pods_keep_their_address)
}

/// Checks which clients a local backend sees under their own address, through the first node's ClusterIP.
fn ensure_kept(lab: &Lab, clients: &[(&Host, bool)]) -> Result<()> {
    let node = &lab.nodes[0];
    for router in [&lab.outside, &lab.nodes[1]] {
        router.sh_per_family(|family| {
            format!(
                "ip route add {} via {}",
                CLUSTER_IPS.cidr(family),
                node.ip[family]
            )
        })?;
    }
    lab.nodes[1].sh("nft delete table inet cni")?;
    let service = lab.create(Service::cluster_ip().backends(&[&node.pods[1]]))?;
    for channel in lab.channels() {
        for &(client, is_kept) in clients {
            let seen = client.answer(service.on_cluster_ip(channel))?.client.ip();
            ensure_eq!(
                seen == client.ip[channel.family],
                is_kept,
                "for {client}, seen as {seen}"
            );
        }
    }
    Ok(())
}

fn only_pods_keep_their_address(lab: &Lab) -> Result<()> {
    ensure_kept(
        lab,
        &[
            (&lab.nodes[0].pods[0], true),
            (&lab.nodes[1].pods[0], true),
            (&lab.outside, false),
        ],
    )
}

fn only_local_pods_keep_their_address(lab: &Lab) -> Result<()> {
    ensure_kept(
        lab,
        &[
            (&lab.nodes[0].pods[0], true),
            (&lab.nodes[1].pods[0], false),
            (&lab.outside, false),
        ],
    )
}

fn masquerade_all_hides_pods(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let service = lab.create(Service::cluster_ip().backends(&[&there.pods[0]]))?;
    let egress = if lab.cni() == Cni::Vxlan {
        Subnet::pods_of(1).host(0)
    } else {
        node.ip
    };
    for channel in lab.channels() {
        ensure_eq!(
            node.pods[0]
                .answer(service.on_cluster_ip(channel))?
                .client
                .ip(),
            egress[channel.family]
        );
    }
    ensure_kept(lab, &[(&node.pods[0], false)])
}

fn node_ports_are_limited_to_the_chosen_addresses(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let (backend, second) = (&there.pods[0], LAN.host(99));
    node.add_address("eth0", second, LAN)?;
    let service = lab.create(Service::node_port().backends(&[backend]))?;
    let only_second = format!("{}/32,{}/128", second[Family::V4], second[Family::V6]);
    for (choice, open, closed) in [
        ("localhost,Primary", node.ip, second),
        (&only_second, second, node.ip),
    ] {
        restart(
            lab,
            Signal::TERM,
            &[&format!("--nodeport-addresses={choice}")],
        )?;
        for channel in lab.channels() {
            for client in [&lab.outside, &node.pods[0], node] {
                client
                    .reaches(service.on_node_address(open, channel), &[backend])
                    .context(choice.to_owned())?;
                client
                    .fails(service.on_node_address(closed, channel), Failure::Refused)
                    .context(choice.to_owned())?;
            }
        }
    }
    Ok(())
}

fn the_node_reaches_node_ports_on_localhost(lab: &Lab) -> Result<()> {
    let backends = every_kind_of_backend(lab);
    let service = lab.create(Service::node_port().backends(&backends))?;
    let request = Request::new((Ipv4Addr::LOCALHOST, service.node_port), Transport::Tcp);
    lab.nodes[0].reaches(request, &backends)?;
    lab.nodes[0].pods[0].fails(request, Failure::Refused)?;
    for (flag, is_served) in [
        ("--iptables-localhost-nodeports=false", false),
        ("--nodeport-addresses=primary", false),
        ("--nodeport-addresses=primary,192.0.2.0/24,localhost", true),
        ("--nodeport-addresses=all,primary", true),
    ] {
        restart(lab, Signal::TERM, &[flag])?;
        ensure_eq!(
            lab.nodes[0].ask(request).err(),
            (!is_served).then_some(Failure::Refused),
            "under {flag}"
        );
        lab.outside
            .answer(service.on_node(&lab.nodes[0], Family::V6.tcp()))
            .context(flag)?;
    }
    Ok(())
}
