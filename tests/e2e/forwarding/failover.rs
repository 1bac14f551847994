//! Failover and drain, where the entry node picks and the backend's node translates.

use super::*;
use crate::failover::{await_reset, with_closed};

matrix!(tc_and_xdp:
    a_failing_backend_loses_nothing_and_a_drained_one_is_reset(two()),
    either_node_can_drain_the_client_of_a_direct_connection(two()),
);

fn await_no_connection(backend: &Host) -> Result<()> {
    eventually(|| {
        ensure_eq!(
            backend.sh(format!("ss -Htn state established sport = {SERVER_PORT}"))?,
            ""
        );
        Ok(())
    })
}

fn a_failing_backend_loses_nothing_and_a_drained_one_is_reset(lab: &Lab) -> Result<()> {
    let [entry, other, _] = &lab.nodes;
    let [good, bad] = &other.pods;
    for mode in MODES {
        let mut service = create(lab, balancer(mode, &[good]).annotate("drain-timeout", "0s"))?;
        let in_turn = || balancer(mode, &[good]).annotate("scheduler", "rr");
        let refusing = lab.create(with_closed(in_turn(), [Endpoint::of(bad)]))?;
        let closed = lab.create(with_closed(balancer(mode, &[]), [Endpoint::of(bad)]))?;
        let silent = lab.create(in_turn().backends(&[good, bad]))?;
        bad.nft(format!("table inet fault {{ chain in {{ type filter hook input priority 0; tcp dport {SERVER_PORT} drop; }}; }}"))?;
        for family in lab.families() {
            let retries = entry.metric("ebpf_proxy_retries_total")?;
            for service in [&refusing, &refusing, &silent, &silent] {
                ensure_eq!(
                    sees_client(lab, service.on_balancer(family.tcp()))?.backend,
                    good.name
                );
            }
            ensure!(entry.metric("ebpf_proxy_retries_total")? >= retries + 2.0);
            for channel in [family.tcp(), family.udp()] {
                lab.outside
                    .fails(closed.on_balancer(channel), Failure::Refused)?;
            }
        }
        bad.sh("nft delete table inet fault")?;

        let paths: Vec<_> = lab
            .families()
            .map(|family| (&lab.outside, service.on_balancer(family.tcp())))
            .collect();
        let mut held = Held::open_all(&paths)?;
        (0..40).try_for_each(|_| Held::check_all(&mut held))?;
        lab.update(&mut service, |service| service.backends(&[bad]))?;
        held.iter_mut().try_for_each(await_reset).context(mode)?;
        await_no_connection(good)?;
    }
    Ok(())
}

fn either_node_can_drain_the_client_of_a_direct_connection(lab: &Lab) -> Result<()> {
    let other = &lab.nodes[1];
    let [old, new] = &other.pods;
    for is_behind_firewall in [false, true] {
        let service = balancer("direct", &[old]).annotate("drain-timeout", "0s");
        let service = create(lab, service)?;
        let path = |family: Family| (&lab.outside, service.on_balancer(family.tcp()));
        let mut held = Held::open_all(&Vec::from_iter(lab.families().map(path)))?;
        if is_behind_firewall {
            lab.outside.nft("table inet strict { chain in { type filter hook input priority 0; tcp flags == ack drop; }; }")?;
        }

        other.with_proxy(|agent| agent.signal(Signal::STOP))?;
        lab.write(&service.clone().backends(&[new]))?;
        await_no_connection(old)?;
        if !is_behind_firewall {
            held.iter_mut().try_for_each(await_reset)?;
        }
        other.with_proxy(|agent| agent.signal(Signal::CONT))?;
        if is_behind_firewall {
            held.iter_mut().try_for_each(await_reset)?;
        }
    }
    Ok(())
}
