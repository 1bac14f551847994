//! Routes, routing rules, sysctls and devices.

use crate::differential::nodes::setting::{Change, Setting};

/// A name, and the scripts that do and undo it in each family.
#[rustfmt::skip]
const IN_EACH_FAMILY: &[(&str, &str, &str)] = &[
    ("forward-policy-drop", "${ip}tables --wait -P FORWARD DROP", "${ip}tables --wait -P FORWARD ACCEPT"),
    ("full-tunnel-vpn",
        "ip tuntap add vpn$v mode tun; ip link set vpn$v up; ip -$v route add default dev vpn$v table 51820
        ip -$v rule add not fwmark 0xca6c table 51820; ip -$v rule add table main suppress_prefixlength 0",
        "ip -$v rule del table 51820; ip -$v rule del table main suppress_prefixlength 0; ip link del vpn$v"),
    ("bit-15-is-prohibited", "ip -$v rule add pref 100 fwmark 0x8000/0x8000 prohibit", "ip -$v rule del pref 100"),
    ("masquerade-bit-has-a-table",
        "ip route add unreachable $remote_pod table 101; ip -$v rule add pref 101 fwmark 0x4000/0x4000 table 101",
        "ip -$v rule del pref 101; ip -$v route flush table 101"),
    ("pod-has-a-table",
        "ip route add default via $remote_node table 102
        ip -$v rule add pref 102 to $pods table main; ip -$v rule add pref 103 from $pod table 102",
        "ip -$v rule del pref 102; ip -$v rule del pref 103; ip -$v route flush table 102"),
    ("service-port-is-prohibited", "ip -$v rule add pref 104 dport 80 prohibit", "ip -$v rule del pref 104"),
    ("target-port-is-prohibited", "ip -$v rule add pref 105 iif eth0 dport $port prohibit", "ip -$v rule del pref 105"),
    ("service-range-is-a-blackhole", "ip route add blackhole $cluster_ips metric 10", "ip route del blackhole $cluster_ips metric 10"),
    ("service-range-is-on-link", "ip route add $cluster_ips dev eth0 metric 20", "ip route del $cluster_ips metric 20"),
    ("service-range-has-a-source",
        "ip address add $spare dev eth0 $nodad preferred_lft 0; ip route add $cluster_ips via $gateway src $spare metric 30",
        "ip route del $cluster_ips metric 30; ip address del $spare/$((v == 4 ? 32 : 128)) dev eth0"),
    ("balancers-are-local", "ip route add local $balancer_ips dev lo", "ip route del local $balancer_ips dev lo"),
    ("no-default-route", "ip -$v route del default", "ip route add default via $gateway"),
    ("backend-is-unreachable", "ip route add unreachable $remote_pod metric 10", "ip route del unreachable $remote_pod metric 10"),
    ("backend-has-a-narrow-route", "ip route add $remote_pod via $remote_node mtu 1300 metric 20", "ip route del $remote_pod metric 20"),
];

#[rustfmt::skip]
const DEVICES: &[(&str, &str, &str)] = &[
    ("small-device", "ip tuntap add small mode tun; ip link set small mtu 1280 up", "ip link del small"),
    ("macvlan-child", "ip link add child link eth0 type macvlan mode bridge", "ip link del child"),
    ("promiscuous-uplink", "ip link set eth0 promisc on", "ip link set eth0 promisc off"),
    ("uplink-has-gro", "ethtool --offload eth0 gro on", "ethtool --offload eth0 gro off"),
    ("shaped-pod", "tc qdisc add dev pod0 root tbf rate 1gbit burst 1m latency 50ms", "tc qdisc del dev pod0 root"),
    // The class that the priority 1:10 chooses takes no packet, which shows who leaves with it.
    ("shaped-uplink",
        "tc qdisc add dev eth0 root handle 1: htb; tc class add dev eth0 classid 1:10 htb rate 1mbit
        tc qdisc add dev eth0 parent 1:10 pfifo limit 0",
        "tc qdisc del dev eth0 root"),
    ("policy-engine",
        "tc qdisc replace dev pod0 clsact; for side in ingress egress; do tc filter add dev pod0 $side pref 9 bpf bytecode '1,6 0 0 0'; done",
        "for side in ingress egress; do tc filter del dev pod0 $side pref 9; done"),
    ("backend-has-a-policy-engine",
        "tc qdisc replace dev pod1 clsact; for side in ingress egress; do tc filter add dev pod1 $side pref 9 bpf bytecode '1,6 0 0 0'; done",
        "for side in ingress egress; do tc filter del dev pod1 $side pref 9; done"),
    ("filter-on-the-uplink",
        "tc qdisc replace dev eth0 clsact; tc filter add dev eth0 ingress pref 9 protocol all u32 match u32 0 0 flowid 1:1",
        "tc filter del dev eth0 ingress pref 9"),
];

#[rustfmt::skip]
const SYSCTLS: &[(&str, &[&str], &str)] = &[
    ("strict-rp-filter", &["ipv4/conf/all/rp_filter"], "1"),
    ("loose-rp-filter", &["ipv4/conf/all/rp_filter"], "2"),
    ("src-valid-mark", &["ipv4/conf/all/src_valid_mark", "ipv4/conf/all/rp_filter"], "1"),
    ("accept-local", &["ipv4/conf/all/accept_local"], "1"),
    ("uplink-does-not-forward", &["ipv4/conf/eth0/forwarding"], "0"),
    ("default-ttl", &["ipv4/ip_default_ttl", "ipv6/conf/eth0/hop_limit"], "99"),
    ("ecn", &["ipv4/tcp_ecn"], "1"),
    ("reflects-marks", &["ipv4/fwmark_reflect", "ipv6/fwmark_reflect", "ipv4/tcp_fwmark_accept"], "1"),
    ("forwarding-keeps-priority", &["ipv4/ip_forward_update_priority"], "0"),
    ("no-pmtu-discovery", &["ipv4/ip_no_pmtu_disc"], "1"),
    ("no-early-demux", &["ipv4/ip_early_demux"], "0"),
    ("conntrack-wants-syn", &["netfilter/nf_conntrack_tcp_loose"], "0"),
    ("conntrack-accounts", &["netfilter/nf_conntrack_acct"], "1"),
];

pub fn all() -> Vec<Setting> {
    let setting = |name: &str, change| Setting {
        name: name.into(),
        change,
    };
    let in_each_family = IN_EACH_FAMILY.iter().map(|&(name, apply, undo)| {
        setting(
            name,
            Change::EachFamily {
                apply: apply.into(),
                undo: undo.into(),
            },
        )
    });
    let devices = DEVICES
        .iter()
        .map(|&(name, apply, undo)| setting(name, Change::Once { apply, undo }));
    let sysctls = SYSCTLS
        .iter()
        .map(|&(name, paths, value)| setting(name, Change::Sysctls(paths, value)));
    in_each_family.chain(devices).chain(sysctls).collect()
}
