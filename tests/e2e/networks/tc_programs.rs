//! Other people's TC programs on our devices.

use super::everyone_is_served;
use crate::support::tc::{ACCEPT, DROP, always, attach};
use crate::support::*;

matrix!(once:
    another_program_runs_between_our_hooks(lab().proxies(0)),
    a_data_plane_that_skips_the_stack_is_named(lab().proxies(0)),
);

fn another_program_runs_between_our_hooks(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    for place in ["pod0 ingress", "eth0 ingress"] {
        attach(lab, place, "accept_all", &always(ACCEPT))?;
    }
    start(lab, &[])?;
    everyone_is_served(lab)?;

    // It still has the last word on a packet that we have translated.
    let service = lab.create(Service::cluster_ip().backends(&[&there.pods[0]]))?;
    for place in ["pod1 ingress", "pod1 egress"] {
        let ask = |family: Family| node.pods[1].answer(service.on_cluster_ip(family.udp()));
        lab.families()
            .try_for_each(|family| ask(family).map(drop))?;
        attach(lab, place, "drop_all", &always(DROP))?;
        lab.families().try_for_each(|family| {
            node.pods[1].fails(service.on_cluster_ip(family.udp()), Failure::TimedOut)
        })?;
        node.sh(format!("tc filter delete dev {place}"))?;
    }

    node.stop_proxy(Signal::TERM)?;
    node.cli(&["cleanup"])?;
    ensure_mentions(
        &node.sh("tc filter show dev pod0 ingress")?,
        &["accept_all"],
    )
}

fn a_data_plane_that_skips_the_stack_is_named(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    attach(lab, "pod1 ingress", "cil_from_contai", &always(ACCEPT))?;
    let agent = node.spawn("proxy", &mut node.proxy_command(&Proxy::agent(), &[""; 0]))?;
    eventually(|| ensure_mentions(&agent.log()?, &["pod1", "Cilium"]))
}
