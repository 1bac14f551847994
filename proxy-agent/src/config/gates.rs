//! `--feature-gates`. Of the hundreds that kube-proxy knows, a few change what it does to a Service.

use anyhow::Result;

use super::note::Note;
use super::parse;
use super::table::{FEATURE_GATES, NODE_PORT_ADDRESSES};
use super::values::Values;
use crate::model::FeatureGates;
use crate::model::address::parse_cidr;

const EXTERNAL_IPS: &str = "AllowServiceExternalIPs";
const NODE_HINTS: &str = "PreferSameTrafficDistribution";
const LOCALHOST_NODE_PORTS: &str = "KubeProxyNFTablesLocalhostNodePorts";
const ALL_ALPHA: &str = "AllAlpha";

/// Names the other gates in `notes`.
pub fn resolve(values: &Values, notes: &mut Vec<Note>) -> Result<FeatureGates> {
    let known = [EXTERNAL_IPS, NODE_HINTS, LOCALHOST_NODE_PORTS, ALL_ALPHA];
    let others: Vec<_> = pairs(values.text(&FEATURE_GATES))
        .filter(|(name, _)| !known.iter().any(|known| known.eq_ignore_ascii_case(name)))
        .map(|(name, _)| name.escape_debug().to_string())
        .collect();
    if !others.is_empty() {
        let origin = values.origin(&FEATURE_GATES);
        notes.push(Note::NoMeaning(format!("{origin}: {}", others.join(", "))));
    }
    Ok(FeatureGates {
        allow_service_external_ips: gate(values, EXTERNAL_IPS)?.unwrap_or(true),
        prefer_same_traffic_distribution: gate(values, NODE_HINTS)?.unwrap_or(true),
    })
}

/// In nftables mode it takes the gate, and a list that names loopback: `all` is not enough.
pub fn nftables_localhost_node_ports(values: &Values) -> Result<bool> {
    let is_on = gate(values, LOCALHOST_NODE_PORTS)?.or(gate(values, ALL_ALPHA)?);
    let names_loopback = parse::list(values.text(&NODE_PORT_ADDRESSES)).any(|entry| {
        entry.eq_ignore_ascii_case("localhost")
            || parse_cidr(entry).is_some_and(|range| range.addr().is_loopback())
    });
    Ok(is_on == Some(true) && names_loopback)
}

/// Each gate's name, with the text of its value.
pub fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let split = parse::list(text).map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    split.map(|(name, value)| (name.trim(), value.trim()))
}

fn gate(values: &Values, name: &str) -> Result<Option<bool>> {
    values.parse(&FEATURE_GATES, |text| {
        let given = pairs(text).filter(|(other, _)| other.eq_ignore_ascii_case(name));
        let value = given.last().map(|(_, value)| parse::switch(value));
        value
            .transpose()
            .map_err(|allowed| format!("is not valid: {name} {allowed}"))
    })
}
