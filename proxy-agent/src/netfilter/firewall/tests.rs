//! Rules as `nft` and `iptables` write them, each test in a network namespace of its own.

use std::net::SocketAddr;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use proxy_common::{Family, Protocol};

use super::{Device, Digest, Dnat, Fate, Firewall, LocalAddresses, Packet};

pub const IPTABLES: [(&str, Family); 4] = [
    ("iptables-nft", Family::V4),
    ("ip6tables-nft", Family::V6),
    ("iptables-legacy -w", Family::V4),
    ("ip6tables-legacy -w", Family::V6),
];

/// The words that a script can use, in IPv4 and IPv6.
const WORDS: [(&str, [&str; 2]); 10] = [
    ("CLUSTER_IP", ["10.96.0.7", "fd00:96::7"]),
    ("NODE_IP", ["192.0.2.1", "2001:db8::1"]),
    ("BACKEND", ["10.244.1.5", "fd00:244::5"]),
    ("PODS", ["10.244.0.0/16", "fd00:244::/64"]),
    ("STRANGER", ["172.17.0.2", "fd00:17::2"]),
    ("SERVICE_RANGE", ["10.96.0.0/12", "fd00:96::/112"]),
    ("LOOPBACK", ["127.0.0.1", "::1"]),
    ("ANY_IP", ["0.0.0.0", "::"]),
    ("IP_WORD", ["ip", "ip6"]),
    ("INET_WORD", ["inet", "inet6"]),
];

fn spell(text: &str, family: Family) -> String {
    WORDS
        .iter()
        .fold(text.into(), |text: String, (word, meanings)| {
            text.replace(word, meanings[usize::from(family == Family::V6)])
        })
}

pub fn at(word: &str, port: u16, family: Family) -> SocketAddr {
    SocketAddr::new(spell(word, family).parse().unwrap(), port)
}

pub fn run(script: &str, family: Family) {
    let script = spell(script, family);
    let status = Command::new("sh").args(["-ec", &script]).status();
    assert!(status.unwrap().success(), "{script}");
}

/// Moves this thread to a new namespace, and runs the script there.
pub fn node_with(script: &str, family: Family) {
    unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
    run(script, family);
}

pub fn local_addresses() -> LocalAddresses {
    LocalAddresses::new(Family::ALL.map(|family| at("NODE_IP", 0, family).ip().into()))
}

fn digest() -> Digest {
    let firewall = Firewall::read_rules(|_| false).unwrap();
    Digest::of(firewall, local_addresses()).unwrap().0
}

/// For a ClusterIP on port 80 and NodePort 30080, which lead to port 8080 of `backend`.
fn rules_for(
    digest: &mut Digest,
    protocol: Protocol,
    backend: &str,
    family: Family,
) -> Vec<String> {
    let frontends = [at("CLUSTER_IP", 80, family), at("ANY_IP", 30080, family)];
    let rules = digest.judge(protocol, &frontends, &[at(backend, 8080, family)]);
    rules
        .iter()
        .map(|rule| rule.as_deref().unwrap_or_default().into())
        .collect()
}

/// Which of those two frontends a rule tells from its backend.
const NEITHER: [bool; 2] = [false, false];
const CLUSTER_IP: [bool; 2] = [true, false];
const NODE_PORT: [bool; 2] = [false, true];
const BOTH: [bool; 2] = [true, true];

fn expect(script: &str, family: Family, expected: [bool; 2]) {
    node_with(script, family);
    let rules = rules_for(&mut digest(), Protocol::Tcp, "BACKEND", family);
    let found = Vec::from_iter(rules.iter().map(|rule| !rule.is_empty()));
    assert_eq!(found, expected, "{script} in {family:?}: {rules:?}");
}

fn nft(body: &str) -> String {
    format!("nft -f - <<'END'\ntable inet theirs {{\n{body}\n}}\nEND")
}

#[test]
#[ignore = "needs root"]
fn a_chain_behind_a_verdict_map_is_read() {
    let body = "chain hidden { tcp dport 22 drop; tcp dport 30080 drop; }
        chain first { type filter hook prerouting priority raw; iifname vmap { eth0 : jump hidden }; }";
    node_with(&nft(body), Family::V4);
    let rules = rules_for(&mut digest(), Protocol::Tcp, "BACKEND", Family::V4);
    assert_eq!(
        rules,
        ["", "nftables table inet theirs, chain hidden, rule 2"]
    );
}

