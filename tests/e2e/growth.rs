//! Tables that start small, and grow under traffic.

use std::net::{SocketAddr, UdpSocket};

use crate::released::released;
use crate::support::*;

matrix!(once:
    tables_grow_and_lose_nothing(lab().flag("--xdp=native")),
    a_table_shrinks_after_a_burst(lab().flag("--conntrack-udp-timeout=5s")),
    an_upgrade_gives_memory_back(lab().proxy(released(1)).flag("--socket-lb=off")),
);

pub fn capacity(node: &Node, map: &str) -> Result<u64> {
    let script = format!(
        "bpftool -j map show pinned {} | jq .max_entries",
        node.pin_path.join(map).display()
    );
    Ok(node.sh(script)?.trim().parse()?)
}

fn tables_grow_and_lose_nothing(lab: &Lab) -> Result<()> {
    let (node, backends) = (&lab.nodes[0], every_kind_of_backend(lab));
    let service = lab.create(Service::node_port().backends(&backends))?;
    let maps = ["flows_v4", "slots_v6", "affinity_v4", "cursors"];
    let capacities = || {
        maps.iter()
            .map(|map| capacity(node, map))
            .collect::<Result<Vec<_>>>()
    };
    ensure_eq!(capacities()?, [65_536, 32_768, 1024, 2048]);

    traffic::without_loss(&paths(lab, &service), || {
        let sticky = Service::cluster_ip()
            .spec(json!({"sessionAffinity": "ClientIP"}))
            .annotate("scheduler", "rr");
        let request = lab
            .create(sticky.backends(&backends[..2]))?
            .on_cluster_ip(Family::V4.udp());
        let chosen = node.pods[1].answer(request)?.backend;
        node.pods[1].enter(|| {
            (2000..20_000).try_for_each(|port| {
                let socket = UdpSocket::bind(("0.0.0.0", port));
                let Ok(socket) = socket else { return Ok(()) };
                socket.set_read_timeout(Some(request.timeout))?;
                socket.connect(request.to)?;
                ensure_eq!(
                    Connection::new(socket.into(), request).ask()?.backend,
                    chosen
                );
                Ok(())
            })
        })?;

        let ports = (1..=140).map(|port| Port::new(&format!("p{port}"), "TCP", port, SERVER_PORT));
        let absent = (0..1000).map(|number| Endpoint::at(address::PODS.host(0x8000 + number)));
        let wide = Service::cluster_ip()
            .families(&[Family::V6])
            .ports(ports.collect());
        let wide = lab.create(wide.endpoints(absent))?;
        let listing = node.cli(&["services", &wide.name, "--output=json"])?;
        ensure_eq!(listing.matches("]:8000").count(), 140_000);
        eventually(|| {
            ensure_eq!(capacities()?, [262_144, 524_288, 65_536, 131_072]);
            Ok(())
        })
    })?;
    for silent in [
        "ebpf_proxy_map_full_total",
        "ebpf_proxy_drops_total{reason=\"flow_table_full\"",
        "ebpf_proxy_drift_repairs_total",
    ] {
        ensure_eq!(node.metric(silent)?, 0.0, "{silent}");
    }
    restart(lab, Signal::TERM, &[])?;
    ensure_eq!(
        capacities()?,
        [262_144, 524_288, 65_536, 131_072],
        "after a restart"
    );
    Ok(())
}

#[test]
fn a_family_that_the_node_lacks_gets_next_to_nothing() -> Result<()> {
    lab().stack(Stack::V4Only).run(|lab| {
        let node = &lab.nodes[0];
        ensure_eq!(
            [capacity(node, "flows_v6")?, capacity(node, "slots_v6")?],
            [1024, 512]
        );
        Ok(())
    })
}

/// Opens 20,000 UDP flows that nobody answers.
pub fn burst(lab: &Lab) -> Result<()> {
    let (client, sink) = (&lab.nodes[0].pods[1], &lab.nodes[2].pods[0]);
    sink.nft(
        "table inet mute { chain in { type filter hook input priority 0; udp dport 9 drop; }; }",
    )?;
    let service = Service::cluster_ip().ports(vec![Port::new("discard", "UDP", 80, 9)]);
    let to = lab
        .create(service.backends(&[sink]))?
        .on_cluster_ip(Family::V4.udp())
        .to;
    let datagram = |port| raw::udp(SocketAddr::new(client.ip[Family::V4], port), to, b"x");
    raw::send(
        client,
        to.ip(),
        (10_000..30_000).map(datagram).collect::<Result<Vec<_>>>()?,
    )
}

pub fn await_capacity(node: &Node, flows: u64) -> Result<()> {
    eventually(|| {
        std::thread::sleep(std::time::Duration::from_millis(400));
        ensure_eq!(capacity(node, "flows_v4")?, flows);
        ensure!(!node.pin_path.join("retired").exists(), "flows still move");
        Ok(())
    })
}

fn a_table_shrinks_after_a_burst(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
    traffic::without_loss(&udp_paths(lab, &service)[..1], || {
        let mut held = Held::open_all(&tcp_paths(lab, &service))?;
        burst(lab)?;
        await_capacity(node, 262_144)?;
        await_capacity(node, 65_536)?;
        Held::check_all(&mut held)
    })
}

fn an_upgrade_gives_memory_back(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
    let mut held = Held::open_all(&tcp_paths(lab, &service))?;
    let capacities =
        || ["flows_v4", "legs_v6", "slots_v4", "services"].map(|map| capacity(node, map).ok());
    ensure_eq!(
        capacities(),
        [262_144, 1_048_576, 1_048_576, 262_144].map(Some)
    );
    node.stop_proxy(Signal::TERM)?;
    node.start_as(&Proxy::agent(), &[])?;
    lab.settle()?;
    ensure_eq!(capacities(), [65_536, 65_536, 32_768, 16_384].map(Some));
    Held::check_all(&mut held)
}
