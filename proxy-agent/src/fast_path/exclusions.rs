//! The traffic that stays on the stack, each with the rule or the setting that needs its every packet.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use ipnet::IpNet;
use proxy_common::fast_path::{Exclusion, MOST_EXCLUSIONS, Traffic};
use proxy_common::{Address, Family, Protocol, Tuple, V4, V6};

use crate::bpf::table::StoredAddress;
use crate::host::sysctls::{conntrack_sysctl, get};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excluded {
    pub exclusion: Exclusion,
    pub by: String,
}

pub fn has_accounting(host_root: &Path) -> bool {
    get(&conntrack_sysctl(host_root, "acct")).is_some_and(|value| value != 0)
}

/// No more than the programs have room for.
pub fn gather(rules: &[(Exclusion, String)], has_accounting: bool) -> Vec<Excluded> {
    let accounting = (Exclusion::of_all(u32::MAX), "nf_conntrack_acct".into());
    let all = has_accounting
        .then_some(accounting)
        .into_iter()
        .chain(rules.iter().cloned());
    let mut all = Vec::from_iter(all.map(|(exclusion, by)| Excluded { exclusion, by }));
    // A policy engine has such a rule for each pod, but only for what is new. So that kind is widened first.
    for traffic in [
        Traffic::UnansweredUdp,
        Traffic::Tunnel,
        Traffic::Udp,
        Traffic::Tcp,
    ] {
        let bits = Family::ALL
            .iter()
            .fold(0, |bits, &family| bits | traffic.bit(family));
        if all.len() > MOST_EXCLUSIONS as usize
            && let Some(first) = all.iter().find(|it| it.exclusion.traffic & bits != 0)
        {
            let by = format!("{} and many more", first.by);
            all.iter_mut().for_each(|it| it.exclusion.traffic &= !bits);
            all.retain(|it| it.exclusion.traffic != 0);
            let exclusion = Exclusion::of_all(bits);
            all.push(Excluded { exclusion, by });
        }
    }
    all
}

impl Excluded {
    /// Whether it may touch a connection that has been answered.
    pub fn covers(&self, protocol: Protocol, [client, frontend, backend]: [SocketAddr; 3]) -> bool {
        fn tuple<A: StoredAddress>(from: SocketAddr, to: SocketAddr) -> Option<Tuple<A>> {
            Some(Tuple {
                source: A::from_ip(from.ip())?,
                source_port: from.port(),
                ..Tuple::towards(A::from_ip(to.ip())?, to.port(), Protocol::Tcp)
            })
        }
        let traffic = if protocol == Protocol::Tcp {
            Traffic::Tcp
        } else {
            Traffic::Udp
        };
        let traffic = traffic.bit(Family::of(client.ip()));
        let v4 = tuple::<V4>(client, frontend).zip(tuple(client, backend));
        let v6 = tuple::<V6>(client, frontend).zip(tuple(client, backend));
        v4.is_some_and(|(before, after)| self.exclusion.covers(traffic, &before, &after))
            || v6.is_some_and(|(before, after)| self.exclusion.covers(traffic, &before, &after))
    }

    fn has(&self, traffic: Traffic) -> bool {
        (Family::ALL.iter()).any(|&family| self.exclusion.traffic & traffic.bit(family) != 0)
    }

    fn network(&self) -> Option<IpNet> {
        let Exclusion {
            network,
            mask,
            traffic,
            ..
        } = self.exclusion;
        let is_v4 = Traffic::ALL
            .iter()
            .any(|it| traffic & it.bit(Family::V4) != 0);
        let address: IpAddr = match is_v4 {
            true => V4::from_words(network).to_ip(),
            false => V6::from_words(network).to_ip(),
        };
        let len = mask.iter().map(|word| word.count_ones() as u8).sum();
        IpNet::new(address, len).ok().filter(|_| len != 0)
    }
}

