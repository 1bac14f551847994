//! Rules that go by a packet's priority, in which we have our tags.

use super::soon;
use crate::support::*;

matrix!(each_cni: they_see_the_packets_own);

fn they_see_the_packets_own(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let backends = [&node.pods[1], &there.pods[0]];
    let service = lab.create(Service::node_port().backends(&backends))?;
    let paths = paths(lab, &service);
    let mut held = Held::open_all(&tcp_paths(lab, &service))?;
    let chain = |hook| {
        format!(
            "chain {hook} {{ type filter hook {hook} priority mangle; meta l4proto {{ tcp, udp }} meta priority != none drop; }}\n"
        )
    };
    let chains: String = ["prerouting", "forward", "output"].map(chain).concat();
    node.nft(format!("table inet admin {{ {chains} }}"))?;
    for (client, request) in &paths {
        soon(|| client.answer(request.impatient()))?;
    }
    all_reach(&paths, &backends)?;
    Held::check_all(&mut held)?;

    for family in lab.families() {
        let request = service.on_cluster_ip(family.tcp()).impatient();
        let urgent = node.connect_with(request, |socket| socket.set_priority(6));
        ensure_eq!(urgent.err(), Some(Failure::TimedOut));
    }
    Ok(())
}
