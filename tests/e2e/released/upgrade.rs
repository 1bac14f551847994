//! From a released binary to this one and back, under traffic.

use std::env;

use crate::support::*;

matrix!(tc_and_xdp: an_upgrade_and_its_rollback_lose_nothing(lab().proxy(released())));

/// The binary that `LAB_RELEASED` names.
fn released() -> Proxy {
    let path = env::var_os("LAB_RELEASED").expect("`cargo xtask test` sets LAB_RELEASED");
    Proxy::Agent(path.into())
}

/// Which backend each client address has, in each family and protocol.
fn affinities(lab: &Lab, sticky: &Service, clients: &[Addresses]) -> Result<Vec<String>> {
    let mut backends = Vec::new();
    for channel in lab.channels() {
        for client in clients {
            let request = sticky.on_node(&lab.nodes[0], channel);
            let answer = lab
                .outside
                .answer(request.source((client[channel.family], 0)))?;
            backends.push(answer.backend);
        }
    }
    Ok(backends)
}

fn an_upgrade_and_its_rollback_lose_nothing(lab: &Lab) -> Result<()> {
    let (node, backends) = (&lab.nodes[0], every_kind_of_backend(lab));
    let service = lab.create(Service::node_port().backends(&backends))?;
    let sticky = Service::node_port().spec(json!({"sessionAffinity": "ClientIP"}));
    let sticky = lab.create(sticky.backends(&backends))?;
    let clients = many_clients(lab, 8)?;
    let chosen = affinities(lab, &sticky, &clients)?;
    let paths = paths(lab, &service);
    // Enough for each path to have flows to each kind of backend.
    let mut held = Held::open_all(&paths.repeat(12))?;

    for (step, proxy) in [("upgrade", Proxy::agent()), ("rollback", released())] {
        traffic::without_loss(&paths, || {
            node.stop_proxy(Signal::TERM)?;
            node.start_as(&proxy, &[])?;
            node.await_proxy()?;
            lab.settle()
        })
        .context(step)?;
        Held::check_all(&mut held).context(step)?;
        ensure_eq!(
            affinities(lab, &sticky, &clients)?,
            chosen,
            "after the {step}"
        );
        all_reach(&paths, &backends).context(step)?;
        held.extend(Held::open_all(&paths.repeat(4))?);
    }
    Ok(())
}
