//! Which hook handles which packets.

use crate::support::*;

matrix!(each_cni: outside_traffic_for_other_nodes_stays_in_xdp(lab().flag("--xdp=native")));
matrix!(once:
    generic_mode_forwards_too(lab().flag("--xdp=generic")),
    forwarded_traffic_never_enters_the_stack(lab().flag("--xdp=native")),
    without_xdp_both_tc_hooks_count,
    flows_survive_turning_xdp_on_and_off,
);

const EXCHANGES: u32 = 50;
/// XDP leaves a packet to TC if its checksum looks unfinished, as one in 65,535 does by chance.
/// More than this many in one count come less than once in 10^12 counts.
const LEFT_TO_TC: u32 = 3;

/// The packets that XDP, TC ingress and TC egress each count for [`EXCHANGES`] requests and answers.
fn count_packets(lab: &Lab, backend: &Host, channel: Channel) -> Result<[u32; 3]> {
    let node = &lab.nodes[0];
    let read = || -> Result<Vec<f64>> {
        let hooks = ["xdp", "tc_ingress", "tc_egress"];
        hooks
            .iter()
            .map(|hook| node.metric(&format!("ebpf_proxy_packets_total{{hook=\"{hook}\"")))
            .collect()
    };
    let service = lab.create(Service::node_port().backends(&[backend]))?;
    let mut held = Held::open(&lab.outside, service.on_node(node, channel))?;
    let before = read()?;
    (0..EXCHANGES).try_for_each(|_| held.check())?;
    let after = read()?;
    held.reset()?;
    Ok([0, 1, 2].map(|hook| (after[hook] - before[hook]) as u32))
}

fn ensure_in_xdp(lab: &Lab, backend: &Host) -> Result<()> {
    for channel in lab.channels() {
        let [xdp, ingress, egress] = count_packets(lab, backend, channel)?;
        ensure!(
            xdp + ingress >= 2 * EXCHANGES && ingress <= LEFT_TO_TC && egress == 0,
            "{channel:?} to {backend}: XDP {xdp}, TC {ingress} and {egress}"
        );
    }
    Ok(())
}

fn ensure_in_tc(lab: &Lab, backend: &Host) -> Result<()> {
    for channel in lab.channels() {
        let [xdp, ingress, egress] = count_packets(lab, backend, channel)?;
        ensure!(
            xdp == 0 && ingress.min(egress) >= EXCHANGES,
            "{channel:?} to {backend}: XDP {xdp}, TC {ingress} and {egress}"
        );
    }
    Ok(())
}

fn outside_traffic_for_other_nodes_stays_in_xdp(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    ensure_in_xdp(lab, there)?;
    ensure_in_tc(lab, &here.pods[0])?;
    // Only the stack can put a packet into the overlay.
    if lab.cni() == Cni::Vxlan {
        ensure_in_tc(lab, &there.pods[0])
    } else {
        ensure_in_xdp(lab, &there.pods[0])
    }
}

fn generic_mode_forwards_too(lab: &Lab) -> Result<()> {
    ensure_in_xdp(lab, &lab.nodes[1].pods[0])
}

fn without_xdp_both_tc_hooks_count(lab: &Lab) -> Result<()> {
    ensure_in_tc(lab, &lab.nodes[1].pods[0])
}

fn forwarded_traffic_never_enters_the_stack(lab: &Lab) -> Result<()> {
    let [here, there, _] = &lab.nodes;
    let service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    here.nft(r#"table inet wall { chain arriving { type filter hook prerouting priority raw; iifname "eth0" meta l4proto { tcp, udp } drop; }; }"#)?;
    lab.channels().try_for_each(|channel| {
        lab.outside
            .reaches(service.on_node(here, channel), &[&there.pods[0]])
    })
}

fn flows_survive_turning_xdp_on_and_off(lab: &Lab) -> Result<()> {
    let service = lab.create(Service::node_port().backends(&[&lab.nodes[1].pods[0]]))?;
    let mut held = Held::open_all(&paths(lab, &service))?;
    for flag in ["--xdp=native", "--xdp=generic", "--xdp=off"] {
        restart(lab, Signal::TERM, &[flag])?;
        Held::check_all(&mut held).context(flag)?;
        held.extend(Held::open_all(&paths(lab, &service))?);
    }
    ensure_in_tc(lab, &lab.nodes[1].pods[0])
}