#[test]
#[ignore = "needs root"]
fn a_dormant_table_is_not() {
    let body = "flags dormant; chain first { type filter hook prerouting priority raw; tcp dport 30080 drop; }";
    node_with(&nft(body), Family::V4);
    assert!(digest().is_empty());
}

#[test]
#[ignore = "needs root"]
fn nftables_rules_that_tell_a_frontend_from_its_backend() {
    const RAW: &str = "filter hook prerouting priority raw";
    const MANGLE: &str = "filter hook prerouting priority mangle";
    const FORWARD: &str = "filter hook forward priority 0";
    const LATE: &str = "filter hook postrouting priority 200";
    let cases = [
        (RAW, "IP_WORD daddr CLUSTER_IP drop", CLUSTER_IP),
        (RAW, "IP_WORD daddr != CLUSTER_IP drop", CLUSTER_IP),
        (RAW, "IP_WORD daddr PODS drop", BOTH),
        (RAW, "IP_WORD daddr STRANGER drop", NEITHER),
        (RAW, "IP_WORD saddr PODS drop", NEITHER),
        (
            RAW,
            "IP_WORD daddr NODE_IP tcp dport 30000-32767 drop",
            NODE_PORT,
        ),
        (RAW, "IP_WORD daddr CLUSTER_IP tcp dport 8080 drop", NEITHER),
        (RAW, "udp dport 30080 drop", NEITHER),
        (RAW, "tcp sport 7 tcp dport 80 drop", CLUSTER_IP),
        (RAW, "tcp dport > 30000 drop", NODE_PORT),
        (RAW, "tcp dport { 22, 80, 8080 } drop", NODE_PORT),
        (RAW, "tcp dport { 1-79, 81-65535 } drop", CLUSTER_IP),
        (RAW, "tcp dport 80 drop; tcp dport 8080 drop", NODE_PORT),
        (RAW, "tcp dport 30080 counter log", NEITHER),
        (RAW, "tcp dport 30080 accept", NEITHER),
        (
            RAW,
            "tcp dport 30080 accept; IP_WORD saddr STRANGER drop",
            NODE_PORT,
        ),
        (RAW, "tcp dport @ports drop", NODE_PORT),
        (
            RAW,
            "IP_WORD saddr . tcp dport { STRANGER . 80 } drop",
            CLUSTER_IP,
        ),
        (
            RAW,
            "IP_WORD daddr . tcp dport { PODS . 1-1024 } drop",
            NEITHER,
        ),
        (
            RAW,
            "IP_WORD daddr . tcp dport { PODS . 8000-9000 } drop",
            BOTH,
        ),
        (
            RAW,
            "tcp dport vmap { 80 : drop, 8080 : accept }",
            CLUSTER_IP,
        ),
        (RAW, "tcp dport 8080 notrack", BOTH),
        (RAW, "iifname eth1 notrack", BOTH),
        (RAW, "ct zone set 4", NEITHER),
        (RAW, "tcp dport 80 ct zone set 4", CLUSTER_IP),
        (RAW, "fib saddr . iif oif missing drop", NEITHER),
        (RAW, "limit rate over 9/second drop", NEITHER),
        (RAW, "add @seen { tcp dport }", BOTH),
        (RAW, "add @seen { tcp sport }", NEITHER),
        (MANGLE, "fib daddr type local meta mark set 1", NODE_PORT),
        (MANGLE, "meta mark set ct mark", NEITHER),
        (
            MANGLE,
            "meta mark set tcp dport map { 80 : 1, 8080 : 1, 30080 : 2 }",
            NODE_PORT,
        ),
        (MANGLE, "meta mark set jhash IP_WORD daddr mod 2", BOTH),
        (MANGLE, "meta mark set jhash IP_WORD saddr mod 2", NEITHER),
        (MANGLE, "meta priority set 0x10002", BOTH),
        (MANGLE, "tcp dport 80 tproxy to :15001", CLUSTER_IP),
        (MANGLE, "socket transparent 1 meta mark set 1", BOTH),
        (
            MANGLE,
            "tcp dport { 80, 8080 } ct helper set \"files\"",
            BOTH,
        ),
        (MANGLE, "tcp dport 21 ct helper set \"files\"", NEITHER),
        (
            MANGLE,
            "ct helper set tcp dport map { 80 : \"files\" }",
            CLUSTER_IP,
        ),
        (
            "filter hook ingress device lo priority 0",
            "tcp dport 80 drop",
            CLUSTER_IP,
        ),
        (
            "filter hook prerouting priority 0",
            "tcp dport { 80, 8080 } drop",
            NEITHER,
        ),
        (
            "nat hook prerouting priority -100",
            "tcp dport 8080 redirect to 8081",
            NEITHER,
        ),
        (
            "nat hook prerouting priority -110",
            "tcp dport 8080 redirect to 8081",
            NEITHER,
        ),
        (
            "nat hook prerouting priority -110",
            "tcp dport 80 redirect to 8081",
            CLUSTER_IP,
        ),
        (
            FORWARD,
            "tcp dport 8080 drop; meta priority set 0x10002",
            NEITHER,
        ),
        (FORWARD, "tcp dport 8080 ct helper set \"files\"", BOTH),
        (
            FORWARD,
            "ct original IP_WORD daddr CLUSTER_IP drop",
            CLUSTER_IP,
        ),
        (
            FORWARD,
            "meta l4proto tcp ct original proto-dst 30080 drop",
            NODE_PORT,
        ),
        (FORWARD, "ct reply IP_WORD saddr BACKEND drop", NEITHER),
        (FORWARD, "ct status dnat accept", NEITHER),
        (FORWARD, "ct status snat accept; drop", NEITHER),
        (
            FORWARD,
            "ct state established accept; ct status dnat accept; reject",
            BOTH,
        ),
        (
            FORWARD,
            "ct state established accept; IP_WORD daddr PODS accept; ct status dnat accept; drop",
            NEITHER,
        ),
        (
            "filter hook input priority 0",
            "ct status dnat accept; drop",
            NEITHER,
        ),
        (
            "nat hook postrouting priority 100",
            "ct status dnat masquerade",
            BOTH,
        ),
        (
            "filter hook postrouting priority 0",
            "tcp sport 8080 drop",
            NEITHER,
        ),
        (LATE, "tcp sport 30080 drop", NODE_PORT),
        (LATE, "tcp dport 8080 drop", NEITHER),
    ];
    let objects = "set ports { type inet_service; flags interval; elements = { 22, 30000-30100 }; }
        set seen { type inet_service; flags dynamic; }
        ct helper files { type \"ftp\" protocol tcp; }";
    for (hook, rules, expected) in cases {
        let script = nft(&format!(
            "{objects}\nchain first {{ type {hook}; {rules}; }}"
        ));
        for family in Family::ALL {
            expect(&script, family, expected);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn iptables_rules_that_tell_a_frontend_from_its_backend() {
    let cases = [
        ("-t raw -A PREROUTING -d CLUSTER_IP -j DROP", CLUSTER_IP),
        ("-t raw -A PREROUTING ! -d PODS -i eth+ -j DROP", BOTH),
        (
            "-t raw -A PREROUTING -p tcp ! --dport 80:8080 --syn -j DROP",
            NODE_PORT,
        ),
        ("-t raw -A PREROUTING -p udp --dport 80 -j DROP", NEITHER),
        (
            "-t raw -A PREROUTING -p tcp -m multiport --dports 22,30000:31000 -j DROP",
            NODE_PORT,
        ),
        (
            "-t raw -A PREROUTING -m iprange --dst-range CLUSTER_IP-CLUSTER_IP -j DROP",
            CLUSTER_IP,
        ),
        ("-t raw -A PREROUTING -p tcp --dport 8080 -j NOTRACK", BOTH),
        (
            "-t raw -A PREROUTING -p tcp --dport 80 -j CT --helper ftp",
            CLUSTER_IP,
        ),
        ("-t raw -A PREROUTING -j CT --zone 3", NEITHER),
        ("-t raw -A PREROUTING -m rpfilter --invert -j DROP", NEITHER),
        (
            "-t mangle -A PREROUTING -m addrtype --dst-type LOCAL -j MARK --set-mark 1",
            NODE_PORT,
        ),
        (
            "-t mangle -A PREROUTING -m addrtype --src-type LOCAL -j DROP",
            NEITHER,
        ),
        (
            "-t mangle -A PREROUTING -j CONNMARK --restore-mark",
            NEITHER,
        ),
        ("-t mangle -A PREROUTING -p tcp -j NFQUEUE", BOTH),
        ("-t mangle -A PREROUTING -p tcp --dport 80 -j LOG", NEITHER),
        (
            "-t mangle -A PREROUTING -m recent --update --seconds 1 -j DROP",
            NEITHER,
        ),
        ("-t mangle -A PREROUTING -m recent --rdest --set", BOTH),
        (
            "-t mangle -A PREROUTING -m connlimit --connlimit-above 9 -j DROP",
            NEITHER,
        ),
        (
            "-t mangle -A PREROUTING -m hashlimit --hashlimit-name a --hashlimit-above 9/s --hashlimit-mode srcip -j DROP",
            NEITHER,
        ),
        (
            "-t mangle -A PREROUTING -m hashlimit --hashlimit-name a --hashlimit-above 9/s --hashlimit-mode dstport -j DROP",
            BOTH,
        ),
        ("-t mangle -A PREROUTING -m u32 --u32 16=1 -j DROP", BOTH),
        (
            "-t nat -A PREROUTING -p tcp --dport 8080 -j REDIRECT --to-ports 8081",
            NEITHER,
        ),
        (
            "-A FORWARD -m conntrack --ctorigdst CLUSTER_IP -j DROP",
            CLUSTER_IP,
        ),
        (
            "-A FORWARD -m conntrack --ctorigdstport 30000:32767 -j DROP",
            NODE_PORT,
        ),
        (
            "-A FORWARD -m conntrack --ctreplsrc BACKEND -j DROP",
            NEITHER,
        ),
        (
            "-A FORWARD -m conntrack ! --ctstate ESTABLISHED,DNAT -j DROP",
            BOTH,
        ),
        (
            "-A FORWARD -m conntrack --ctstate INVALID,SNAT -j DROP",
            NEITHER,
        ),
    ];
    for (rule, expected) in cases {
        for (tool, family) in IPTABLES {
            expect(&format!("{tool} {rule}"), family, expected);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn ipsets_are_looked_in() {
    let cases = [
        ("hash:ip", "CLUSTER_IP", "dst", CLUSTER_IP),
        ("hash:ip", "STRANGER", "dst", NEITHER),
        ("hash:ip", "CLUSTER_IP", "src", NEITHER),
        ("hash:net", "PODS", "dst", BOTH),
        ("hash:ip,port", "NODE_IP,tcp:30080", "dst,dst", NODE_PORT),
        ("hash:ip,port", "NODE_IP,udp:30080", "dst,dst", NEITHER),
        ("hash:net,port", "STRANGER,tcp:80", "src,dst", CLUSTER_IP),
        (
            "hash:ip,port,net",
            "STRANGER,tcp:8080,PODS",
            "src,dst,dst",
            BOTH,
        ),
        ("hash:net,iface", "CLUSTER_IP,eth0", "dst,src", CLUSTER_IP),
    ];
    for (kind, member, ends, expected) in cases {
        for (tool, family) in IPTABLES {
            let script = format!(
                "ipset create closed {kind} family INET_WORD; ipset add closed {member}
                ipset create all list:set; ipset add all closed
                {tool} -t raw -A PREROUTING -m set --match-set all {ends} -j DROP"
            );
            expect(&script, family, expected);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_change_to_an_ipset_shows() {
    let script = "ipset create closed bitmap:port range 1-65535
        iptables-nft -t raw -A PREROUTING -m set --match-set closed dst -j DROP";
    node_with(script, Family::V4);
    let (before, ipsets) =
        Digest::of(Firewall::read_rules(|_| false).unwrap(), local_addresses()).unwrap();
    assert!(before.is_empty() && !ipsets.have_changed().unwrap());
    run("ipset add closed 30080", Family::V4);
    assert!(ipsets.have_changed().unwrap());
    let rules = rules_for(&mut digest(), Protocol::Udp, "BACKEND", Family::V4);
    assert_eq!(
        rules,
        ["", "nftables table ip raw, chain PREROUTING, rule 1"]
    );
}

#[test]
#[ignore = "needs root"]
fn a_backend_on_the_nodes_network_meets_input_instead_of_forward() {
    let body = "chain in { type filter hook input priority 0; policy drop; ct status dnat accept; }
        chain through { type filter hook forward priority 0; policy drop; ct status dnat accept; }";
    node_with(&nft(body), Family::V6);
    for (backend, chain) in [("NODE_IP", "in"), ("BACKEND", "through")] {
        let rule = format!("nftables table inet theirs, chain {chain}, rule 1");
        assert_eq!(
            rules_for(&mut digest(), Protocol::Sctp, backend, Family::V6),
            [&*rule; 2]
        );
    }
}

#[test]
#[ignore = "needs root"]
fn the_fingerprint_follows_only_what_matters() {
    let (family, add) = (Family::V4, "iptables-nft -t mangle -A");
    node_with(
        &format!("{add} PREROUTING -p tcp --dport 30080 -j DROP"),
        family,
    );
    let before = digest().fingerprint();
    run(&format!("{add} FORWARD -d BACKEND -j DROP"), family);
    assert_eq!(digest().fingerprint(), before);
    run(
        &format!("{add} PREROUTING -p tcp --dport 30081 -j DROP"),
        family,
    );
    assert_ne!(digest().fingerprint(), before);
}

#[test]
#[ignore = "needs root"]
fn a_packet_is_walked_through_marks_and_ipsets() {
    for (tool, family) in IPTABLES {
        let script = format!(
            "ipset create closed hash:net family INET_WORD; ipset add closed PODS
            {tool} -t mangle -A PREROUTING -m set --match-set closed dst -j CONNMARK --set-mark 0x106
            {tool} -t mangle -A PREROUTING -j CONNMARK --restore-mark --mask 0xff
            {tool} -A FORWARD -i eth+ -m mark --mark 6 -m comment --comment closed -j REJECT"
        );
        node_with(&script, family);
        let firewall = Firewall::read(|_| false).unwrap();
        let fate = |to| {
            let mut packet =
                Packet::first(at("STRANGER", 5, family), at(to, 80, family), Protocol::Tcp);
            packet.arrives_on = Some(Device {
                index: 2,
                name: "eth0".into(),
            });
            packet.leaves_by = packet.arrives_on.clone();
            firewall.walk(&mut packet)
        };
        assert!(
            matches!(fate("BACKEND"), Fate::Dropped(place) if place.contains("FORWARD, rule 1")),
            "{tool}"
        );
        assert_eq!(fate("CLUSTER_IP"), Fate::Passes, "{tool}");
        let mut listing = Vec::new();
        firewall.write(&mut listing).unwrap();
        let listing = String::from_utf8(listing).unwrap();
        assert!(
            listing.contains("is \"eth\"") && listing.contains("Drop # closed"),
            "{listing}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_walk_shows_each_chain_what_the_translator_would() {
    let family = Family::V4;
    let fate = |dnat, is_reply| {
        let mut packet = Packet::first(
            at("STRANGER", 5, family),
            at("BACKEND", 8080, family),
            Protocol::Tcp,
        );
        packet.arrives_on = Some(Device::default());
        packet.leaves_by = Some(Device::default());
        (packet.dnat, packet.masquerade_mark) = (dnat, 0x4000);
        let mut packet = if is_reply { packet.reply() } else { packet };
        Firewall::read(|_| false).unwrap().walk(&mut packet) == Fate::Passes
    };
    let by_netfilter = Dnat::Netfilter {
        frontend: at("NODE_IP", 30080, family),
        is_local: true,
    };
    for (chain, is_reply, passes) in [
        (
            "filter hook prerouting priority raw; fib daddr type local tcp dport 30080 drop",
            false,
            [true, false],
        ),
        (
            "filter hook prerouting priority raw; tcp dport 8080 drop",
            false,
            [false, true],
        ),
        (
            "filter hook prerouting priority mangle; meta mark 0x4000 drop",
            false,
            [true, true],
        ),
        (
            "nat hook prerouting priority -100; tcp dport { 8080, 30080 } redirect",
            false,
            [true, true],
        ),
        (
            "filter hook forward priority 0; policy drop; tcp dport 8080 ct status dnat accept",
            false,
            [false, true],
        ),
        (
            "filter hook forward priority 0; policy drop; meta mark 0x4000 accept",
            false,
            [true, true],
        ),
        (
            "filter hook postrouting priority 200; tcp sport 30080 drop",
            true,
            [true, false],
        ),
    ] {
        node_with(&nft(&format!("chain first {{ type {chain}; }}")), family);
        assert_eq!(
            [Dnat::Tc, by_netfilter].map(|dnat| fate(dnat, is_reply)),
            passes,
            "{chain}"
        );
    }
}
