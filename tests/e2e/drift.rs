//! Repairing what someone else has changed.

use std::fs;

use crate::support::*;

matrix!(once:
    deleted_entries_come_back(lab().flag("--sync-period=1s")),
    its_own_changes_are_no_drift(lab().flag("--sync-period=100ms")),
);
matrix!(tc_and_xdp: removed_attachments_come_back(lab().flag("--sync-period=1s")));

const REPAIRS: &str = "ebpf_proxy_drift_repairs_total";

/// Checks that `damage` is counted as a repair, after which every path works.
fn ensure_repaired(
    lab: &Lab,
    service: &Service,
    damage: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let node = &lab.nodes[0];
    let before = node.metric(REPAIRS)?;
    damage()?;
    eventually(|| {
        ensure!(node.metric(REPAIRS)? > before, "no repair is counted");
        Ok(())
    })?;
    let paths: Vec<_> = paths(lab, service)
        .into_iter()
        .map(|(client, request)| (client, request.impatient()))
        .collect();
    eventually(|| all_reach(&paths, &every_kind_of_backend(lab)))
}

fn deleted_entries_come_back(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
    for map in [
        "frontends_v4",
        "frontends_v6",
        "services",
        "slots_v4",
        "members_v6",
        "addresses_v4",
        "devices",
    ] {
        let pin = node.pin_path.join(map).display().to_string();
        let entries: Vec<Value> =
            serde_json::from_str(&node.sh(format!("bpftool --json map dump pinned {pin}"))?)?;
        ensure!(
            !entries.is_empty() && entries.iter().all(|entry| entry["formatted"].is_object()),
            "{map} has no readable entries"
        );
        let delete = |entry: &Value| {
            format!(
                "bpftool map delete pinned {pin} key {}\n",
                entry["key"].to_string().replace(['[', ']', '"', ','], " ")
            )
        };
        ensure_repaired(lab, &service, || {
            node.sh(entries.iter().map(delete).collect::<String>())
                .map(drop)
        })
        .context(map)?;
    }
    Ok(())
}

fn removed_attachments_come_back(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let service = lab.create(Service::node_port().backends(&every_kind_of_backend(lab)))?;
    let links = node.pin_path.join("links");
    let detach = format!(
        "for link in {}/*; do bpftool link detach pinned $link; done",
        links.display()
    );
    ensure_repaired(lab, &service, || node.sh(detach).map(drop)).context("detached")?;
    ensure_repaired(lab, &service, || {
        // Asleep, so that it adds no pin to a directory that is being removed.
        node.with_proxy(|agent| agent.signal(Signal::STOP))?;
        fs::remove_dir_all(&links)?;
        node.with_proxy(|agent| agent.signal(Signal::CONT))
    })
    .context("unpinned")?;
    node.stop_proxy(Signal::KILL)?;
    all_reach(&paths(lab, &service), &every_kind_of_backend(lab))
}

fn its_own_changes_are_no_drift(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    let backends = every_kind_of_backend(lab);
    let mut service = Service::node_port().annotate("scheduler", "mh");
    for count in [1, 4, 2, 3].repeat(10) {
        lab.update(&mut service, |service| service.backends(&backends[..count]))?;
        node.add_pod()?.sh("ip link delete eth0")?;
    }
    ensure_eq!(node.metric(REPAIRS)?, 0.0);
    Ok(())
}
