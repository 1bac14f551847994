//! Netfilter rules, most of them written once for nft and once for iptables. None may stop neighbour
//! discovery, or the outcome would depend on what is cached.

use crate::differential::nodes::setting::{Change, Setting};

/// Rules for one hook, a line each. Either form may be empty. In that for iptables, a line with `$l4`
/// stands for one for TCP and one for UDP.
struct Rules {
    name: &'static str,
    /// As in `mangle prerouting`.
    place: &'static str,
    nft: &'static str,
    iptables: &'static str,
}

const fn rules(
    name: &'static str,
    place: &'static str,
    nft: &'static str,
    iptables: &'static str,
) -> Rules {
    Rules {
        name,
        place,
        nft,
        iptables,
    }
}

/// These decide on a flow's first packets.
#[rustfmt::skip]
const ON_FIRST_PACKETS: &[Rules] = &[
    rules("ingress-closes-node-ports", "netdev ingress", "$ip daddr $node th dport 30000-32767 drop", ""),
    rules("egress-drops-service-range", "netdev egress", "$ip daddr $cluster_ips drop", ""),

    rules("raw-closes-node-ports", "raw prerouting",
        "$ip saddr $outside $ip daddr $node th dport 30000-32767 drop", "-s $outside -d $node -p $l4 --dport 30000:32767 -j DROP"),
    rules("raw-closes-cluster-ips", "raw prerouting", "$ip daddr $cluster_ips drop", "-d $cluster_ips -j DROP"),
    rules("raw-keeps-outside-from-pods", "raw prerouting",
        "$ip saddr $outside $ip daddr $pods drop", "-s $outside -d $pods -j DROP"),
    rules("raw-closes-target-port", "raw prerouting", "iifname eth0 th dport $port drop", "-i eth0 -p $l4 --dport $port -j DROP"),
    rules("raw-untracks-balancers", "raw prerouting", "$ip daddr $balancer_ips notrack", "-d $balancer_ips -j NOTRACK"),
    rules("raw-untracks-target-port", "raw prerouting", "th dport $port notrack", "-p $l4 --dport $port -j NOTRACK"),
    rules("raw-sets-zone", "raw prerouting", "$ip saddr $outside ct original zone set 7", "-s $outside -j CT --zone-orig 7"),
    rules("raw-checks-reverse-path", "raw prerouting",
        "meta l4proto { tcp, udp } fib saddr . iif oif missing drop", "-p $l4 -m rpfilter --invert -j DROP"),
    rules("raw-output-closes-cluster-ips", "raw output", "$ip daddr $cluster_ips drop", "-d $cluster_ips -j DROP"),
    rules("raw-output-untracks-target-port", "raw output", "th dport $port notrack", "-p $l4 --dport $port -j NOTRACK"),

    rules("restores-mark", "mangle prerouting", "meta mark set ct mark", "-j CONNMARK --restore-mark"),
    rules("output-restores-mark", "mangle output", "meta mark set ct mark", "-j CONNMARK --restore-mark"),
    rules("saves-mark", "mangle postrouting", "ct mark set meta mark", "-j CONNMARK --save-mark"),
    rules("sets-mark", "mangle prerouting", "meta mark set 0xca6c", "-j MARK --set-mark 0xca6c"),
    rules("sets-bit-15", "mangle output",
        "meta l4proto { tcp, udp } meta mark set meta mark | 0x8000", "-p $l4 -j MARK --or-mark 0x8000"),
    rules("forward-clears-mark", "mangle forward", "meta mark set 0", "-j MARK --set-mark 0"),
    rules("asks-for-masquerade", "mangle prerouting",
        "$ip saddr $pod meta mark set meta mark | 0x4000", "-s $pod -j MARK --or-mark 0x4000"),
    rules("marks-by-frontend", "mangle prerouting",
        "$ip daddr $cluster_ips meta mark set 0x8000", "-d $cluster_ips -j MARK --set-mark 0x8000"),
    rules("mangle-closes-balancers", "mangle prerouting",
        "ct state new $ip daddr $balancer_ips drop", "-m conntrack --ctstate NEW -d $balancer_ips -j DROP"),
    rules("mangle-admits-few-local-ports", "mangle prerouting",
        "iifname eth0 ct state new fib daddr type local meta l4proto { tcp, udp } th dport != $port drop",
        "-i eth0 -m conntrack --ctstate NEW -m addrtype --dst-type LOCAL -p $l4 ! --dport $port -j DROP"),
    rules("mangle-input-drops-dnat", "mangle input", "ct status dnat ct direction original drop",
        "-m conntrack --ctstate DNAT --ctdir ORIGINAL -j DROP"),
    rules("clamps-mss", "mangle forward",
        "tcp flags syn tcp option maxseg size set 1200", "-p tcp --tcp-flags SYN SYN -j TCPMSS --set-mss 1200"),

    rules("redirects-target-port", "nat prerouting",
        "iifname eth0 meta l4proto { tcp, udp } th dport $port redirect to :$other_port",
        "-i eth0 -p $l4 --dport $port -j REDIRECT --to-ports $other_port"),
    rules("redirects-node-ports-first", "early-nat prerouting",
        "iifname eth0 meta l4proto { tcp, udp } th dport 30000-32767 ct state new redirect to :$other_port", ""),
    rules("redirects-in-a-young-table", "young-nat prerouting",
        "iifname eth0 meta l4proto { tcp, udp } th dport 30000-32767 redirect to :$other_port", ""),
    rules("inserts-redirect", "first-nat prerouting", "", "-i eth0 -p $l4 --dport 30000:32767 -j REDIRECT --to-ports $other_port"),
    rules("inserts-return", "first-nat prerouting", "", "-s $pod -d $balancer_ips -j RETURN"),
    rules("inserts-masquerade", "first-nat prerouting", "", "-s $pod -j KUBE-MARK-MASQ"),
    rules("output-inserts-dnat", "first-nat output", "", "-d $cluster_ips -p $l4 -j DNAT --to-destination $local_pod"),
    rules("appends-redirect", "nat prerouting", "", "-p $l4 --dport 30000:32767 -j REDIRECT --to-ports $other_port"),
    rules("publishes-target-port", "nat prerouting",
        "fib daddr type local meta l4proto { tcp, udp } th dport $port dnat to $local_pod",
        "-m addrtype --dst-type LOCAL -p $l4 --dport $port -j DNAT --to-destination $local_pod"),
    rules("output-diverts-pods", "nat output",
        "$ip daddr $remote_pod dnat to $local_pod", "-d $remote_pod -j DNAT --to-destination $local_pod"),
    rules("nat-replaces-mark", "nat prerouting", "meta mark set ct mark & 0x80", "-j CONNMARK --restore-mark"),
    rules("masquerades-uplink", "nat postrouting", "oifname eth0 meta l4proto { tcp, udp } masquerade", "-o eth0 -p $l4 -j MASQUERADE"),
    rules("masquerades-dnat", "nat postrouting", "ct status dnat masquerade", "-m conntrack --ctstate DNAT -j MASQUERADE"),
    rules("snats-own-sockets", "nat postrouting",
        "meta skuid 0 $ip daddr $local_pod snat to $spare", "-m owner --socket-exists -d $local_pod -j SNAT --to-source $spare"),
    rules("input-snats-pods", "nat input", "$ip saddr $pod snat to $spare", "-s $pod -j SNAT --to-source $spare"),

    rules("forwards-only-dnat", "filter forward",
        "ct state established,related accept\nct status dnat accept\n$ip saddr $pods accept\nreject",
        "-m conntrack --ctstate ESTABLISHED,RELATED,DNAT -j ACCEPT\n-s $pods -j ACCEPT\n-j REJECT"),
    rules("forwards-only-pods", "filter forward",
        "$ip saddr $pods accept\n$ip daddr $pods accept\ndrop", "-s $pods -j ACCEPT\n-d $pods -j ACCEPT\n-j DROP"),
    rules("forwards-nothing", "filter forward", "drop", "-j DROP"),
    rules("forward-drops-invalid", "filter forward", "ct state invalid,untracked drop", "-m conntrack --ctstate INVALID,UNTRACKED -j DROP"),
    rules("forward-drops-link-local", "filter forward",
        "$ip daddr $link_local drop\n$ip saddr $link_local drop", "-d $link_local -j DROP\n-s $link_local -j DROP"),
    rules("forward-rejects-a-pod", "filter forward", "$ip daddr $remote_pod reject", "-d $remote_pod -j REJECT"),
    rules("forward-judges-original-address", "filter forward",
        "ct original $ip daddr $cluster_ips drop", "-m conntrack --ctorigdst $cluster_ips -j DROP"),
    rules("forward-judges-original-port", "filter forward",
        "meta l4proto { tcp, udp } ct original proto-dst $port drop", "-p $l4 -m conntrack --ctorigdstport $port -j DROP"),
    rules("forward-drops-bit-15", "filter forward", "meta mark & 0x8000 != 0 drop", "-m mark --mark 0x8000/0x8000 -j DROP"),
    rules("forward-wants-syn", "filter forward",
        "ct state new tcp flags & syn == 0 drop", "-p tcp ! --syn -m conntrack --ctstate NEW -j DROP"),
    rules("input-admits-replies", "filter input",
        "ct state established,related accept\niif lo accept\nmeta l4proto { tcp, udp } drop",
        "-m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT\n-i lo -j ACCEPT\n-p $l4 -j DROP"),
    rules("input-closes-node-ports", "filter input",
        "ct state new th dport 30000-32767 drop", "-m conntrack --ctstate NEW -p $l4 --dport 30000:32767 -j DROP"),
    rules("output-allow-list", "filter output",
        "ct state established,related accept\n$ip daddr { $pods, $lan } accept\nmeta l4proto { tcp, udp } drop",
        "-m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT\n-d $pods,$lan -j ACCEPT\n-p $l4 -j DROP"),
    rules("output-rejects-owner", "filter output",
        "meta skuid 0 ct state new $ip daddr $pods reject", "-m owner --uid-owner 0 -m conntrack --ctstate NEW -d $pods -j REJECT"),
    rules("output-wants-local-source", "filter output",
        "fib saddr type != local $ip daddr $pods drop", "-m addrtype ! --src-type LOCAL -d $pods -j DROP"),
    rules("output-closes-cluster-ips", "filter output", "$ip daddr $cluster_ips drop", "-d $cluster_ips -j DROP"),
    rules("security-drops-outside", "security forward", "$ip saddr $outside $ip daddr $local_pod drop", "-s $outside -d $local_pod -j DROP"),
];

