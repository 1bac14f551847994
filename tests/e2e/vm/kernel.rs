//! What each supported kernel has to do.

use std::io::{Read, Write};
use std::net::SocketAddr;

use socket2::{Domain, Protocol, Socket, Type};

use super::only_in_the_guest;
use crate::failover::{self, await_reset, with_closed};
use crate::guest::{new_pods, policy_engines};
use crate::support::*;
use crate::{forwarding, takeover};

const SCTP_TARGET: u16 = 9000;

/// A local and a remote backend, by every path.
fn serves(lab: &Lab) -> Result<()> {
    let [node, node2, _] = &lab.nodes;
    let backends = [&node.pods[1], &node2.pods[0]];
    let service = lab.create(Service::node_port().backends(&backends))?;
    all_reach(&paths(lab, &service), &backends)
}

#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn every_program_loads_and_serves() -> Result<()> {
    only_in_the_guest()?;
    let lab = lab()
        .flag("--xdp=native")
        .flag("--loopback-fallback")
        .flag("--socket-lb=host");
    lab.run(|lab| {
        serves(lab)?;
        let [node, node2, _] = &lab.nodes;
        let service = lab.create(Service::node_port().backends(&[node2]))?;
        let mut held = Held::open_all(&paths(lab, &service))?;
        eventually(|| {
            Held::check_all(&mut held)?;
            let in_xdp = node.metric("ebpf_proxy_packets_total{hook=\"xdp\"")?;
            ensure!(
                0.0 < in_xdp && in_xdp < node.metric("ebpf_proxy_fast_path_packets_total")?,
                "XDP or TC took no packet"
            );
            Ok(())
        })?;

        restart(lab, Signal::TERM, &["--service-metrics=backends"])?;
        let backends = node2.pods.each_ref();
        let timed = Service::cluster_ip()
            .backends(&backends)
            .annotate("scheduler", "latency");
        let timed = lab.create(timed.annotate("port-ranges", "8000-8999/TCP, 8000/UDP"))?;
        for channel in lab.channels() {
            let request = Request::new(
                (timed.cluster_ip[channel.family], SERVER_PORT),
                channel.transport,
            );
            all_answer(&[(&node.pods[0], request), (&node.host, request)])?;
        }

        let failing = Service::node_port()
            .backends(&[node2])
            .annotate("drain-timeout", "0s");
        let mut failing = lab.create(with_closed(
            failing.annotate("scheduler", "rr"),
            [Endpoint::of(&node2.pods[0])],
        ))?;
        let mut held = Held::open_all(&through_tc(lab, tcp_paths(lab, &failing)))?;
        ensure!(node.metric("ebpf_proxy_service_retries_total")? > 0.0);
        lab.update(&mut failing, |service| service.backends(&[]))?;
        held.iter_mut().try_for_each(await_reset)
    })
}

/// Before Linux 6.6 there is no link to pin, and TC programs hang on a qdisc instead.
#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn programs_outlive_the_agent_and_go_at_cleanup() -> Result<()> {
    only_in_the_guest()?;
    lab().cni(Cni::Vxlan).run(|lab| {
        let [node, node2, _] = &lab.nodes;
        let service = lab.create(Service::node_port().backends(&[&node2.pods[0]]))?;
        let paths = paths(lab, &service);
        traffic::without_loss(&paths, || restart(lab, Signal::KILL, &[]))?;
        serves(lab)?;

        node.stop_proxy(Signal::TERM)?;
        node.cli(&["cleanup"])?;
        for (client, request) in paths {
            ensure!(
                client.ask(request.impatient()).is_err(),
                "{client} to {request} is still served"
            );
        }
        Ok(())
    })
}

#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn the_nodes_tcp_is_counted_ejected_and_drained() -> Result<()> {
    only_in_the_guest()?;
    lab().run(|lab| {
        failover::node::a_failing_backend_is_avoided_and_comes_back(lab)?;
        failover::node::connections_are_counted_and_drained(lab)
    })
}

/// Before Linux 6.6 we share a `clsact` qdisc with it.
#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn a_pod_behind_a_policy_engine_is_served() -> Result<()> {
    only_in_the_guest()?;
    lab().run(policy_engines::the_pod_keeps_schedulers_retry_and_drain)
}

/// Before Linux 6.6 its `ingress` qdisc and our `clsact` cannot both be there.
#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn the_bandwidth_plugin_shapes_a_new_pod() -> Result<()> {
    only_in_the_guest()?;
    // Under emulation a UDP flow waits longer for its turn than it would last.
    let timeouts = [
        "--conntrack-udp-timeout=10m",
        "--conntrack-udp-timeout-stream=10m",
    ];
    lab().flag(timeouts[0]).flag(timeouts[1]).run(|lab| {
        let node = &lab.nodes[0];
        let service = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
        let pod = node.add_pod()?;
        let limit = 1_000_000_000;
        let config = json!({
            "cniVersion": "1.0.0", "name": "pods", "type": "bandwidth",
            "ingressRate": limit, "ingressBurst": limit, "egressRate": limit, "egressBurst": limit,
            "prevResult": {"cniVersion": "1.0.0", "interfaces": [{"name": "pod2"}, {"name": "eth0", "sandbox": pod.namespace()}]},
        });
        node.sh(format!(
            "echo '{config}' | CNI_COMMAND=ADD CNI_CONTAINERID=pod CNI_NETNS={} CNI_IFNAME=eth0 CNI_PATH=/usr/lib/cni /usr/lib/cni/bandwidth",
            pod.namespace()
        ))?;
        let mut held = new_pods::is_served(lab, &pod, &service)?;
        restart(lab, Signal::TERM, &[])?;
        Held::check_all(&mut held)?;
        let shapers = node.sh("tc -json -stats qdisc | jq -c '[.[] | select(.kind == \"tbf\") | .bytes > 1000000]'")?;
        ensure_eq!(shapers, "[true,true]\n");
        Ok(())
    })
}

