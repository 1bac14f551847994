//! Nothing is lost when the agent stops, starts or is upgraded.

use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::support::traffic::without_loss;
use crate::support::*;

matrix!(everywhere: stopping_and_starting_loses_nothing);
matrix!(tc_and_xdp: a_kill_during_the_start_loses_nothing(lab().flag("--max-flows=20000")), flows_survive_a_resize(lab().flag("--max-flows=20000")), endpoint_churn_loses_nothing);
matrix!(once:
    a_resize_leaves_each_nat_entry_counted_once(lab().flag("--max-flows=20000")),
    changes_made_meanwhile_are_applied,
    a_backend_made_meanwhile_gets_no_connection_before_its_programs,
    a_start_during_an_api_outage_loses_nothing(cluster()),
    nothing_is_removed_before_every_first_list_is_complete(cluster()),
    a_second_agent_is_refused,
    a_newer_pin_format_is_refused,
);

fn busy_service(lab: &Lab) -> Result<Service> {
    lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))
}

fn stopping_and_starting_loses_nothing(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = busy_service(lab)?;
    without_loss(&paths(lab, &service), || {
        ensure!(
            node.stop_proxy(Signal::TERM)?.success(),
            "SIGTERM is no failure"
        );
        all_reach(&tcp_paths(lab, &service), &every_kind_of_backend(lab))?;
        start(lab, &[])?;
        restart(lab, Signal::KILL, &[])
    })
}

fn a_kill_during_the_start_loses_nothing(lab: &Lab) -> Result<()> {
    const KILLS: u32 = 10;
    let node = &lab.nodes[0];
    let mut service = busy_service(lab)?;
    without_loss(&paths(lab, &service), || {
        let begun = Instant::now();
        restart(lab, Signal::KILL, &[])?;
        let whole_start = begun.elapsed();
        // Spread over a start, more thickly at its end, where it has a resize and a change to make.
        for kill in 1..=KILLS {
            node.stop_proxy(Signal::KILL)?;
            lab.update(&mut service, |service| {
                service.annotate("scheduler", ["mh", "lc"][kill as usize % 2])
            })?;
            node.start_proxy(&[&format!("--max-flows={}", 30_000 + kill)])?;
            thread::sleep(whole_start.mul_f64((f64::from(kill) / f64::from(KILLS)).sqrt()));
        }
        restart(lab, Signal::KILL, &[])
    })
}

fn flows_survive_a_resize(lab: &Lab) -> Result<()> {
    let service = busy_service(lab)?;
    without_loss(&paths(lab, &service), || {
        restart(
            lab,
            Signal::TERM,
            &[
                "--max-flows=40000",
                "--max-services=100",
                "--max-endpoints=1000",
            ],
        )?;
        restart(lab, Signal::TERM, &["--max-flows=10000"])
    })
}

/// A count that stayed behind would cost other traffic its early exit.
fn a_resize_leaves_each_nat_entry_counted_once(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let _held = Held::open_all(&paths(lab, &busy_service(lab)?))?;
    restart(lab, Signal::TERM, &["--max-flows=40000"])?;
    let query = |map: &str, filter: &str| -> Result<u64> {
        let pin = node.pin_path.join(map);
        let script = format!("bpftool map dump pinned {} | jq '{filter}'", pin.display());
        Ok(node.sh(script)?.trim().parse()?)
    };
    eventually(|| {
        let tables = ["flows_v4", "flows_v6", "legs_v4", "legs_v6"];
        let entries = tables
            .iter()
            .map(|table| query(table, "length"))
            .sum::<Result<u64>>()?;
        let count = |map| query(map, "map(.value[] % 16777216) | add");
        let counted = count("entry_counts_v4")? + count("entry_counts_v6")?;
        ensure!(
            entries > 0 && counted == entries,
            "{counted} for {entries} entries"
        );
        Ok(())
    })
}

fn endpoint_churn_loses_nothing(lab: &Lab) -> Result<()> {
    let mut backends = every_kind_of_backend(lab).to_vec();
    let mut service = busy_service(lab)?;
    let mut rng = fastrand::Rng::with_seed(1);
    without_loss(&tcp_paths(lab, &service), || {
        for _ in 0..200 {
            rng.shuffle(&mut backends);
            lab.update(&mut service, |service| {
                service.backends(&backends[..rng.usize(1..=4)])
            })?;
        }
        Ok(())
    })
}

fn changes_made_meanwhile_are_applied(lab: &Lab) -> Result<()> {
    let [node, second, third] = &lab.nodes;
    let mut moved = lab.create(Service::node_port().backends(&[&second.pods[0]]))?;
    let deleted = lab.create(Service::cluster_ip().backends(&[&second.pods[0]]))?;
    let mut udp = Held::open_all(&udp_paths(lab, &moved))?;
    node.stop_proxy(Signal::KILL)?;
    lab.update(&mut moved, |service| service.backends(&[&third.pods[0]]))?;
    lab.delete(&deleted)?;
    start(lab, &[])?;
    all_reach(&paths(lab, &moved), &[&third.pods[0]])?;
    for held in &mut udp {
        ensure_eq!(held.ask()?.backend, third.pods[0].name);
    }
    lab.channels().try_for_each(|channel| {
        node.pods[0].fails(deleted.on_cluster_ip(channel), Failure::Unreachable)
    })
}

