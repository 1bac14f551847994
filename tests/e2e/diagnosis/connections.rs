//! `explain` goes by what has become of the client's own connections, wherever the cause is.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::{expect, explain, is_broken, remote_service, works};
use crate::support::*;

matrix!(once:
    a_fault_beyond_the_node,
    a_backend_that_admits_only_pods,
    a_backend_that_never_answers,
    datagrams_that_need_no_answer,
    a_stream_that_needs_no_answer,
    an_answer_is_lost_beyond_the_node,
    some_connections_fail,
    one_backend_is_dead,
    the_only_backend_is_ejected,
);

fn a_fault_beyond_the_node(lab: &Lab) -> Result<()> {
    let ([node, there, _], backend) = (&lab.nodes, &lab.nodes[1].pods[0]);
    let service = lab.create(Service::node_port().backends(&[backend]))?;
    let (client, request) = (&node.pods[0], service.on_cluster_ip(Family::V6.tcp()));
    let wall = |rule: &str| {
        there.nft(format!(
            "table inet wall; flush table inet wall
            table inet wall {{ chain gate {{ type filter hook forward priority 0; {rule}; }}; }}"
        ))
    };
    let datagram = service.on_cluster_ip(Family::V6.udp());
    works(node, client, datagram)?;

    wall(&format!("ip6 saddr {} drop", client.ip[Family::V6]))?;
    let words = [
        "does not answer",
        "though it answers this node",
        "left by eth0",
        "look beyond",
    ];
    expect(&explain(node, client, request)?, "failing", &words)?;
    is_broken(node, client, datagram, &words)?;
    works(node, &node.pods[1], request)?;

    // The node's probe passes, and no probe goes out from an outside client's address.
    wall("tcp sport 20000-20009 drop")?;
    let request = service.on_node(node, Family::V4.tcp());
    node.nft("table ip ports { chain out { type nat hook postrouting priority 0; iifname eth0 meta l4proto tcp masquerade to :20000-20009; }; }")?;
    is_broken(
        node,
        &lab.outside,
        request,
        &[
            "1 of the client's last 1",
            "passed this node's routes and firewall",
            "look beyond",
        ],
    )?;

    // The handshake passes, as it does where the MTU is too small.
    wall("meta length > 500 drop")?;
    let request = service.on_cluster_ip(Family::V4.tcp());
    let mut stalled = client.connect(request.size(1000))?;
    stalled
        .socket
        .set_read_timeout(Some(request.impatient().timeout))?;
    ensure!(stalled.ask().is_err(), "a large request passes");
    expect(
        &explain(node, client, request)?,
        "failing",
        &["not acknowledged", "MTU"],
    )
}

fn a_backend_that_admits_only_pods(lab: &Lab) -> Result<()> {
    let ([node, there, _], service) = (&lab.nodes, remote_service(lab)?);
    let (client, request) = (&node.pods[0], service.on_cluster_ip(Family::V4.tcp()));
    there.sh(format!(
        "iptables -A FORWARD -s {} -j DROP",
        node.ip[Family::V4]
    ))?;
    expect(&explain(node, client, request)?, "served", &[])?;
    let by_name = node.cli(&["explain", &format!("default/{}", service.name)])?;
    ensure_mentions(&by_name, &["failing", "Verdict      served"])?;

    // Behind another's TC program the node's probe is the only one.
    tc::attach(lab, "pod0 ingress", "watcher", &tc::always(tc::ACCEPT))?;
    expect(&explain(node, client, request)?, "unverified", &[])?;
    works(node, client, request)
}

fn a_backend_that_never_answers(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let ([client, bystander], [hung, good]) = (&node.pods, &there.pods);
    let address = SocketAddr::new(hung.ip[Family::V4], 9);
    let _listener = hung.enter(|| Ok(TcpListener::bind(address)?))?;
    good.serve_port(9)?;
    let service = Service::cluster_ip()
        .ports(Port::tcp_and_udp(80, 9))
        .annotate("scheduler", "rr");
    let mut service = lab.create(service.backends(&[hung]))?;
    let request = service.on_cluster_ip(Family::V4.tcp());
    let words = [&format!("{address}, which accepts and never answers")[..]];

    expect(&explain(node, client, request)?, "degraded", &words)?;
    let wait = |client: &Host| {
        let mut waiting = client.connect(request)?;
        waiting
            .socket
            .set_read_timeout(Some(request.impatient().timeout))?;
        ensure_eq!(waiting.ask(), Err(Failure::TimedOut));
        Ok(waiting)
    };
    let (_pods, nodes) = (wait(client)?, wait(node)?);
    expect(&explain(node, client, request)?, "failing", &words)?;
    expect(&explain(node, node, request)?, "failing", &words)?;
    expect(&explain(node, bystander, request)?, "degraded", &words)?;
    drop(nodes);
    eventually(|| expect(&explain(node, node, request)?, "failing", &words))?;

    lab.update(&mut service, |service| service.backends(&[hung, good]))?;
    let _waiting = eventually(|| wait(client))?;
    eventually(|| client.answer(request.impatient()))?;
    expect(&explain(node, client, request)?, "degraded", &words)
}

