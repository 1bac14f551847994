//! The parts of going back to IPVS that need no IPVS. `vm::ipvs::` has the whole.

use super::handback::a_kube_proxy_that_has_no_rules_yet_costs_no_request;
use crate::support::*;

matrix!(each_cni: what_ipvs_leaves_is_served(lab().flag("--proxy-mode=ipvs")));

fn what_ipvs_leaves_is_served(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    node.nft(
        "table inet watch { counter seen {}; chain input { type filter hook input priority 99; \
         th dport 30000-32767 counter name seen; }; }",
    )?;
    a_kube_proxy_that_has_no_rules_yet_costs_no_request(lab)?;
    ensure!(counted(node, "inet watch seen")? > 0, "where IPVS would be");
    Ok(())
}

#[test]
fn the_masquerade_mark_reaches_ipvs_and_opens_no_firewall() -> Result<()> {
    lab().flag("--proxy-mode=ipvs").run(|lab| {
        let node = &lab.nodes[0];
        node.nft(
            "table inet watch { counter at_filter {}; counter at_ipvs {}; \
             chain mark_it { type filter hook prerouting priority 0; tcp dport 8000 mark set mark | 0x4000; }; \
             chain firewall { type filter hook input priority 0; mark & 0x4000 != 0 counter name at_filter; }; \
             chain ipvs { type filter hook input priority 99; mark & 0x4000 != 0 counter name at_ipvs; }; }",
        )?;
        for family in lab.families() {
            lab.outside.answer(node.direct(family.tcp()))?;
        }
        ensure_eq!(counted(node, "inet watch at_filter")?, 0);
        ensure!(counted(node, "inet watch at_ipvs")? >= 2);
        Ok(())
    })
}

#[test]
fn connections_go_on_when_their_cluster_ip_is_bound_for_ipvs() -> Result<()> {
    lab().flag("--socket-lb=off").run(|lab| {
        let node = &lab.nodes[0];
        let service = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
        let mut held = Held::open_all(&tcp_paths(lab, &service).repeat(8))?;
        let mut udp = Held::open_all(&udp_paths(lab, &service))?;
        node.stop_proxy(Signal::TERM)?;
        node.sh("ip link add kube-ipvs0 type bridge")?;
        node.sh_per_family(|family| {
            let address = service.cluster_ip[family];
            format!("ip address add {address} dev kube-ipvs0 nodad")
        })?;
        udp.iter_mut().try_for_each(|it| it.ask().map(drop))?;
        (0..20).try_for_each(|_| Held::check_all(&mut held))?;
        held.into_iter().try_for_each(Held::finish)
    })
}
