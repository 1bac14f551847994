//! From each released binary to this one, under traffic.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};
use std::{env, fs};

use crate::schedulers::weight;
use crate::support::*;

matrix!(once:
    from_format_1(on_release(1)),
    from_format_2(on_release(2)),
    a_closed_connection_gives_its_port_back(on_release(1)),
    a_backends_reset_is_seen(on_release(1)),
    a_pod_with_no_programs_shares_its_ports_with_the_node(on_release(1).flag("--socket-lb=off")),
    udp_keeps_the_port_that_the_cni_has_masqueraded_it_to(on_release(1)),
    pinned_weights_hold(cluster().proxy(released(2)).proxies(1)),
);

#[test]
fn with_xdp_and_no_socket_hooks() -> Result<()> {
    [1, 2].into_iter().try_for_each(|format| {
        let lab = on_release(format)
            .flag("--xdp=native")
            .flag("--socket-lb=off");
        lab.run(|lab| {
            an_upgrade_loses_nothing_and_going_back_is_refused(lab, &released(format), false)
        })
        .with_context(|| format!("from format {format}"))
    })
}

#[test]
fn from_the_middle_of_a_releases_own_move() -> Result<()> {
    [1, 2].into_iter().try_for_each(|format| {
        let builder = on_release(format).proxies(0).flag("--socket-lb=off");
        builder
            .run(|lab| after_a_kill_in_a_move(lab, &released(format)))
            .with_context(|| format!("from format {format}"))
    })
}

fn after_a_kill_in_a_move(lab: &Lab, released: &Proxy) -> Result<()> {
    let node = &lab.nodes[0];
    let mut size = 1000;
    let mut start_larger = || {
        size += 1;
        node.start_as(released, &[&format!("--max-flows={size}")])
    };
    start_larger()?;
    node.await_proxy()?;
    let service = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
    let (paths, mut held) = (tcp_paths(lab, &service), Vec::new());
    let pin = || Ok::<_, std::io::Error>(fs::metadata(node.pin_path.join("adopt_flow"))?.ino());
    eventually(|| {
        held.extend(Held::open_all(&paths)?);
        node.stop_proxy(Signal::TERM)?;
        let before = pin()?;
        start_larger()?;
        // The release pins that just before its programs switch to the new table.
        let deadline = Instant::now() + Duration::from_secs(60);
        while pin()? == before && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        node.stop_proxy(Signal::KILL)?;
        if node.pin_path.join("retired").exists() {
            return Ok(());
        }
        start_larger()?;
        node.await_proxy()?;
        anyhow::bail!("its move was over")
    })?;
    node.start_as(&Proxy::agent(), &[])?;
    node.await_proxy()?;
    Held::check_all(&mut held)?;
    ensure_only_todays_paths(node)
}

/// On a slow machine an idle UDP flow would not last as long as the test.
fn on_release(format: u32) -> Builder {
    lab()
        .proxy(released(format))
        .flag("--conntrack-udp-timeout=10m")
        .flag("--conntrack-udp-timeout-stream=10m")
}

fn from_format_1(lab: &Lab) -> Result<()> {
    an_upgrade_loses_nothing_and_going_back_is_refused(lab, &released(1), true)
}

fn from_format_2(lab: &Lab) -> Result<()> {
    an_upgrade_loses_nothing_and_going_back_is_refused(lab, &released(2), true)
}

