//! Learning the other nodes' addresses.

use std::net::Ipv4Addr;

use super::*;

matrix!(once: five_thousand_nodes_are_followed(cluster().proxies(2)));

fn five_thousand_nodes_are_followed(lab: &Lab) -> Result<()> {
    const NODES: u32 = 5_000;
    let ([entry, other, _], api) = (&lab.nodes, lab.api()?);
    let (first, pin) = (Ipv4Addr::new(198, 18, 0, 1), entry.pin_path.display());
    for number in 0..NODES {
        let address = Ipv4Addr::from_bits(first.to_bits() + number);
        let node = json!({
            "metadata": {"name": format!("idle{number}")},
            "status": {"addresses": [{"type": "InternalIP", "address": address}]},
        });
        api.request("POST", "/api/v1/nodes", &node)?;
    }
    let await_known = |count: u32| {
        eventually(|| {
            let known = entry.sh(format!(
                "bpftool map dump pinned {pin}/nodes_v4 | jq length"
            ))?;
            ensure_eq!(known.trim().parse::<u32>()?, count);
            Ok(())
        })
    };
    let service = create(lab, balancer("tunnel", &[&other.pods[0]]))?;
    await_known(NODES + 2)?;
    api.request("DELETE", "/api/v1/nodes/idle7", &Value::Null)?;
    await_known(NODES + 1)?;
    sees_client(lab, service.on_balancer(Family::V4.tcp())).map(drop)
}