fn a_backend_made_meanwhile_gets_no_connection_before_its_programs(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    let mut service = lab.create(Service::node_port().backends(&[&there.pods[0]]))?;
    node.stop_proxy(Signal::KILL)?;
    // Devices get their programs in order, so these hold the pod's up.
    node.sh("for n in $(seq 100); do ip link add near$n type veth peer name far$n; done")?;
    let pod = node.add_pod()?;
    for channel in lab.channels() {
        eventually(|| node.answer(pod.direct(channel).impatient()))?;
    }
    lab.update(&mut service, |service| service.backends(&[&pod]))?;

    node.start_proxy(&[])?;
    let request = service.on_node(node, Family::V4.tcp());
    let deadline = Instant::now() + PATIENCE;
    let mut first = loop {
        let held = Held::open(&lab.outside, request)?;
        if held.first.backend == pod.name {
            break held;
        }
        ensure!(Instant::now() < deadline, "{pod} gets no connection");
        thread::sleep(Duration::from_millis(2));
    };
    node.await_proxy()?;
    lab.settle()?;
    first.check()
}

fn await_servers(node: &Node) -> Result<()> {
    eventually(|| node.get((node.ip[Family::V4], 10256), "/livez")).map(drop)
}

fn a_start_during_an_api_outage_loses_nothing(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = busy_service(lab)?;
    without_loss(&paths(lab, &service), || {
        lab.api()?.stop();
        node.stop_proxy(Signal::TERM)?;
        node.start_proxy(&[])?;
        await_servers(node)?;
        lab.api()?.start()?;
        lab.settle()
    })
}

/// The list of EndpointSlices is held up by withholding the right to make it.
fn nothing_is_removed_before_every_first_list_is_complete(lab: &Lab) -> Result<()> {
    let (node, api) = (&lab.nodes[0], lab.api()?);
    let rbac = |kind: &str, mut object: Value| {
        merge(
            &mut object,
            &json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": {"name": "agent"}}),
        );
        lab.apply(&object)
    };
    let allow = |resources: &[&str]| {
        rbac(
            "ClusterRole",
            json!({"rules": [{"apiGroups": ["*"], "resources": resources, "verbs": ["list", "watch"]}]}),
        )
    };
    allow(&["services", "nodes"])?;
    rbac(
        "ClusterRoleBinding",
        json!({"roleRef": {"kind": "ClusterRole", "name": "agent"}, "subjects": [{"kind": "User", "name": "agent"}]}),
    )?;
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(api.kubeconfig())?)?;
    kubeconfig["users"][0]["user"]["as"] = json!("agent");
    let path = lab.directory().join("limited-kubeconfig");
    fs::write(&path, kubeconfig.to_string())?;

    let service = busy_service(lab)?;
    without_loss(&paths(lab, &service), || {
        node.stop_proxy(Signal::TERM)?;
        node.start_proxy(&[&format!("--kubeconfig={}", path.display())])?;
        node.await_log(&["endpointslices", "forbidden"])?;
        await_servers(node)?;
        thread::sleep(Duration::from_secs(1));
        ensure_eq!(
            node.get((node.ip[Family::V4], 10256), "/healthz")?.status,
            503
        );
        allow(&["services", "nodes", "endpointslices"])?;
        lab.settle()
    })
}

fn a_second_agent_is_refused(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let other_pins = format!("--pin-path={}", node.pin_path.join("other").display());
    without_loss(&paths(lab, &busy_service(lab)?), || {
        for flags in [
            vec![],
            vec![
                other_pins.as_str(),
                "--healthz-bind-address=127.0.0.1:1",
                "--metrics-bind-address=127.0.0.1:2",
            ],
        ] {
            ensure_mentions(
                &complaint(node, &mut node.proxy_command(&Proxy::agent(), &flags))?,
                &["another proxy-agent"],
            )?;
        }
        ensure_mentions(
            &complaint(node, &mut node.cli_command(&["cleanup"]))?,
            &["another proxy-agent"],
        )?;
        lab.settle()
    })
}

fn a_newer_pin_format_is_refused(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    without_loss(&paths(lab, &busy_service(lab)?), || {
        node.stop_proxy(Signal::TERM)?;
        let format = node.pin_path.join("format");
        fs::remove_file(&format)?;
        symlink("999", format)?;
        ensure_mentions(
            &complaint(node, &mut node.proxy_command(&Proxy::agent(), &[""; 0]))?,
            &["format 999"],
        )
    })
}