/// These act on each packet. Those that show something in the DSCP make it visible to the test.
#[rustfmt::skip]
const ON_EVERY_PACKET: &[Rules] = &[
    rules("prerouting-sets-dscp", "mangle prerouting", "$ip dscp set 10", "-j DSCP --set-dscp 10"),
    rules("sets-dscp-by-frontend", "mangle prerouting", "$ip daddr $cluster_ips $ip dscp set 12", "-d $cluster_ips -j DSCP --set-dscp 12"),
    rules("output-sets-dscp", "mangle output", "$ip daddr $cluster_ips $ip dscp set 14", "-d $cluster_ips -j DSCP --set-dscp 14"),
    rules("postrouting-sets-dscp", "mangle postrouting", "$ip saddr $pods $ip dscp set 18", "-s $pods -j DSCP --set-dscp 18"),
    rules("sets-ttl", "mangle forward", "$ip $ttl set 33", ""),
    rules("prerouting-sets-priority", "mangle prerouting", "meta priority set 1:10", ""),
    rules("output-sets-priority", "mangle output",
        "meta l4proto { tcp, udp } meta priority set 1:10", "-p $l4 -j CLASSIFY --set-class 1:10"),
    rules("shows-priority", "mangle postrouting", "meta l4proto { tcp, udp } meta priority != none $ip dscp set 20", ""),
    rules("shows-mark", "mangle forward", "meta mark != 0 $ip dscp set 22", "-m mark ! --mark 0 -j DSCP --set-dscp 22"),
    rules("shows-last-mark", "netdev egress", "meta l4proto { tcp, udp } meta mark != 0 $ip dscp set 26", ""),
    rules("shows-connection-mark", "mangle postrouting", "ct mark != 0 $ip dscp set 28", "-m connmark ! --mark 0 -j DSCP --set-dscp 28"),
    rules("drops-long-packets", "filter forward", "meta length > 1000 drop", "-m length --length 1001:65535 -j DROP"),
];

