//! The parts of going back to IPVS that need no IPVS. `vm::ipvs::` has the whole.

use super::handback::{expire_lease, listen_as_kube_proxy};
use crate::support::*;

matrix!(each_cni: what_kube_proxy_has_set_up_for_ipvs_is_left_to_it);

/// A listener on the node stands in for IPVS, which takes its packets in `INPUT`.
fn what_kube_proxy_has_set_up_for_ipvs_is_left_to_it(lab: &Lab) -> Result<()> {
    let (node, backend) = (&lab.nodes[0], &lab.nodes[1].pods[0]);
    let service = lab.create(Service::node_port().backends(&[backend]))?;
    let paths = paths(lab, &service);
    node.stop_proxy(Signal::KILL)?;
    let _listener = listen_as_kube_proxy(node)?;
    expire_lease(node)?;
    all_reach(&paths, &[backend])?;

    node.sh("ip link add kube-ipvs0 type bridge")?;
    for family in lab.families() {
        let address = service.cluster_ip[family];
        node.sh(format!("ip address add {address} dev kube-ipvs0 nodad"))?;
        eventually(|| node.serve((address, SERVICE_PORT)))?;
        node.serve((node.ip[family], service.node_port))?;
    }
    node.nft(format!(
        "table inet ipvs {{ chain services {{ th dport {} mark set mark | 0x4000; }}; \
         chain arriving {{ type nat hook prerouting priority -100; jump services; }}; \
         chain sent {{ type nat hook output priority -100; jump services; }}; }}",
        service.node_port
    ))?;
    eventually(|| all_reach(&paths, &[node]))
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
