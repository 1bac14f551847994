//! What each supported kernel has to do.

use std::io::{Read, Write};
use std::net::SocketAddr;

use crate::support::*;
use socket2::{Domain, Protocol, Socket, Type};

use super::only_in_the_guest;
use crate::networks::on_link;
use crate::takeover;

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
        ensure!(
            lab.nodes[0].metric("ebpf_proxy_packets_total{hook=\"xdp\"")? > 0.0,
            "XDP took no packet"
        );
        Ok(())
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
fn an_on_link_frontend_takes_only_new_connections() -> Result<()> {
    only_in_the_guest()?;
    on_link::lab_on_tc().run(on_link::a_host_that_owns_the_address_keeps_its_traffic)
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
        // A closed connection would count for a minute more, in TIME-WAIT.
        node.sysctl("ipv4/tcp_max_tw_buckets", 0)?;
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