pub fn all() -> Vec<Setting> {
    let all = ON_FIRST_PACKETS.iter().chain(ON_EVERY_PACKET);
    all.flat_map(Rules::settings).collect()
}

impl Rules {
    fn settings(&self) -> impl Iterator<Item = Setting> {
        let (table, hook) = self.place.split_once(' ').expect("a table and a hook");
        // kube-proxy uses iptables-nft. Legacy's `nat` and `filter` would stand beside its own in no set order.
        let has_legacy = matches!(table, "raw" | "mangle");
        let forms = [
            (!self.nft.is_empty()).then(|| ("nft", self.for_nft(table, hook))),
            (!self.iptables.is_empty())
                .then(|| ("iptables", self.for_iptables("nft", table, hook))),
            (!self.iptables.is_empty() && has_legacy)
                .then(|| ("legacy", self.for_iptables("legacy", table, hook))),
        ];
        forms
            .into_iter()
            .flatten()
            .map(move |(tool, change)| Setting {
                name: format!("{}/{tool}", self.name),
                change,
            })
    }

    /// But for `young-nat`, each priority is a little off iptables', since the order of equal ones depends on which came first.
    fn for_nft(&self, table: &str, hook: &str) -> Change {
        let (kind, priority) = match (table, hook) {
            ("netdev", _) => ("filter", "device eth0 priority 0"),
            ("raw", _) => ("filter", "priority -295"),
            ("mangle", "output") => ("route", "priority -145"),
            ("mangle", _) => ("filter", "priority -145"),
            ("young-nat", _) => ("nat", "priority -100"),
            ("early-nat", _) => ("nat", "priority -105"),
            ("nat", "prerouting" | "output") => ("nat", "priority -95"),
            ("nat", _) => ("nat", "priority 105"),
            ("security", _) => ("filter", "priority 55"),
            _ => ("filter", "priority 5"),
        };
        let family = if table == "netdev" { table } else { "$ip" };
        let (name, rules) = (self.name, self.nft);
        Change::EachFamily {
            apply: format!(
                "nft -f - <<END\ntable {family} {name}-$v {{ chain rules {{ type {kind} hook {hook} {priority}\n{rules}\n}}; }}\nEND"
            ),
            undo: format!("nft delete table {family} {name}-$v"),
        }
    }

    /// The rules go last in their chain, and so after the proxy's, but for those of `first-nat`.
    fn for_iptables(&self, backend: &str, table: &str, hook: &str) -> Change {
        let (table, add) = table
            .strip_prefix("first-")
            .map_or((table, "-A"), |table| (table, "-I"));
        let script = |action| {
            let command = format!(
                "${{ip}}tables-{backend} --wait -t {table} {action} {}",
                hook.to_uppercase()
            );
            let lines = self
                .iptables
                .lines()
                .map(|rule| match rule.contains("$l4") {
                    true => format!("for l4 in tcp udp; do {command} {rule}; done\n"),
                    false => format!("{command} {rule}\n"),
                });
            lines.collect()
        };
        Change::EachFamily {
            apply: script(add),
            undo: script("-D"),
        }
    }
}