/// As "TCP, UDP of 10.0.0.7/32 on port 80".
impl fmt::Display for Excluded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kinds = [
            self.has(Traffic::Tcp).then_some("TCP"),
            (self.has(Traffic::Udp).then_some("UDP"))
                .or(self.has(Traffic::UnansweredUdp).then_some("unanswered UDP")),
            self.has(Traffic::Tunnel).then_some("the tunnel"),
        ];
        f.write_str(&Vec::from_iter(kinds.into_iter().flatten()).join(", "))?;
        if let Some(network) = self.network() {
            write!(f, " of {network}")?;
        }
        match self.exclusion.ports {
            [0, u16::MAX] => Ok(()),
            [first, last] if first == last => write!(f, " on port {first}"),
            [first, last] => write!(f, " on ports {first}-{last}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::by_netfilter::others_rules;
    use crate::netfilter::firewall::tests::{IPTABLES, at, node_with};

    /// Whether TCP and UDP to the backend's port 8080 stay on the stack, and then the same for a stranger's port 53.
    fn kept(script: &str, family: Family) -> [bool; 4] {
        node_with(script, family);
        let all = gather(
            &others_rules("/nonexistent".as_ref(), false)
                .unwrap()
                .per_packet_rules(4790),
            false,
        );
        let is_kept = |protocol, backend, port| {
            let ends = [("NODE_IP", 40000), ("CLUSTER_IP", 80), (backend, port)];
            let ends = ends.map(|(word, port)| at(word, port, family));
            all.iter().any(|it| it.covers(protocol, ends))
        };
        let both =
            |backend, port| [Protocol::Tcp, Protocol::Udp].map(|it| is_kept(it, backend, port));
        [both("BACKEND", 8080), both("STRANGER", 53)]
            .as_flattened()
            .try_into()
            .unwrap()
    }

    const NOTHING: [bool; 4] = [false; 4];
    const ALL: [bool; 4] = [true; 4];
    const TO_BACKEND: [bool; 4] = [true, true, false, false];
    const TCP_TO_BACKEND: [bool; 4] = [true, false, false, false];

    #[test]
    #[ignore = "needs root"]
    fn a_rule_in_iptables_keeps_what_can_get_to_it() {
        const ESTABLISHED: &str = "-A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT";
        for (rules, expected) in [
            (&["-A FORWARD -m limit --limit 100/s -j ACCEPT"][..], ALL),
            (
                &[ESTABLISHED, "-A FORWARD -m limit --limit 100/s -j LOG"],
                NOTHING,
            ),
            (
                &["-A FORWARD -d BACKEND -m length --length 500:600 -j DROP"],
                TO_BACKEND,
            ),
            (&["-A FORWARD -s PODS"], TO_BACKEND),
            (&["-A FORWARD -s PODS -j ACCEPT"], NOTHING),
            (
                &[
                    "-N inner",
                    "-A inner -j NFQUEUE",
                    "-A FORWARD -p tcp --dport 8080 -j inner",
                ],
                TCP_TO_BACKEND,
            ),
            (
                &["-t mangle -A POSTROUTING -s PODS -j DSCP --set-dscp 46"],
                TO_BACKEND,
            ),
            (
                &["-t mangle -A FORWARD -p tcp --tcp-flags SYN,RST SYN -j TCPMSS --set-mss 1200"],
                NOTHING,
            ),
            (
                &["-A FORWARD -p tcp --tcp-flags PSH PSH -j DROP"],
                [true, false, true, false],
            ),
            (
                &[
                    "-t mangle -A FORWARD -j CLASSIFY --set-class 1:10",
                    "-t mangle -A FORWARD -j MARK --set-mark 7",
                ],
                NOTHING,
            ),
            (
                &["-t raw -A PREROUTING -p tcp --dport 8080 -j CT --helper ftp"],
                TCP_TO_BACKEND,
            ),
            (&["-A INPUT -m limit --limit 1/s -j LOG"], NOTHING),
        ] {
            for (tool, family) in IPTABLES {
                let script = String::from_iter(rules.iter().map(|rule| format!("{tool} {rule}\n")));
                assert_eq!(kept(&script, family), expected, "{script}");
            }
        }
    }

    #[test]
    #[ignore = "needs root"]
    fn a_rule_in_nftables_keeps_what_can_get_to_it() {
        for (rules, expected) in [
            (
                "ct state vmap { established: accept }; limit rate 5/second log",
                NOTHING,
            ),
            ("IP_WORD daddr BACKEND quota over 1 mbytes drop", TO_BACKEND),
            ("tcp dport 8000-8999 counter", TCP_TO_BACKEND),
            ("meta length > 1000 drop", ALL),
            ("numgen random mod 100 < 5 drop", ALL),
            ("ct bytes > 1000000 meta mark set 7", ALL),
            ("IP_WORD ecn ce drop", ALL),
            (
                "IP_WORD dscp ef counter drop; ether saddr 02:00:00:00:00:01 log drop",
                NOTHING,
            ),
        ] {
            for family in Family::ALL {
                let chain = format!("chain c {{ type filter hook forward priority 0; {rules}; }}");
                assert_eq!(
                    kept(&format!("nft 'table inet t {{ {chain}; }}'"), family),
                    expected,
                    "{rules}"
                );
            }
        }
    }

    #[test]
    fn many_rules_for_new_flows_leave_answered_ones_alone() {
        let rule = |port| {
            let traffic = Traffic::UnansweredUdp.bit(Family::V4);
            (
                Exclusion {
                    ports: [port; 2],
                    ..Exclusion::of_all(traffic)
                },
                "a rule".into(),
            )
        };
        let all = gather(&Vec::from_iter((1..=200).map(rule)), false);
        assert_eq!(
            Vec::from_iter(all.iter().map(Excluded::to_string)),
            ["unanswered UDP"]
        );
    }
}
