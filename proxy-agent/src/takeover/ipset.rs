//! The IP sets that the rules of kube-proxy's IPVS mode match on.

use std::io;

use crate::netfilter::ipset;

/// What follows `KUBE-`, or `KUBE-6-` for IPv6. kube-router's sets start with `KUBE-` too.
const STEMS: [&str; 7] = [
    "CLUSTER-IP",
    "EXTERNAL-IP",
    "HEALTH-CHECK-NODE",
    "IPVS-IPS",
    "LOAD-BALANCER",
    "LOOP-BACK",
    "NODE-PORT",
];

/// A set that some rule still uses is refused by the kernel, and stays.
pub fn destroy_unused() -> io::Result<()> {
    for name in ipset::names()?.iter().filter(|name| is_kube_proxys(name)) {
        let _ = ipset::destroy(name);
    }
    Ok(())
}

fn is_kube_proxys(name: &str) -> bool {
    let stem = name
        .strip_prefix("KUBE-6-")
        .or_else(|| name.strip_prefix("KUBE-"));
    stem.is_some_and(|stem| STEMS.iter().any(|known| stem.starts_with(known)))
}
