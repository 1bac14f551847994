//! `cargo xtask demo`: the agent on the manifests in `examples/`, with real connections.

use std::io::{IsTerminal, stdout};
use std::net::SocketAddr;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use proxy_lab::{Failure, Host, Lab, Proxy, Request, Transport, eventually};

use crate::shell::{become_root, workspace};
use crate::{build, setup};

// As in the manifests.
const WEB: [&str; 2] = ["10.112.0.80:80", "[fd70::80]:80"];
const WEB_NODE_PORT: u16 = 30080;
const CACHE: &str = "10.112.0.63:6379";
const SHOP: &str = "10.112.0.90:80";
const MEDIA: [u8; 4] = [10, 112, 0, 50];
const MEDIA_PORTS: [u16; 3] = [10_000, 14_321, 19_999];

const CONNECTIONS: usize = 300;
const MAP_WRITES: &str = "ebpf_proxy_map_writes_total";

pub fn run() -> Result<()> {
    setup::lab_tools()?;
    let agent = build::agent("dev")?;
    become_root("make network namespaces and load eBPF programs", &agent)?;

    heading("Three nodes and six pods in network namespaces, with an agent on each node");
    Lab::builder().proxy(Proxy::Agent(agent)).run(|lab| {
        install_examples(lab)?;
        show_balancing(lab)?;
        show_both_families(lab)?;
        show_local_preference(lab)?;
        show_split(lab)?;
        show_port_range(lab)?;
        show_failover(lab)?;
        show_removal(lab)
    })?;
    heading("Done. The namespaces are gone, and the programs and maps with them");
    Ok(())
}

fn install_examples(lab: &Lab) -> Result<()> {
    for name in ["web.yaml", "cache.yaml", "shop.yaml", "media.yaml"] {
        install(
            lab,
            name,
            &fs::read_to_string(workspace().join("examples").join(name))?,
        )?;
    }
    lab.settle()?;
    println!("   node1$ proxy-agent services");
    let services = lab.nodes[0].cli(&["services"])?;
    services
        .lines()
        .filter(|line| !line.contains("default/service-"))
        .for_each(|line| println!("   {line}"));
    Ok(())
}

fn show_balancing(lab: &Lab) -> Result<()> {
    heading("A pod's connections to the Service `web` are spread over its backends");
    show_spread(&lab.nodes[0].pods[0], tcp(WEB[0])?)
}

fn show_both_families(lab: &Lab) -> Result<()> {
    heading("It answers in both families, on its ClusterIP and on its NodePort");
    let node = &lab.nodes[0];
    let from_pod = [(&node.pods[0], tcp(WEB[0])?), (&node.pods[0], tcp(WEB[1])?)];
    let from_outside = lab.families().map(|family| {
        (
            &lab.outside,
            Request::new((node.ip[family], WEB_NODE_PORT), Transport::Tcp),
        )
    });
    for (client, request) in from_pod.into_iter().chain(from_outside) {
        let answer = client.answer(request)?;
        let (asked, seen) = (request.to.to_string(), answer.client.ip());
        println!(
            "   {client:<10} → {asked:<24} → {}, which sees {seen}",
            answer.backend
        );
    }
    Ok(())
}

fn show_local_preference(lab: &Lab) -> Result<()> {
    heading(
        "The Service `cache` prefers local backends. node1 has one, so its pods stay on the node",
    );
    show_spread(&lab.nodes[0].pods[0], tcp(CACHE)?)?;
    println!("\n   node3 has none, so its pods use the others");
    show_spread(&lab.nodes[2].pods[0], tcp(CACHE)?)
}

fn show_split(lab: &Lab) -> Result<()> {
    let canary = &lab.nodes[2].pods[1];
    heading(&format!(
        "The Service `shop` splits 90 to 10 between `stable` and `canary`, whose pod is {canary}"
    ));
    show_spread(&lab.nodes[0].pods[0], tcp(SHOP)?)
}

