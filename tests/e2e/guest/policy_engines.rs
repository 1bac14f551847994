//! A pod behind a policy engine in TC, on a node that has other software too.

use std::net::UdpSocket;

use proxy_common::metadata::mark;
use socket2::{Domain, Type};

use super::new_pods::is_served;
use super::soon;
use crate::failover::{await_reset, with_closed};
use crate::schedulers::shares;
use crate::support::tc::{
    DESTINATION, SOURCE, attach, attach_on, copies_into_metadata, drops_port,
};
use crate::support::*;

matrix!(each_cni: connections_outlast_its_coming_and_a_restart, replies_pass_every_reverse_path_filter);
matrix!(once:
    the_pod_keeps_schedulers_retry_and_drain,
    a_small_device_elsewhere_shrinks_no_reply,
    a_pod_cannot_forge_its_way_past_it,
    datagrams_that_get_no_answer_count,
);

const FORBIDDEN_PORT: u16 = 81;

/// Guards the first pod, and waits until that is served again. As on EKS, the engine ends the chain, and
/// drops a reply that does not come from the frontend.
pub fn add_engine(lab: &Lab) -> Result<()> {
    attach(
        lab,
        "pod0 ingress",
        "from_pod",
        &drops_port(DESTINATION, FORBIDDEN_PORT),
    )?;
    attach(
        lab,
        "pod0 egress",
        "to_pod",
        &drops_port(SOURCE, SERVER_PORT),
    )?;
    let (pod, backend) = (&lab.nodes[0].pods[0], &lab.nodes[1].pods[0]);
    let [open, closed] = [SERVICE_PORT, FORBIDDEN_PORT].map(|port| {
        Service::cluster_ip()
            .ports(Port::tcp_and_udp(port, SERVER_PORT))
            .backends(&[backend])
    });
    lab.write(&closed)?;
    lab.write(&open)?;
    lab.channels().try_for_each(|channel| {
        soon(|| {
            pod.answer(open.on_cluster_ip(channel).impatient())?;
            lab.nodes[0].pods[1].answer(closed.on_cluster_ip(channel).impatient())?;
            pod.fails(closed.on_cluster_ip(channel), Failure::TimedOut)
        })
    })
}

fn datagrams_that_get_no_answer_count(lab: &Lab) -> Result<()> {
    let (node, backend) = (&lab.nodes[0], &lab.nodes[1].pods[1]);
    add_engine(lab)?;
    backend.nft("table inet deaf { chain input { type filter hook input priority 0; meta l4proto udp drop; }; }")?;
    let service = lab.create(
        Service::cluster_ip()
            .annotate("max-connections", "1")
            .backends(&[backend]),
    )?;
    for request in lab
        .families()
        .map(|family| service.on_cluster_ip(family.udp()))
    {
        node.pods[0].fails(request, Failure::TimedOut)?;
        node.pods[1].fails(request, Failure::Refused)?;
    }

    Ok(())
}

fn connections_outlast_its_coming_and_a_restart(lab: &Lab) -> Result<()> {
    let pod = &lab.nodes[0].pods[0];
    let service = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
    let forbidden = Service::cluster_ip().ports(Port::tcp_and_udp(FORBIDDEN_PORT, SERVER_PORT));
    let forbidden = lab.create(forbidden.backends(&[&lab.nodes[0].pods[1]]))?;
    let mut held = is_served(lab, pod, &service)?;
    add_engine(lab)?;
    for order in ["after us", "before us"] {
        for channel in lab.channels() {
            (pod.fails(forbidden.on_cluster_ip(channel), Failure::TimedOut)).context(order)?;
        }
        held.extend(is_served(lab, pod, &service).context(order)?);
        Held::check_all(&mut held).context(order)?;
        restart(lab, Signal::TERM, &[])?;
    }
    lab.delete(&service)?;
    held.retain(|held| held.connection.request.transport == Transport::Tcp);
    restart(lab, Signal::TERM, &[])?;
    Held::check_all(&mut held).context("after the Service has gone")
}

pub fn the_pod_keeps_schedulers_retry_and_drain(lab: &Lab) -> Result<()> {
    let [node, second, third] = &lab.nodes;
    let (pod, backends @ [local, remote]) = (&node.pods[0], [&node.pods[1], &second.pods[0]]);
    let scheduled = |scheduler| Service::cluster_ip().annotate("scheduler", scheduler);
    let in_turn = lab.create(scheduled("rr").backends(&backends))?;
    let failing = scheduled("rr").backends(&[remote]);
    let failing = lab.create(with_closed(failing, [Endpoint::of(&third.pods[0])]))?;
    let empty = lab.create(Service::cluster_ip())?;
    add_engine(lab)?;
    for channel in lab.channels() {
        let held = Held::open_many(pod, in_turn.on_cluster_ip(channel), 20)?;
        ensure!(
            held.windows(2)
                .all(|pair| pair[0].first.backend != pair[1].first.backend)
        );
        pod.fails(empty.on_cluster_ip(channel), Failure::Refused)?;
    }
    for channel in lab.families().map(Family::tcp) {
        pod.reaches(failing.on_cluster_ip(channel), &[remote])?;

        let service = scheduled("lc").annotate("drain-timeout", "0s");
        let mut service = lab.create(service.backends(&[local]))?;
        let request = service.on_cluster_ip(channel);
        let mut early = Held::open_many(pod, request, 6)?;
        lab.update(&mut service, |service| service.backends(&backends))?;
        let mut later = Held::open_many(pod, request, 6)?;
        ensure_eq!(shares(&later, backends), [0, 6]);
        lab.update(&mut service, |service| service.backends(&[remote]))?;
        early.iter_mut().try_for_each(await_reset)?;
        Held::check_all(&mut later)?;
    }
    Ok(())
}

