//! Taking over pinned maps whose layout is not this release's.

use std::fs;

use crate::support::*;

matrix!(tc_and_xdp: flows_survive_a_changed_layout);
matrix!(once: an_unknown_layout_is_refused_and_traffic_goes_on);

/// Pins in a map's place a copy whose values have `change` bytes more or fewer at their end.
fn change_layout(node: &Node, name: &str, change: isize) -> Result<()> {
    let pin = node.pin_path.join(name);
    let bpftool = |words: &str| -> Result<Value> {
        Ok(serde_json::from_str(&node.sh(format!(
            "bpftool -j map {words} pinned {}",
            pin.display()
        ))?)?)
    };
    let (info, entries) = (bpftool("show")?, bpftool("dump")?);
    let size = info["bytes_value"].as_u64().context("no value size")? as usize;
    let size = size.strict_add_signed(change);
    fs::rename(&pin, node.pin_path.join(format!("original_{name}")))?;
    let mut script = format!(
        "map create {} type hash key {} value {size} entries {} name {name} flags 1\n",
        pin.display(),
        info["bytes_key"],
        info["max_entries"]
    );
    for entry in entries.as_array().context("no entries")? {
        let bytes = |field: &str| serde_json::from_value::<Vec<String>>(entry[field].clone());
        let (key, mut value) = (bytes("key")?, bytes("value")?);
        value.resize(size, "0".into());
        script += &format!(
            "map update pinned {} key {} value {}\n",
            pin.display(),
            key.join(" "),
            value.join(" ")
        );
    }
    node.sh(format!("bpftool batch file - <<END\n{script}END"))
        .map(drop)
}

fn flows_survive_a_changed_layout(lab: &Lab) -> Result<()> {
    let [node, second, third] = &lab.nodes;
    let mut service = lab.create(Service::node_port().backends(&[&second.pods[0]]))?;
    // A flow's last bytes say that its path is not the usual one, so these flows do without them.
    let paths: Vec<_> = tcp_paths(lab, &service)
        .into_iter()
        .filter(|(client, _)| client.name == node.pods[0].name)
        .collect();
    ensure!(!paths.is_empty());
    let mut held = Held::open_all(&paths)?;
    // A flow that was lost and picked again would now show.
    lab.update(&mut service, |service| service.backends(&[&third.pods[0]]))?;
    node.stop_proxy(Signal::TERM)?;
    for name in ["flows_v4", "flows_v6"] {
        change_layout(node, name, -8)?;
    }
    start(lab, &[])?;
    node.await_log(&["replaced a map", "flows_v6"])?;
    Held::check_all(&mut held)?;
    all_reach(&paths, &[&third.pods[0]])
}

fn an_unknown_layout_is_refused_and_traffic_goes_on(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
    traffic::without_loss(&paths(lab, &service), || {
        node.stop_proxy(Signal::TERM)?;
        change_layout(node, "services", 8)?;
        let complaint = complaint(node, &mut node.proxy_command(&Proxy::agent(), &[""; 0]))?;
        ensure_mentions(&complaint, &["services", "layout"])
    })
}