/// The release whose pins have this format.
pub fn released(format: u32) -> Proxy {
    let variable = format!("LAB_RELEASED_FORMAT_{format}");
    let path =
        env::var_os(&variable).unwrap_or_else(|| panic!("`cargo xtask test` sets {variable}"));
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

/// The releases' socket hooks connected a socket to its backend, which shows once they are gone.
fn check_hooked(held: &mut Held) -> Result<()> {
    let (answer, first) = (held.ask()?, &held.first);
    ensure!(
        [first.peer, first.server].contains(&answer.peer),
        "{answer:?} after {first:?}"
    );
    ensure_eq!(
        Answer {
            peer: first.peer,
            ..answer
        },
        *first
    );
    Ok(())
}

/// Format 1 does not know which number that must have.
fn a_backends_reset_is_seen(lab: &Lab) -> Result<()> {
    let (node, backend) = (&lab.nodes[0], &lab.nodes[1].pods[0]);
    let service = lab.create(Service::cluster_ip().backends(&[backend]))?;
    let _held = Held::open(&node.pods[0], service.on_cluster_ip(Family::V4.tcp()))?;
    node.stop_proxy(Signal::TERM)?;
    node.start_as(&Proxy::agent(), &[])?;
    node.await_proxy()?;
    let (agent, pins) = (agent_path(), &node.pin_path);
    let flows = || {
        node.sh(format!(
            "{} flows --pin-path={}",
            agent.display(),
            pins.display()
        ))
    };
    ensure_mentions(&flows()?, &["established"])?;
    backend.sh(format!(
        "ss --kill -t state established sport = {SERVER_PORT}"
    ))?;
    eventually(|| ensure_mentions(&flows()?, &["reset"]))
}

/// The CNI masquerades it to the node's address before format 1 sees it.
fn a_pod_with_no_programs_shares_its_ports_with_the_node(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let services = [node, &lab.nodes[1].pods[0]]
        .map(|backend| lab.create(Service::node_port().backends(&[backend])));
    node.stop_proxy(Signal::TERM)?;
    let (pod, mut held, mut ports) = (node.add_pod()?, Vec::new(), 40_000..);
    for service in services {
        let service = service?;
        for channel in lab.channels() {
            let by_pod = service.on_cluster_ip(channel);
            eventually(|| pod.answer(by_pod.impatient()))?;
            for by_node in [by_pod, service.on_node(node, channel)] {
                let both = [(&pod, by_pod), (&node.host, by_node)];
                for (order, port) in [both, [both[1], both[0]]].into_iter().zip(&mut ports) {
                    let from = |client: &Host| (client.ip[channel.family], port);
                    held.extend(Held::open_all(
                        &order.map(|(client, it)| (client, it.source(from(client)))),
                    )?);
                }
            }
        }
    }
    node.start_as(&Proxy::agent(), &[])?;
    node.await_proxy()?;
    Held::check_all(&mut held)
}

/// Alone, since a TCP connection that waits for the switch would hold the datagrams up.
fn udp_keeps_the_port_that_the_cni_has_masqueraded_it_to(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = lab.create(Service::node_port().backends(&[&lab.nodes[1]]))?;
    node.stop_proxy(Signal::TERM)?;
    traffic::without_loss(&through_tc(lab, udp_paths(lab, &service)), || {
        node.start_as(&Proxy::agent(), &[])?;
        node.await_proxy()
    })
}

/// The releases kept running sums, which the programs read until the first sync has rewritten them.
fn pinned_weights_hold(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let mut service = Service::cluster_ip().annotate("scheduler", "wrr");
    for (share, pod) in (1..).zip(lab.nodes[1..].iter().flat_map(|it| &it.pods)) {
        service = service.slice(&pod.name, [Endpoint::of(pod)], weight(share));
    }
    let request = lab.create(service)?.on_cluster_ip(Family::V4.tcp());
    let has_shares = || {
        let shares = Vec::from_iter(node.pods[0].tally(request, 20)?.into_values());
        ensure_eq!(shares, [2, 4, 6, 8]);
        Ok(())
    };
    node.stop_proxy(Signal::TERM)?;
    lab.api()?.signal(Signal::STOP)?;
    node.start_as(&Proxy::agent(), &[])?;
    node.await_log(&["replaced a map", "flows_v4"])?;
    eventually(|| node.sh(format!("test ! -e {}/retired", node.pin_path.display())))?;
    has_shares()?;
    lab.api()?.signal(Signal::CONT)?;
    lab.settle()?;
    has_shares()
}

/// A flow on any other would never see its end.
fn ensure_only_todays_paths(node: &Node) -> Result<()> {
    let others = node.sh(format!(
        "for map in flows_v4 flows_v6; do
            bpftool map dump pinned {}/$map | jq -c '.[] | select(.value.path | IN(\"Stack\", \"Netfilter\") | not) | .key'
        done",
        node.pin_path.display()
    ))?;
    ensure_eq!(others, "");
    Ok(())
}

/// Conntrack does not know which ports format 1's SNAT has taken.
fn a_closed_connection_gives_its_port_back(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = lab.create(Service::node_port().backends(&[&lab.nodes[1].pods[0]]))?;
    let paths = lab
        .families()
        .map(|family| (&lab.outside, service.on_node(node, family.tcp())));
    let mut held = Held::open_all(&Vec::from_iter(paths))?;
    let masqueraded = held.iter().map(|it| &it.first);
    let entries = (1..).zip(masqueraded).map(|(port, Answer { client, server, .. })| {
        format!(
            "conntrack -I -p tcp -s {0} -d {0} --sport {port} --dport 1 -r {1} -q {0} --reply-port-src {2} \
                --reply-port-dst {3} --state TIME_WAIT -u SEEN_REPLY -t 600 ",
            client.ip(), server.ip(), server.port(), client.port()
        )
    });
    node.sh(Vec::from_iter(entries).join("\n"))?;
    node.stop_proxy(Signal::TERM)?;
    node.start_as(&Proxy::agent(), &[])?;
    node.await_proxy()?;
    Held::check_all(&mut held)
}

fn an_upgrade_loses_nothing_and_going_back_is_refused(
    lab: &Lab,
    released: &Proxy,
    has_socket_hooks: bool,
) -> Result<()> {
    let (node, backends) = (&lab.nodes[0], every_kind_of_backend(lab));
    let service = lab.create(Service::node_port().backends(&backends))?;
    let sticky = Service::node_port().spec(json!({"sessionAffinity": "ClientIP"}));
    let sticky = lab.create(sticky.backends(&backends))?;
    let clients = many_clients(lab, 8)?;
    let chosen = affinities(lab, &sticky, &clients)?;
    let paths = paths(lab, &service);
    let (hooked, translated): (Vec<_>, Vec<_>) = (paths.iter().copied())
        .partition(|(client, _)| has_socket_hooks && client.name == node.name);
    // Enough for each path to have flows to each kind of backend.
    let mut held = Held::open_all(&translated.repeat(12))?;
    let mut hooked_held = Held::open_all(&hooked.repeat(4))?;

    node.stop_proxy(Signal::TERM)?;
    // Its veth has no programs until the upgrade.
    let pod = node.add_pod()?;
    for request in lab.channels().map(|channel| service.on_cluster_ip(channel)) {
        eventually(|| pod.answer(request.impatient()))?;
        held.extend(Held::open_many(&pod, request, 12)?);
    }

    let upgrade = || {
        node.start_as(&Proxy::agent(), &[])?;
        node.await_proxy()?;
        lab.settle()
    };
    let go_back = || {
        node.stop_proxy(Signal::TERM)?;
        ensure_mentions(
            &complaint(node, &mut node.proxy_command(released, &[""; 0]))?,
            &["pin format 3", "left running"],
        )
    };
    for (step, change) in [
        ("upgrade", &upgrade as &dyn Fn() -> _),
        ("refusal", &go_back),
    ] {
        let round = || {
            for &(client, request) in &hooked {
                client
                    .ask(request)
                    .with_context(|| format!("{client} to {request}"))?;
            }
            hooked_held.iter_mut().try_for_each(check_hooked)
        };
        traffic::repeating(round, || traffic::without_loss(&translated, change)).context(step)?;
        Held::check_all(&mut held).context(step)?;
        ensure_eq!(
            affinities(lab, &sticky, &clients)?,
            chosen,
            "after the {step}"
        );
        all_reach(&paths, &backends).context(step)?;
        held.extend(Held::open_all(&paths.repeat(4))?);
    }
    ensure_only_todays_paths(node)?;
    // The node may want a port that the release's SNAT has taken.
    for first in held
        .iter()
        .map(|held| held.first.clone())
        .collect::<Vec<_>>()
    {
        if first.client.ip() == node.ip[Family::of(first.client.ip())]
            && first.server.ip() != first.client.ip()
        {
            let again = Request::new(first.server, Transport::Udp).source(first.client);
            // Where the node's own socket has the port, that cannot be tried.
            ensure!(
                matches!(node.ask(again), Ok(_) | Err(Failure::Other(_))),
                "{again} fails"
            );
        }
    }
    Held::check_all(&mut held)
}
