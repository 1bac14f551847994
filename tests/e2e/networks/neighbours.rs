//! Other software that handles Service addresses: NodeLocal DNSCache, mesh sidecars, VMs in pods.

use std::net::{SocketAddr, TcpListener};

use proxy_lab::address::SPARE;
use socket2::SockRef;

use crate::support::*;

matrix!(each_cni: node_local_dns_cache_takes_over_a_cluster_ip, a_vm_inside_a_pod_is_served);
matrix!(once: a_sidecar_sees_the_service_address);

fn node_local_dns_cache_takes_over_a_cluster_ip(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let upstream = &there.pods[0];
    let dns = lab.create(
        Service::cluster_ip()
            .ports(Port::tcp_and_udp(53, SERVER_PORT))
            .backends(&[upstream]),
    )?;
    let paths: Vec<Path> = lab
        .channels()
        .flat_map(|channel| {
            [&node.pods[0], node].map(|client| (client, dns.on_cluster_ip(channel)))
        })
        .collect();
    all_reach(&paths, &[upstream])?;

    // It uses a dummy device, which not every kernel has. An empty bridge does as well.
    node.sh("ip link add nodelocaldns type bridge")?;
    node.sh_per_family(|family| {
        format!(
            "ip address add {} dev nodelocaldns {}",
            dns.cluster_ip[family],
            family.pick("", "nodad")
        )
    })?;
    node.sh("ip link set nodelocaldns up")?;
    node.nft(
        "table inet cache {
            chain in { type filter hook prerouting priority raw; th dport 53 notrack; }
            chain out { type filter hook output priority raw; th dport 53 notrack; th sport 53 notrack; }
        }",
    )?;
    lab.families()
        .try_for_each(|family| node.serve((dns.cluster_ip[family], 53)))?;
    eventually(|| all_reach(&paths, &[node]))?;

    node.sh("nft delete table inet cache; ip link delete nodelocaldns")?;
    eventually(|| all_reach(&paths, &[upstream]))
}

fn a_sidecar_sees_the_service_address(lab: &Lab) -> Result<()> {
    const SIDECAR_PORT: u16 = 15001;
    const SIDECARS_OWN_PORT: u16 = 20_000;
    let (pod, backend) = (&lab.nodes[0].pods[0], &lab.nodes[1].pods[0]);
    let service = lab.create(Service::cluster_ip().backends(&[backend]))?;
    let sidecar = pod.enter(|| Ok(TcpListener::bind(("::", SIDECAR_PORT))?))?;
    pod.nft(format!(
        "table inet mesh {{ chain out {{
            type nat hook output priority -100
            tcp sport != {SIDECARS_OWN_PORT} redirect to :{SIDECAR_PORT}
        }}; }}"
    ))?;
    for family in lab.families() {
        let request = service.on_cluster_ip(family.tcp());
        let _application = pod.connect(request)?;
        let (captured, _) = sidecar.accept()?;
        let captured = SockRef::from(&captured);
        let wanted: Option<SocketAddr> = family
            .pick(captured.original_dst_v4(), captured.original_dst_v6())?
            .as_socket();
        ensure_eq!(wanted, Some(request.to));
        ensure_eq!(
            pod.answer(request.source((pod.ip[family], SIDECARS_OWN_PORT)))?
                .backend,
            backend.name
        );
    }
    Ok(())
}

/// A VM's packets come from no socket of this kernel's, so only translating packets can serve it.
fn a_vm_inside_a_pod_is_served(lab: &Lab) -> Result<()> {
    let pod = &lab.nodes[0].pods[0];
    let vm = lab.add_host("vm", SPARE.host(2), None)?;
    pod.sh(format!(
        "ip link add tap0 type veth peer name eth0 netns {}",
        vm.namespace()
    ))?;
    pod.sysctl("ipv4/ip_forward", 1)?;
    pod.sysctl("ipv6/conf/all/forwarding", 1)?;
    pod.nft(r#"table inet vm { chain out { type nat hook postrouting priority srcnat; iifname "tap0" masquerade; }; }"#)?;
    pod.add_address("tap0", SPARE.host(1), SPARE)?;
    vm.add_address("eth0", vm.ip, SPARE)?;
    vm.sh_per_family(|family| format!("ip route add default via {}", SPARE.host(1)[family]))?;

    let backends = every_kind_of_backend(lab);
    let service = lab.create(Service::cluster_ip().backends(&backends))?;
    for channel in lab.channels() {
        eventually(|| vm.answer(backends[0].direct(channel).impatient()))?;
        vm.reaches(service.on_cluster_ip(channel), &backends)?;
    }
    Ok(())
}
