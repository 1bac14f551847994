//! `--loopback-fallback`.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::support::*;

matrix!(once: ipv6_loopback_falls_back_within_its_namespace(lab().flag("--loopback-fallback")));

fn ipv6_loopback_falls_back_within_its_namespace(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let [pod, neighbour] = &node.pods;
    let request = Request::new((Ipv6Addr::LOCALHOST, 9000), Transport::Tcp);
    let count = || node.metric("ebpf_proxy_loopback_fallbacks_total");
    pod.fails(request, Failure::Refused)?;

    pod.serve((Ipv4Addr::LOCALHOST, 9000))?;
    ensure_eq!(pod.answer(request)?.server.ip(), Ipv4Addr::LOCALHOST);
    ensure_eq!(count()?, 1.0);
    neighbour.fails(request, Failure::Refused)?;
    node.fails(request, Failure::Refused)?;
    pod.fails(
        Request {
            transport: Transport::Udp,
            ..request
        },
        Failure::Refused,
    )?;

    pod.serve(request.to)?;
    ensure_eq!(pod.answer(request)?.server, request.to);
    ensure_eq!(count()?, 1.0);

    neighbour.serve((Ipv4Addr::UNSPECIFIED, 9000))?;
    node.stop_proxy(Signal::KILL)?;
    neighbour.answer(request).context("with the agent down")?;
    start(lab, &["--loopback-fallback=false"])?;
    neighbour.fails(request, Failure::Refused)
}
