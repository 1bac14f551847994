//! Which iptables chains are kube-proxy's. Both of iptables' back ends go by these rules.

/// The tables that kube-proxy writes to.
pub const TABLES: [&str; 3] = ["nat", "filter", "mangle"];

/// In `nat`, where the rules of both the iptables and the IPVS mode start.
pub const SERVICES: &str = crate::netfilter::iptables::KUBE_SERVICES;

/// Not among these are the kubelet's (`KUBE-FIREWALL`, `KUBE-KUBELET-CANARY`, `KUBE-IPTABLES-HINT`)
/// and kube-router's, which also start with `KUBE-`.
const NAMES: [&str; 11] = [
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-FORWARD",
    "KUBE-IPVS-FILTER",
    "KUBE-IPVS-OUT-FILTER",
    "KUBE-LOAD-BALANCER",
    "KUBE-NODE-PORT",
    "KUBE-NODEPORTS",
    "KUBE-PROXY-CANARY",
    "KUBE-PROXY-FIREWALL",
    SERVICES,
    "KUBE-SOURCE-RANGES-FIREWALL",
];
const PREFIXES: [&str; 6] = [
    "KUBE-EXT-",
    "KUBE-FW-",
    "KUBE-SEP-",
    "KUBE-SVC-",
    "KUBE-SVL-",
    "KUBE-XLB-",
];
/// It stays, as one of our own chains.
const MARK_MASQ: &str = "KUBE-MARK-MASQ";
/// kube-proxy's, but a CNI that jumps to [`MARK_MASQ`] for its host ports relies on it, and older
/// kubelets make it too.
const POSTROUTING: &str = "KUBE-POSTROUTING";

/// Whether this chain shows that kube-proxy has been here.
pub fn is_leftover(chain: &str) -> bool {
    NAMES.contains(&chain) || PREFIXES.iter().any(|prefix| chain.starts_with(prefix))
}

/// What goes from one table: these chains, and each rule that jumps to one.
#[derive(Clone, Copy)]
pub struct Removal {
    masquerade_is_borrowed: bool,
}

impl Removal {
    /// `jumps` are the targets of the rules in every chain that is not [`is_leftover`].
    pub fn given<'a>(mut jumps: impl Iterator<Item = &'a str>) -> Self {
        Self {
            masquerade_is_borrowed: jumps.any(|target| target == MARK_MASQ),
        }
    }

    pub fn takes(self, chain: &str) -> bool {
        is_leftover(chain) || (chain == POSTROUTING && !self.masquerade_is_borrowed)
    }
}
