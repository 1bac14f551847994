//! Reading the firewall, but for the well-known rules that need no frontend to move.

use std::io;
use std::path::Path;

use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use proxy_common::Family;

use crate::netfilter::firewall::{Firewall, Part, Table};
use crate::netfilter::nftables;
use crate::rules::{self, services};
use crate::takeover::chains::is_leftover;

/// AWS's VPC CNI marks the connections to the node's address, so that their replies leave by the
/// device that they came in on. Our programs see to that, unless `--reply-by-routes` is set.
const AWS_PRIMARY_DEVICE: &str = "AWS, primary ENI";

pub fn others_rules(pin_path: &Path, replies_follow_routes: bool) -> io::Result<Firewall> {
    let own = nftables::table_handle(Inet, rules::TABLE)?;
    let is_new = |table: &Table| match table.handle {
        Some(handle) => own.is_some_and(|own| handle > own),
        None => Family::ALL
            .into_iter()
            .any(|it| table.sees(it) && services::has_started_without_legacy(pin_path, it)),
    };
    Ok(Firewall::read_rules(is_left_out)?
        .with_dnat_at(services::SERVICES.name, is_new)
        .without_rules(|comment| comment == AWS_PRIMARY_DEVICE && !replies_follow_routes))
}

/// Our own rules and kube-proxy's do the DNAT, and are no judges of it.
fn is_left_out(part: Part) -> bool {
    match part {
        Part::Table(name) => name == "kube-proxy" || name.starts_with("ebpf-proxy"),
        Part::Chain(name) => {
            is_leftover(name)
                || name.starts_with("EBPF-PROXY-")
                // The kubelet asks for DNAT only of packets to 127.0.0.0/8, where no endpoint is.
                || name == "KUBE-FIREWALL"
                // Calico asks for it there only of the node's own connections, which always have
                // it. Forwarded ones have returned by a mark that its `FORWARD` chain sets.
                || name.ends_with("cali-POSTROUTING")
        }
    }
}
