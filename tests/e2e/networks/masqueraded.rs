//! Connections that netfilter has masqueraded hold a port of the node's, and no socket shows it.

use crate::support::*;

matrix!(once: those_from_before_the_start_keep_their_ports(lab().proxies(0)));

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