fn datagrams_that_need_no_answer(lab: &Lab) -> Result<()> {
    let (node, sink) = (&lab.nodes[0], &lab.nodes[1].pods[0]);
    let _socket = sink.enter(|| Ok(UdpSocket::bind((sink.ip[Family::V4], 9))?))?;
    for (port, outcome) in [(8125, "unverified"), (53, "failing")] {
        let service = lab.create(
            Service::cluster_ip()
                .ports(Port::tcp_and_udp(port, 9))
                .backends(&[sink]),
        )?;
        let request = service.on_cluster_ip(Family::V4.udp());
        node.pods[0].fails(request, Failure::TimedOut)?;
        expect(&explain(node, &node.pods[0], request)?, outcome, &[])?;
    }
    Ok(())
}

fn a_stream_that_needs_no_answer(lab: &Lab) -> Result<()> {
    let (node, sink) = (&lab.nodes[0], &lab.nodes[1].pods[0]);
    let listener = sink.enter(|| Ok(TcpListener::bind((sink.ip[Family::V4], 9))?))?;
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            thread::spawn(move || io::copy(&mut stream, &mut io::sink()));
        }
    });
    let service = Service::cluster_ip().ports(Port::tcp_and_udp(514, 9));
    let request = lab
        .create(service.backends(&[sink]))?
        .on_cluster_ip(Family::V4.tcp());
    let [steady, quiet] = &node.pods;
    let connect = |client: &Host| client.enter(|| Ok(TcpStream::connect(request.to)?));
    let (mut busy, mut idle) = (connect(steady)?, connect(quiet)?);
    idle.write_all(b"a line")?;
    let (_until_the_end, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        while busy.write_all(b"a line").is_ok()
            && ended.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout)
        {
        }
    });
    for (client, outcome, words) in [
        (quiet, "unverified", "as some protocols do not"),
        (steady, "served", "worked"),
    ] {
        eventually(|| {
            let told = explain(node, client, request)?;
            expect(&told, outcome, &[])?;
            ensure_mentions(&told["checks"].to_string(), &[words])
        })?;
    }
    Ok(())
}

/// The backend's last acknowledgement comes by, and its sequence number tells of an answer.
fn an_answer_is_lost_beyond_the_node(lab: &Lab) -> Result<()> {
    let ([node, there, _], service) = (&lab.nodes, remote_service(lab)?);
    there.nft("table inet wall { chain gate { type filter hook forward priority 0; tcp sport 8000 meta length > 500 drop; }; }")?;
    let (client, request) = (&node.pods[0], service.on_cluster_ip(Family::V4.tcp()));
    eventually(|| {
        is_broken(
            node,
            client,
            request.size(1000),
            &["not acknowledged", "MTU"],
        )
    })
}

fn some_connections_fail(lab: &Lab) -> Result<()> {
    let ([node, there, _], service) = (&lab.nodes, remote_service(lab)?);
    let (client, request) = (&node.pods[0], service.on_cluster_ip(Family::V4.tcp()));
    there.nft("table inet wall { chain gate { type filter hook forward priority 0; tcp dport 8000 tcp sport & 1 == 1 drop; }; }")?;
    let from = |port| request.source((client.ip[Family::V4], port));
    client.fails(from(20_001), Failure::TimedOut)?;
    client.answer(from(20_002))?;
    eventually(|| {
        expect(
            &explain(node, client, request)?,
            "degraded",
            &["8 of 16 probes"],
        )
    })
}

fn the_only_backend_is_ejected(lab: &Lab) -> Result<()> {
    let (node, backend) = (&lab.nodes[0], &lab.nodes[1].pods[0]);
    let service = lab.create(
        Service::cluster_ip()
            .ports(Port::tcp_and_udp(80, 9))
            .backends(&[backend]),
    )?;
    let (client, request) = (&node.pods[0], service.on_cluster_ip(Family::V4.tcp()));
    eventually(|| {
        client.fails(request, Failure::Refused)?;
        ensure_mentions(&node.cli(&["services", &service.name])?, &["ejected="])
    })?;
    backend.serve_port(9)?;
    let told = explain(node, client, request)?;
    expect(
        &told,
        "failing",
        &["was refused", "a probe gets through now"],
    )?;
    ensure_mentions(&told["checks"].to_string(), &["is ejected after reset"])?;
    eventually(|| works(node, client, request))
}

/// Failover hides it from the client.
fn one_backend_is_dead(lab: &Lab) -> Result<()> {
    let (node, [dead, good]) = (&lab.nodes[0], &lab.nodes[1].pods);
    good.serve_port(9)?;
    let service = Service::cluster_ip()
        .ports(Port::tcp_and_udp(80, 9))
        .annotate("scheduler", "rr");
    let service = lab.create(service.backends(&[dead, good]))?;
    let (client, request) = (&node.pods[0], service.on_cluster_ip(Family::V4.tcp()));
    client.tally(request, 2)?;
    let told = node.cli(&[
        "explain",
        &request.to.to_string(),
        &format!("--from={}", client.ip[Family::V4]),
        "--protocol=tcp",
        "--no-probe",
    ])?;
    ensure_mentions(
        &told,
        &[
            "degraded",
            &format!("{}:9 have failed", dead.ip[Family::V4]),
            "was refused",
        ],
    )?;
    let flows = node.cli(&["flows", &service.name])?;
    ensure!(!flows.contains(&dead.ip[Family::V4].to_string()), "{flows}");
    Ok(())
}