fn show_port_range(lab: &Lab) -> Result<()> {
    heading(
        "The Service `media` has the UDP ports 10000 to 19999. Each leads to the same port of a backend",
    );
    let (client, backend) = (&lab.nodes[0].pods[0], &lab.nodes[1].pods[1]);
    let udp = |port| Request::new((MEDIA, port), Transport::Udp);
    for port in MEDIA_PORTS {
        backend.serve_port(port)?;
        let answer = client.answer(udp(port))?;
        println!(
            "   {client} → {} → {} at {}",
            answer.peer, answer.backend, answer.server
        );
    }
    let beyond = udp(20_000);
    client.fails(beyond, Failure::Refused)?;
    println!("   {client} → {} is refused", beyond.to);
    Ok(())
}

fn show_failover(lab: &Lab) -> Result<()> {
    let (node, crashed) = (&lab.nodes[0], &lab.nodes[1].pods[0]);
    heading(&format!(
        "{crashed} crashes, but is still listed as ready. No connection fails"
    ));
    crashed.nft(
        "table inet crash { chain in { type filter hook input priority 0; meta l4proto tcp reject with tcp reset; }; }",
    )?;
    show_spread(&node.pods[0], tcp(WEB[0])?)?;
    println!(
        "\n   {} of them were sent there first, and on to another backend at once. Then it was ejected",
        node.metric("ebpf_proxy_retries_total")?
    );
    crashed.sh("nft delete table inet crash")?;
    eventually(|| {
        let answer = node.pods[0].answer(tcp(WEB[0])?)?;
        ensure!(answer.backend == crashed.name, "{crashed} is still ejected");
        Ok(())
    })?;
    println!("   It has recovered, and answers again");
    Ok(())
}

fn show_removal(lab: &Lab) -> Result<()> {
    let [node, _, last] = &lab.nodes;
    let (client, leaving, request) = (&node.pods[0], &last.pods[0], tcp(WEB[0])?);
    heading(&format!(
        "{leaving} is removed from `web` while a connection to it is open"
    ));
    let mut open = eventually(|| {
        let mut connection = client.connect(request)?;
        ensure!(
            connection.ask()?.backend == leaving.name,
            "another backend answered"
        );
        Ok(connection)
    })?;

    let writes_before = node.metric(MAP_WRITES)?;
    let manifest = fs::read_to_string(lab.manifests()?.join("web.yaml"))?;
    let names_it = |line: &&str| {
        lab.families()
            .any(|family| line.contains(&format!("\"{}\"", leaving.ip[family])))
    };
    install(
        lab,
        "web.yaml",
        &manifest
            .lines()
            .filter(|line| !names_it(line))
            .collect::<Vec<_>>()
            .join("\n"),
    )?;
    for address in WEB {
        eventually(|| {
            ensure!(
                !client.tally(tcp(address)?, 60)?.contains_key(&leaving.name),
                "{leaving} still gets connections"
            );
            Ok(())
        })?;
    }
    show_spread(client, request)?;
    println!(
        "\n   That took {} map writes on {}, for IPv4 and IPv6 together",
        node.metric(MAP_WRITES)? - writes_before,
        node.name
    );
    println!(
        "   The open connection is still answered by {}",
        open.ask()?.backend
    );
    Ok(())
}

/// Moves the file in whole, so that no agent reads half of it.
fn install(lab: &Lab, name: &str, content: &str) -> Result<()> {
    let draft = lab.directory().join(name);
    fs::write(&draft, content)?;
    Ok(fs::rename(draft, lab.manifests()?.join(name))?)
}

fn tcp(address: &str) -> Result<Request> {
    Ok(Request::new(address.parse::<SocketAddr>()?, Transport::Tcp))
}

fn show_spread(client: &Host, request: Request) -> Result<()> {
    println!(
        "   {CONNECTIONS} connections from {client} to {}",
        request.to
    );
    for (backend, count) in client.tally(request, CONNECTIONS)? {
        println!(
            "     {backend}  {count:>3}  {}",
            "█".repeat(count * 50 / CONNECTIONS)
        );
    }
    Ok(())
}

fn heading(text: &str) {
    if stdout().is_terminal() {
        // Time to read what came before.
        thread::sleep(Duration::from_millis(1500));
        println!("\n\x1b[1m{text}\x1b[0m");
    } else {
        println!("\n{text}");
    }
}