#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn what_ipsec_covers_crosses_as_esp() -> Result<()> {
    only_in_the_guest()?;
    lab().proxies(2).flag("--xdp=native").run(|lab| {
        let [node, node2, _] = &lab.nodes;
        for (host, directions) in [(node, ["out", "in"]), (node2, ["in", "out"])] {
            for ((from, to), direction) in [(node, node2), (node2, node)].into_iter().zip(directions) {
                host.sh_per_family(|family| {
                    let (ends, key) = (format!("src {} dst {}", from.ip[family], to.ip[family]), "07".repeat(20));
                    format!(
                        "ip xfrm state add {ends} proto esp spi 7 mode transport aead 'rfc4106(gcm(aes))' 0x{key} 128
                        ip xfrm policy add {ends} proto tcp dir {direction} tmpl proto esp mode transport
                        ip xfrm policy add {ends} proto udp dir {direction} tmpl proto esp mode transport"
                    )
                })?;
            }
        }
        // The second node takes nothing from the first in the clear.
        let service = lab.create(Service::node_port().backends(&[node2]))?;
        let mut held = Held::open_all(&paths(lab, &service))?;
        (0..20).try_for_each(|_| Held::check_all(&mut held))?;

        // So is the tunnel, and ESP's own overhead must not stop full-size packets.
        for mode in forwarding::MODES {
            let service = forwarding::create(lab, forwarding::balancer(mode, &[&node2.pods[0]]))?;
            for channel in lab.channels() {
                eventually(|| forwarding::sees_client(lab, service.on_balancer(channel).size(20_000).impatient()))?;
            }
        }
        Ok(())
    })
}

fn sctp_socket(host: &Host, address: SocketAddr) -> Result<Socket> {
    let socket = host.socket(
        Domain::for_address(address),
        Type::STREAM,
        Some(Protocol::SCTP),
    )?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    // Unbound, it would offer its peer every address of the host.
    socket.bind(&address.into())?;
    Ok(socket)
}

#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn sctp_is_served_with_another_target_port() -> Result<()> {
    only_in_the_guest()?;
    lab().run(|lab| {
        let [node, node2, _] = &lab.nodes;
        for backend in [&node.pods[1], &node2.pods[0]] {
            let ports = vec![Port::new("sctp", "SCTP", SERVICE_PORT, SCTP_TARGET)];
            let service = lab.create(Service::node_port().ports(ports).backends(&[backend]))?;
            for family in lab.families() {
                let listener = sctp_socket(backend, (backend.ip[family], SCTP_TARGET).into())?;
                listener.listen(1)?;
                let cluster_ip = service.on_cluster_ip(family.tcp()).to;
                let node_port = service.on_node(node, family.tcp()).to;
                for (client, to) in [
                    (&node.pods[0], cluster_ip),
                    (&node.host, cluster_ip),
                    (&lab.outside, node_port),
                ] {
                    let socket = sctp_socket(client, (client.ip[family], 0).into())?;
                    echo(socket, to, &listener)
                        .with_context(|| format!("{client} to {to}, for {backend}"))?;
                }
            }
        }
        Ok(())
    })
}

fn echo(mut client: Socket, to: SocketAddr, listener: &Socket) -> Result<()> {
    client.connect(&to.into())?;
    let (mut server, _) = listener.accept()?;
    // Several packets' worth, which the kernel hands over as one.
    let message: Vec<u8> = (0..8000_u32).map(|index| (index % 251) as u8).collect();
    let mut received = vec![0; message.len()];
    client.write_all(&message)?;
    server.read_exact(&mut received)?;
    server.write_all(&received)?;
    received.fill(0);
    client.read_exact(&mut received)?;
    ensure!(received == message, "the echo differs");
    Ok(())
}

#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn it_takes_over_from_ipvs() -> Result<()> {
    only_in_the_guest()?;
    cluster().proxies(0).run(|lab| {
        let node = &lab.nodes[0];
        node.sh("modprobe -a ip_vs ip_vs_rr dummy; ipvsadm -A -t 203.0.113.9:80 -s rr")?;
        takeover::takes_over(lab, "ipvs", "nft")?;
        let left = node.sh("ipvsadm -Sn; ipset list -n; ip -br link show type dummy")?;
        ensure!(
            left == "-A -t 203.0.113.9:80 -s rr\n",
            "not only the neighbour's service is left:\n{left}"
        );
        Ok(())
    })
}
