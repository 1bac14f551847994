//! All of a node that the agent could leave changed.

use std::collections::BTreeSet;

use anyhow::Result;

use super::guest::Guest;

/// Pods come and go, so their devices' names, their addresses and their chains are made alike.
/// The kernel draws its keys, and sizes `tcp_mem` and `udp_mem`, anew at each boot.
const LIST: &str = r#"
    {
        bpftool --json prog | jq -r '.[] | select(.type != "cgroup_device") | "program \(.type) \(.name)"'
        bpftool --json link | jq -r '.[] | "link \(.type)"'
        bpftool --json map | jq -r '.[] | select(.name // "" | test("libbpf|pid_iter") | not) | "map \(.name)"'
        find /sys/fs/bpf
        ip -json link | jq -r '.[] | "device \(.ifname) \(.flags) \(.mtu) \(.xdp)"'
        ip -brief -4 address
        tc qdisc
        for family in -4 -6; do ip $family rule; ip $family route show table all; done
        nft list tables
        iptables-save; ip6tables-save
        sysctl --all --pattern '^net\.'
    } > /run/state
    grep -Ev '^#|fe80::|nf_conntrack_count|_key = |(tcp|udp)_mem = ' /run/state | sed -E '
        s/veth[0-9a-f]{8}(@if[0-9]+)?/veth/g; s/KUBE-SEP-\w+/KUBE-SEP/g; s/\[[0-9]+:[0-9]+\]//
        /KUBE-SEP/ { s/10\.244\.[0-9]+\.[0-9]+/pod/g; s/-m statistic --mode random --probability \S+ // }'
"#;

pub struct State(BTreeSet<String>);

impl State {
    pub fn of(node: &mut Guest) -> Result<Self> {
        Ok(Self(node.sh(LIST)?.lines().map(str::to_owned).collect()))
    }

    /// The lines that `later` has lost and gained.
    pub fn changes(&self, later: &Self) -> Vec<String> {
        let gone = self.0.difference(&later.0).map(|line| format!("- {line}"));
        let new = later.0.difference(&self.0).map(|line| format!("+ {line}"));
        gone.chain(new).collect()
    }
}
