//! Connections that netfilter has masqueraded hold a port of the node's, and no socket shows it.

use std::net::SocketAddr;

use crate::support::*;

matrix!(tc_and_xdp:
    those_from_before_the_start_keep_their_ports(lab().proxies(0)),
    those_just_opened_keep_their_ports(lab().flag("--sync-period=1h")),
    those_that_many_others_have_followed_keep_their_ports(lab().flag("--sync-period=1s").flag("--v=4")),
);

/// Source NAT that ignored the held connections would cut about 14 of them in each family.
const HELD: usize = 300;
const NEW: usize = 3000;

pub fn hold_ports(
    lab: &Lab,
    client: &Host,
    request: impl Fn(Channel) -> Request,
) -> Result<Vec<Held>> {
    let paths = lab.families().map(|family| (client, request(family.tcp())));
    Held::open_all(&paths.collect::<Vec<_>>().repeat(HELD))
}

/// Has the first node pick many ports towards the backend of `held`, which is also the Service's.
pub fn ensure_ports_kept(lab: &Lab, service: &Service, mut held: Vec<Held>) -> Result<()> {
    for family in lab.families() {
        let request = service.on_node(&lab.nodes[0], family.tcp());
        lab.outside.tally(request, NEW)?;
    }
    Held::check_all(&mut held)
}

/// From a pod to another node, masqueraded to random ports as Flannel does it.
fn masqueraded(lab: &Lab) -> Result<(Service, Vec<Held>)> {
    let [node, backend, _] = &lab.nodes;
    node.nft(format!(
        "insert rule inet cni leaving iifname pod0 tcp dport {SERVER_PORT} masquerade fully-random"
    ))?;
    let service = lab.create(Service::node_port().backends(&[backend]))?;
    let held = hold_ports(lab, &node.pods[0], |channel| backend.direct(channel))?;
    Ok((service, held))
}

fn those_from_before_the_start_keep_their_ports(lab: &Lab) -> Result<()> {
    let (service, held) = masqueraded(lab)?;
    start(lab, &[])?;
    ensure_ports_kept(lab, &service, held)
}

fn those_just_opened_keep_their_ports(lab: &Lab) -> Result<()> {
    let (service, held) = masqueraded(lab)?;
    ensure_ports_kept(lab, &service, held)
}

fn those_that_many_others_have_followed_keep_their_ports(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let (service, held) = masqueraded(lab)?;
    let readings = || {
        let log = node.with_proxy(|agent| agent.log())?;
        anyhow::Ok(log.matches("reserved the ports").count())
    };
    // One may have begun before the connections did.
    let enough = readings()? + 2;
    eventually(|| {
        ensure!(readings()? >= enough, "conntrack is not read again");
        Ok(())
    })?;

    // More SYNs than the programs remember.
    for family in lab.families() {
        let discard = SocketAddr::new(lab.outside.ip[family], 9);
        let syns: Result<Vec<_>> = (2000..30_000)
            .map(|port| raw::syn(SocketAddr::new(node.ip[family], port), discard))
            .collect();
        raw::send(node, discard.ip(), syns?)?;
    }
    ensure_ports_kept(lab, &service, held)
}