/// VPNs set `src_valid_mark`, and systemd sets `rp_filter`.
fn replies_pass_every_reverse_path_filter(lab: &Lab) -> Result<()> {
    let (node, backends) = (&lab.nodes[0], every_kind_of_backend(lab));
    let service = lab.create(Service::node_port().backends(&backends))?;
    add_engine(lab)?;
    for (rp_filter, src_valid_mark) in [(1, 0), (2, 0), (1, 1), (2, 1)] {
        node.sysctl("ipv4/conf/all/rp_filter", rp_filter)?;
        node.sysctl("ipv4/conf/all/src_valid_mark", src_valid_mark)?;
        node.sysctl("ipv4/route/flush", 1)?;
        for channel in lab.channels() {
            for request in [
                service.on_cluster_ip(channel),
                service.on_node(node, channel),
            ] {
                (node.pods[0].reaches(request, &backends)).with_context(|| {
                    format!("rp_filter {rp_filter}, src_valid_mark {src_valid_mark}")
                })?;
            }
        }
    }
    Ok(())
}

/// Tailscale's has an MTU of 1280. The backend hears of no smaller one, as under a NetworkPolicy.
fn a_small_device_elsewhere_shrinks_no_reply(lab: &Lab) -> Result<()> {
    let (node, backend) = (&lab.nodes[0], &lab.nodes[1].pods[1]);
    let service = lab.create(Service::cluster_ip().backends(&[backend]))?;
    node.sh("ip tuntap add small mode tun; ip link set small mtu 1280 up")?;
    backend.nft(
        "table inet isolated { chain in { type filter hook input priority 0
            icmp type destination-unreachable drop; icmpv6 type packet-too-big drop; }; }",
    )?;
    add_engine(lab)?;
    for family in lab.families() {
        node.pods[0].answer(service.on_cluster_ip(family.tcp()).size(50_000))?;
        node.pods[0].answer(service.on_cluster_ip(family.udp()).size(1300))?;
    }
    Ok(())
}

/// With `NET_ADMIN` a pod can run a program of its own, and a veth hands on the `tc_index` that this sets.
fn a_pod_cannot_forge_its_way_past_it(lab: &Lab) -> Result<()> {
    let (pod, backend) = (&lab.nodes[0].pods[0], &lab.nodes[0].pods[1]);
    let service = Service::cluster_ip().ports(Port::tcp_and_udp(FORBIDDEN_PORT, FORBIDDEN_PORT));
    let service = lab.create(service.backends(&[backend]))?;
    add_engine(lab)?;
    backend.nft(format!(
        "table inet door {{ counter forbidden {{}}; counter allowed {{}}; chain in {{ type filter hook input priority 0
            udp dport {FORBIDDEN_PORT} counter name forbidden drop; udp dport 82 counter name allowed drop; }}; }}"
    ))?;
    for family in lab.families() {
        let payload = 14 + family.pick(20, 40) + 8;
        attach_on(
            lab,
            pod,
            "eth0 egress",
            "forge",
            &copies_into_metadata(payload),
        )?;
        let frontend = service.on_cluster_ip(family.udp()).to;
        let socket =
            UdpSocket::from(pod.socket(Domain::for_address(frontend), Type::DGRAM, None)?);
        // Each `tc_index`, and each mark and tag with its flags.
        let tags = (0xea..=0xee).flat_map(|kind| (0..4).map(move |flags| kind << 24 | flags << 16));
        for value in (0..=u32::from(u16::MAX))
            .chain([mark::INJECTED, mark::BOUNCED])
            .chain(tags)
        {
            for to in [frontend, (backend.ip[family], FORBIDDEN_PORT).into()] {
                socket.send_to(&value.to_be_bytes(), to)?;
            }
        }
        let before = counted(backend, "inet door allowed")?;
        soon(|| {
            socket.send_to(&[0; 4], (backend.ip[family], 82))?;
            ensure!(
                counted(backend, "inet door allowed")? > before,
                "the pod can send nothing"
            );
            Ok(())
        })?;
        ensure_eq!(counted(backend, "inet door forbidden")?, 0, "in {family:?}");
        pod.sh("tc qdisc delete dev eth0 clsact")?;
    }
    Ok(())
}
