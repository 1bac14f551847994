//! `br_netfilter` bridges what it translates to a backend on the client's own bridge, so what stops bridged packets stops that.

use super::{iptables, soon};
use crate::support::*;

#[test]
fn what_stops_bridged_packets_stops_a_services() -> Result<()> {
    lab().cni(Cni::Bridge).run(|lab| {
        let node = &lab.nodes[0];
        let (client, remote) = (&node.pods[0], &lab.nodes[1].pods[0]);
        let near = lab.create(Service::cluster_ip().backends(&[&node.pods[1]]))?;
        let far = lab.create(Service::cluster_ip().backends(&[remote]))?;
        let paths_to = |service: &Service| Vec::from_iter(lab.channels().map(|it| (client, service.on_cluster_ip(it))));
        let moved = || -> Result<Vec<String>> {
            let listing = node.cli(&["services"])?;
            Ok(listing.lines().filter(|row| row.contains("by-netfilter")).map(String::from).collect())
        };
        let isolate = |how| format!("for port in pod0 pod1; do bridge link set dev $port isolated {how}; done");
        let physdev = |how| format!(
            "for tool in iptables ip6tables; do $tool-nft {how} FORWARD -m physdev --physdev-is-bridged -p tcp --dport {SERVER_PORT} -j DROP; done"
        );
        let chain = format!(
            "nft 'table bridge theirs {{ chain gate {{ type filter hook forward priority 0; th dport {SERVER_PORT} drop; }}; }}'"
        );
        for (add, remove, named, frontends) in [
            (isolate("on"), isolate("off"), "the isolated bridge port pod0", 4),
            (physdev("-A"), physdev("-D"), "chain FORWARD", 2),
            (chain, "nft delete table bridge theirs".into(), "table bridge theirs, chain gate, rule 1", 4),
        ] {
            all_reach(&paths_to(&near), &[&node.pods[1]])?;
            node.sh(add)?;
            soon(|| {
                ensure_eq!(moved()?.len(), frontends, "for {named}");
                ensure_mentions(&node.cli(&["status"])?, &[named])
            })?;
            for family in lab.families() {
                let request = near.on_cluster_ip(family.tcp());
                ensure!(client.ask(request.impatient()).is_err(), "{request} gets past {named}");
            }
            all_reach(&paths_to(&far), &[remote])?;
            node.sh(remove)?;
            soon(|| {
                ensure_eq!(moved()?, [""; 0]);
                Ok(())
            })?;
        }
        Ok(())
    })
}

#[test]
fn a_firewall_that_admits_only_bridged_packets_admits_a_services() -> Result<()> {
    lab().cni(Cni::Bridge).run(|lab| {
        let (node, backend) = (&lab.nodes[0], &lab.nodes[0].pods[1]);
        let service = lab.create(Service::cluster_ip().backends(&[backend]))?;
        iptables(node, "nft", "$iptables -A FORWARD -m physdev --physdev-is-bridged -j ACCEPT; $iptables -P FORWARD DROP")?;
        lab.channels().try_for_each(|channel| {
            soon(|| node.pods[0].answer(service.on_cluster_ip(channel).impatient())).map(drop)
        })
    })
}

#[test]
fn kube_routers_rules_move_nothing() -> Result<()> {
    lab().cni(Cni::Bridge).run(|lab| {
        let (node, backend) = (&lab.nodes[0], &lab.nodes[0].pods[1]);
        lab.create(Service::cluster_ip().backends(&[backend]))?;
        let ip = backend.ip[Family::V4];
        node.sh(format!(
            "iptables-nft -N PODS; iptables-nft -A FORWARD -j PODS
            iptables-nft -N POD; iptables-nft -A POD -p tcp --dport 22 -j REJECT
            iptables-nft -A PODS -m physdev --physdev-is-bridged -d {ip} -m comment --comment bridged -j POD"
        ))?;
        let has_moved = |expected| {
            soon(|| {
                ensure_eq!(node.cli(&["services"])?.contains("by-netfilter"), expected);
                Ok(())
            })
        };
        has_moved(true)?;
        node.sh(format!("iptables-nft -I PODS -d {ip} -m comment --comment routed -j POD"))?;
        has_moved(false)?;
        // A rule in between could treat the two kinds apart.
        node.sh("iptables-nft -I PODS 2 -p tcp --dport 23 -j DROP")?;
        has_moved(true)
    })
}
