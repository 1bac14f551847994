//! One thing that somebody has set up on a node, and how it is done and undone.

use std::io;

use proxy_lab::address::{BALANCER_IPS, CLUSTER_IPS, LAN, PODS, SPARE};
use socket2::Socket;

use crate::support::*;

/// Where the first node and its second pod also listen, for rules that redirect.
pub const OTHER_PORT: u16 = 8001;

pub struct Setting {
    pub name: String,
    pub change: Change,
}

pub enum Change {
    /// Scripts for the node, which run once for each family, with the [`variables`] of that family.
    EachFamily {
        apply: String,
        undo: String,
    },
    Once {
        apply: &'static str,
        undo: &'static str,
    },
    /// Paths under `/proc/sys/net`.
    Sysctls(&'static [&'static str], &'static str),
    /// For every client.
    Socket(fn(&Socket, Request) -> io::Result<()>),
    Request(fn(&Host, &mut Request)),
}

/// A script.
pub struct Undo(String);

impl Setting {
    pub fn apply(&self, lab: &Lab) -> Result<Undo> {
        let each_family = |script: &str| -> String {
            lab.families()
                .map(|family| format!("{}\n{script}\n", variables(lab, family)))
                .collect()
        };
        let (apply, undo) = match &self.change {
            Change::EachFamily { apply, undo } => (each_family(apply), each_family(undo)),
            Change::Once { apply, undo } => (apply.to_string(), undo.to_string()),
            Change::Sysctls(paths, value) => {
                let names = Vec::from_iter(paths.iter().map(|path| format!("net/{path}")));
                let old = lab.nodes[0]
                    .sh(format!("sysctl {}", names.join(" ")))?
                    .replace(" = ", "=")
                    .replace('\n', " ");
                let new =
                    Vec::from_iter(names.iter().map(|name| format!("{name}={value}"))).join(" ");
                (format!("sysctl -qw {new}"), format!("sysctl -qw {old}"))
            }
            Change::Socket(_) | Change::Request(_) => return Ok(Undo(String::new())),
        };
        lab.nodes[0].sh(apply).context(self.name.clone())?;
        Ok(Undo(undo))
    }

    pub fn change_request(&self, client: &Host, request: &mut Request) {
        if let Change::Request(change) = self.change {
            change(client, request);
        }
    }

    pub fn change_socket(&self, socket: &Socket, request: Request) -> io::Result<()> {
        match self.change {
            Change::Socket(change) => change(socket, request),
            _ => Ok(()),
        }
    }
}

impl PartialEq for Setting {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Undo {
    pub fn run(self, lab: &Lab) -> Result<()> {
        lab.nodes[0].sh(self.0).map(drop)
    }
}

fn variables(lab: &Lab, family: Family) -> String {
    let [node, there, _] = &lab.nodes;
    let words = [
        ("v", "4", "6"),
        ("ip", "ip", "ip6"),
        ("ttl", "ttl", "hoplimit"),
        ("nodad", "", "nodad"),
        ("link_local", "169.254.0.0/16", "100::/64"),
    ];
    let ranges = [
        ("pods", PODS),
        ("lan", LAN),
        ("cluster_ips", CLUSTER_IPS),
        ("balancer_ips", BALANCER_IPS),
    ];
    let addresses = [
        ("node", node.ip),
        ("pod", node.pods[0].ip),
        ("local_pod", node.pods[1].ip),
        ("remote_pod", there.pods[0].ip),
        ("remote_node", there.ip),
        ("outside", lab.outside.ip),
        ("gateway", lab.router.ip),
        ("spare", SPARE.host(1)),
    ];
    let words = words.map(|(name, v4, v6)| format!("{name}={}", family.pick(v4, v6)));
    let ranges = ranges.map(|(name, range)| format!("{name}={}", range.cidr(family)));
    let addresses = addresses.map(|(name, ip)| format!("{name}={}", ip[family]));
    let ports = [format!("port={SERVER_PORT} other_port={OTHER_PORT}")];
    [&words[..], &ranges, &addresses, &ports].concat().join(" ")
}
