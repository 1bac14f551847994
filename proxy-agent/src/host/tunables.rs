//! Reading the sysctls and counters that decide whether the stack forwards a packet.

use std::fs;

use proxy_common::Family;

use super::proc_net;

fn read(path: &str) -> Option<i64> {
    let text = fs::read_to_string(format!("/proc/sys/net/{path}")).ok()?;
    text.trim().parse().ok()
}

/// Whether what arrives on a device may be forwarded.
pub fn forwards(family: Family, device: &str) -> bool {
    let is_on = |path: &str| read(path).is_some_and(|value| value != 0);
    match family {
        Family::V4 => is_on(&format!("ipv4/conf/{device}/forwarding")),
        Family::V6 => {
            is_on("ipv6/conf/all/forwarding")
                || is_on(&format!("ipv6/conf/{device}/force_forwarding"))
        }
    }
}

/// The one in force: 0 is off, 1 strict and 2 loose.
pub fn rp_filter(device: &str) -> i64 {
    let [all, own] = ["all", device].map(|name| read(&format!("ipv4/conf/{name}/rp_filter")));
    all.max(own).unwrap_or(0)
}

/// How many packets `rp_filter` has dropped.
pub fn rp_filter_drops() -> Option<u64> {
    let listing = proc_net::read("netstat").ok()?;
    let mut lines = listing.lines().filter(|line| line.starts_with("TcpExt:"));
    let mut counters = lines.next()?.split(' ').zip(lines.next()?.split(' '));
    let (_, count) = counters.find(|(name, _)| *name == "IPReversePathFilter")?;
    count.parse().ok()
}

pub fn conntrack_is_full() -> bool {
    let [count, limit] = ["count", "max"].map(|it| read(&format!("netfilter/nf_conntrack_{it}")));
    limit > Some(0) && count >= limit
}

/// In seconds. `name` is as in `udp_timeout`.
pub fn conntrack_timeout(name: &str) -> Option<u32> {
    read(&format!("netfilter/nf_conntrack_{name}"))?
        .try_into()
        .ok()
}

/// Whether every bridge hands this family to netfilter. `None` without `br_netfilter`.
pub fn bridges_call_netfilter(family: Family) -> Option<bool> {
    let tool = if family == Family::V4 {
        "iptables"
    } else {
        "ip6tables"
    };
    read(&format!("bridge/bridge-nf-call-{tool}")).map(|value| value != 0)
}
