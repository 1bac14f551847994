//! `explain` finds what loses packets on this node, though every route and rule admits them.

use super::{expect, explain, is_broken, remote_service, works};
use crate::support::*;

matrix!(once: ipsec_with_no_key, snat_to_a_lost_address, a_stale_neighbour, a_rule_that_cannot_be_foretold);
matrix!(each_cni: a_qdisc_that_drops);

fn ipsec_with_no_key(lab: &Lab) -> Result<()> {
    let ([node, there, _], service) = (&lab.nodes, remote_service(lab)?);
    let [from, to, backend] = [node, there, &there.pods[0]].map(|it: &Host| it.ip[Family::V4]);
    node.sh(format!(
        "ip xfrm policy add dst {backend} dir out tmpl src {from} dst {to} proto esp mode tunnel"
    ))?;
    for (client, channel) in [
        (&node.pods[0], Family::V4.tcp()),
        (&node.pods[0], Family::V4.udp()),
        (node, Family::V4.tcp()),
    ] {
        is_broken(
            node,
            client,
            service.on_cluster_ip(channel),
            &["IPsec policy", "no key", "ip xfrm"],
        )?;
    }

    // Conntrack sees the answer, and so does not show that it is lost.
    node.sh(format!("ip xfrm policy flush; ip xfrm policy add src {backend} dir fwd tmpl src {to} dst {from} proto esp mode tunnel"))?;
    is_broken(
        node,
        &node.pods[1],
        service.on_cluster_ip(Family::V4.udp()),
        &["IPsec policy drops what comes in"],
    )
}

fn snat_to_a_lost_address(lab: &Lab) -> Result<()> {
    let (node, backend) = (&lab.nodes[0], &lab.nodes[1].pods[0]);
    let service = lab.create(Service::node_port().backends(&[backend]))?;
    let (lost, tcp) = (address::LAN.host(223)[Family::V4], Family::V4.tcp());
    node.nft(format!("table ip old {{ chain out {{ type nat hook postrouting priority 0; th dport 8000 snat to {lost}; }}; }}"))?;
    let words = ["SNAT", &lost.to_string(), "does not have"];
    expect(
        &explain(node, &node.pods[0], service.on_cluster_ip(tcp))?,
        "failing",
        &words,
    )?;
    is_broken(node, &lab.outside, service.on_node(node, tcp), &words)?;
    let datagram = service.on_cluster_ip(Family::V4.udp());
    expect(&explain(node, node, datagram)?, "degraded", &words)?;
    is_broken(node, &node.pods[0], datagram, &words)
}

fn a_stale_neighbour(lab: &Lab) -> Result<()> {
    let ([node, there, _], service) = (&lab.nodes, remote_service(lab)?);
    let client = &node.pods[0];
    // An entry that is not permanent would age, or be mended by the other's ARP request.
    let mac = node.sh(
        "ip ntable change name arp_cache dev eth0 base_reachable 3600000; ip -br link show eth0",
    )?;
    let mac = mac.split_whitespace().nth(2).context("no MAC")?;
    there.sh(format!(
        "ip neighbour replace {} dev eth0 lladdr {mac}",
        node.ip[Family::V4]
    ))?;
    for (host, device, channel, state) in [
        (&there.host, "eth0", Family::V6.udp(), "permanent"),
        (client, "pod0", Family::V6.udp(), "permanent"),
        (&there.host, "eth0", Family::V4.tcp(), "permanent"),
        (client, "pod0", Family::V4.tcp(), "permanent"),
        (&there.host, "eth0", Family::V4.tcp(), "reachable"),
    ] {
        let request = service.on_cluster_ip(channel);
        let entry = format!("{} dev {device}", host.ip[Family::of(request.to.ip())]);
        node.sh(format!(
            "ip neighbour replace {entry} lladdr 02:00:00:00:00:09 nud {state}"
        ))?;
        is_broken(
            node,
            client,
            request,
            &["02:00:00:00:00:09", &format!("ip neighbour del {entry}")],
        )?;
        node.sh(format!("ip neighbour del {entry}"))?;
        works(node, client, request)?;
    }
    Ok(())
}

/// On the way out, and on the way back.
fn a_qdisc_that_drops(lab: &Lab) -> Result<()> {
    let (node, service) = (&lab.nodes[0], remote_service(lab)?);
    let (client, request) = (&node.pods[0], service.on_cluster_ip(Family::V4.tcp()));
    works(node, client, request)?;
    for device in ["pod0", "eth0"] {
        node.sh(format!("tc qdisc add dev {device} root pfifo limit 0"))?;
        for request in [request, service.on_cluster_ip(Family::V4.udp())] {
            is_broken(
                node,
                client,
                request,
                &[&format!("qdisc pfifo on {device}")],
            )?;
        }
        node.sh(format!("tc qdisc del dev {device} root"))?;
    }
    Ok(())
}

fn a_rule_that_cannot_be_foretold(lab: &Lab) -> Result<()> {
    let (node, service) = (&lab.nodes[0], remote_service(lab)?);
    node.nft("table inet wall { chain gate { type filter hook postrouting priority 0; tcp dport 8000 numgen random mod 1 == 0 drop; }; }")?;
    for client in [&node.pods[0], node] {
        let request = service.on_cluster_ip(Family::V6.tcp());
        is_broken(
            node,
            client,
            request,
            &["kernel drops", "NETFILTER_DROP in ", "nft monitor trace"],
        )?;
    }

    // The agent's container has only these.
    let told = node.sh(format!(
        "setpriv --bounding-set=-all,+bpf,+net_admin,+perfmon,+sys_admin {} explain default/{}:tcp --from={} --pin-path={}",
        agent_path().display(), service.name, node.pods[1].ip[Family::V4], node.pin_path.display()
    ))?;
    ensure_mentions(&told, &["failing", "for the reason NETFILTER_DROP"])
}
