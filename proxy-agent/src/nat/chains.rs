//! The chains that do DNAT by the sets' elements. They are the same whatever the Services.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net};
use libc::{NF_ACCEPT, NF_DROP, NF_IP_PRI_NAT_SRC, NF_IP_PRI_RAW};
use netlink_packet_netfilter::nftables::InetHookNumber::{Forward, LocalOut, PostRouting};
use proxy_common::metadata::tag;
use proxy_common::{Client, Family, SetKind};

use super::hooks::{self, Hook, OUTPUT, PREROUTING};
use super::layout::{Chain, Layout};
use super::lease;
use super::sets::{Store, client_name, in_family, own_set};
use super::settings::{PodSign, Settings};
use crate::host::kernel::families;
use crate::netfilter::expression::*;
use crate::netfilter::nftables::{self, Base, Part};
use crate::netfilter::xt;
use crate::plan::nat::draw::{self, BUCKETS, NODES_OWN};
use crate::plan::nat::{CLIENTS, Set};

/// The one filter chain that stays in a forwarded packet's way, where others have one.
const FORWARDED: &str = "forwarded";
const BEFORE_FORWARD: Base = Base::filter(Forward, NF_IP_PRI_RAW);

/// How long a first packet may take from `PREROUTING` to `POSTROUTING`, as through a queue.
const CLIENT_SECONDS: u64 = 5;

/// How a packet's frontend is looked up.
#[derive(Clone, Copy)]
pub struct Lookup {
    pub family: Family,
    pub by: By,
}

/// In the order in which they are searched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum By {
    Address,
    /// Its elements have the unspecified address.
    NodePort,
    Range,
}

pub fn layout(settings: Settings) -> Layout {
    let mut layout = Layout::default();
    lease::add_to(&mut layout);
    for hook in hooks::BOTH {
        hook.add_to(&mut layout, settings, |family| {
            Lookup::by_address(family).is_in(Set::ClusterIps)
        });
    }
    add_picked_hairpin(&mut layout, settings);
    for &family in settings.drops_invalid {
        layout.base_chain(FORWARDED, BEFORE_FORWARD).rule(
            "NAT would pass over it",
            [
                is_family(family),
                in_state(xt::INVALID),
                vec![decide(NF_DROP)],
            ],
        );
    }
    if !settings.has_forward_rules {
        layout.unwanted.push(FORWARDED.into());
    }
    for family in families() {
        layout
            .sets
            .extend(Store::all(family, false).map(Store::definition));
        layout.sets.extend(
            Store::all(family, true)
                .filter(|_| settings.has_ranges)
                .map(Store::definition),
        );
        add_hairpin(&mut layout, family, settings);
        for by in [By::Address, By::NodePort]
            .into_iter()
            .chain(settings.has_ranges.then_some(By::Range))
        {
            let lookup = Lookup { family, by };
            lookup.add_search(&mut layout, settings);
            for client in CLIENTS {
                lookup.add_client(&mut layout, client, settings);
            }
            for set in [SetKind::Cluster, SetKind::Local] {
                lookup.add_draw(&mut layout, set);
            }
        }
        add_unused_ports(&mut layout, family, settings);
    }
    layout
}

/// For a packet to a ClusterIP that no frontend has taken. Routed on, it could loop.
fn add_unused_ports(layout: &mut Layout, family: Family, settings: Settings) {
    let is_at = |set| {
        [
            is_family(family),
            vec![
                destination_address(family),
                is_in(&Lookup::by_address(family).name(set)),
            ],
        ]
        .concat()
    };
    let unused = in_family("unused", family);
    for hook in hooks::BOTH {
        layout.chain(hook.search).rule(
            "no frontend of a ClusterIP",
            [is_at(Set::Addresses), is_not_local(), go_to(&unused)],
        );
    }
    let own = settings
        .network
        .primary_addresses
        .iter()
        .find(|&&ip| Family::of(ip) == family);
    // A redirect needs an address on the packet's device, which a pod's veth may lack.
    let to_node = own.map_or_else(
        || vec![expression("redir", &[])],
        |&ip| vec![value(&octets(ip)), dnat(family, false)],
    );
    layout
        .chain(&unused)
        .rule(
            "the node answers a ping",
            [is_at(Set::Pinged), is_echo_request(family), to_node],
        )
        .rule("refuse", [reset()])
        .rule("refuse", [port_unreachable()]);
}

/// A program that picks the client as its own backend says so in the tag.
fn add_picked_hairpin(layout: &mut Layout, settings: Settings) {
    let is_hairpin = has_tag(tag::KIND | tag::HAIRPIN, tag::PICKED | tag::HAIRPIN);
    let plain_tag = vec![
        meta(libc::NFT_META_PRIORITY),
        mask(&(!tag::HAIRPIN).to_ne_bytes(), &[0; 4]),
        set_meta(libc::NFT_META_PRIORITY),
    ];
    let masquerade = set_mark(settings.options.masquerade_mark, true).into();
    layout.chain(PREROUTING.search).rule(
        "a backend reaches itself",
        [is_hairpin, plain_tag, masquerade],
    );
}

/// A backend that draws itself needs SNAT. No rule can compare two addresses, so each client's goes
/// into a set twice over, where a packet's source and destination are then looked up.
///
/// That is known only after the DNAT, which no `nat` chain follows before `POSTROUTING`. So where others' rules
/// could miss the mark on the way there, a filter chain sets it.
fn add_hairpin(layout: &mut Layout, family: Family, settings: Settings) {
    const WHAT: &str = "a backend has reached itself";
    let mark = settings.options.masquerade_mark;
    let (key, kind) = (
        vec![Part::Address(family); 2],
        nftables::SetKind::Dynamic(CLIENT_SECONDS),
    );
    layout.sets.push(own_set(clients(family), key, kind));
    let lookup = vec![
        source_address(family),
        destination_address_into(family, after_address(family)),
        is_in(&clients(family)),
    ];
    let mut is_to_itself = [is_first_after_dnat(), is_family(family), lookup].concat();
    if settings.has_forward_rules {
        let steps = [is_to_itself.clone(), set_mark(mark, true).into()];
        layout
            .base_chain(FORWARDED, BEFORE_FORWARD)
            .rule(WHAT, steps);
        // That leaves the node, which is not forwarded to itself.
        is_to_itself.extend(is_local());
    }
    let base = Base::nat(PostRouting, NF_IP_PRI_NAT_SRC - 2);
    let steps = [lacks_mark(mark), is_to_itself, vec![masquerade()]];
    layout.base_chain("hairpin", base).rule(WHAT, steps);
}

/// With `meta l4proto` in a set of ranges, nft 1.0.6 cannot load the rule that it has listed.
fn protocol_for_ranges(register: i32) -> netlink_packet_netfilter::nftables::Expressions {
    ct_into(libc::NFT_CT_PROTOCOL, register)
}

fn clients(family: Family) -> String {
    in_family("clients", family)
}

pub fn loopback(family: Family) -> IpNet {
    match family {
        Family::V4 => Ipv4Net::new_assert(Ipv4Addr::LOCALHOST, 8).trunc().into(),
        Family::V6 => IpNet::V6(Ipv6Addr::LOCALHOST.into()),
    }
}

impl Lookup {
    fn by_address(family: Family) -> Self {
        Self {
            family,
            by: By::Address,
        }
    }

    /// Leads from each hook's search to the chain for the packet's kind of client.
    fn add_search(self, layout: &mut Layout, settings: Settings) {
        let family = self.family;
        let (sorter, node) = (
            self.chain(PREROUTING.search),
            self.client_chain(Client::Node),
        );
        for (hook, next) in [(PREROUTING, &sorter), (OUTPUT, &node)] {
            self.add_frontends(layout.chain(hook.search), &hook, &go_to(next), settings);
            if hook.waits(family, settings) {
                let mark = settings.options.masquerade_mark;
                let wait = [set_connection_mark(mark, true), vec![decide(NF_ACCEPT)]].concat();
                self.add_frontends(layout.chain(hook.search_ahead), &hook, &wait, settings);
            }
        }
        let rules = layout.chain(&sorter);
        for sign in settings.pod_signs(family) {
            let is_pods = match sign {
                PodSign::Source(range) => in_range(source_address(family), range, true),
                PodSign::Device(name) => vec![meta(libc::NFT_META_IIFNAME), equals(&name)],
            };
            let next = go_to(&self.client_chain(Client::Pod));
            rules.rule("from a pod", [is_family(family), is_pods, next]);
        }
        let next = go_to(&self.client_chain(Client::Outside));
        rules.rule("from outside", [next]);
    }

    /// Rules that do `then` with a packet for a frontend.
    fn add_frontends(self, rules: &mut Chain, hook: &Hook, then: &Steps, settings: Settings) {
        let family = self.family;
        if self.by != By::NodePort {
            // A range never takes an address of the node's.
            let may_take = if self.by == By::Range {
                is_not_local()
            } else {
                Steps::new()
            };
            for (what, set) in [
                ("a ClusterIP", Set::ClusterIps),
                ("an external IP", Set::External),
            ] {
                rules.rule(what, [self.is_in(set), may_take.clone(), then.clone()]);
            }
            return;
        }
        let destination = || destination_address(family);
        let may_be_loopback =
            hook.number == LocalOut && family == Family::V4 && settings.serves_localhost();
        for range in settings.node_port_ranges(family) {
            let mut is_served = in_range(destination(), range, true);
            if !may_be_loopback {
                is_served.extend(in_range(destination(), loopback(family), false));
            }
            let is_node_port = self.is_in(Set::External);
            rules.rule(
                "a NodePort",
                [is_node_port, is_served, is_local(), then.clone()],
            );
        }
    }

    fn add_client(self, layout: &mut Layout, client: Client, settings: Settings) {
        let (family, mark) = (self.family, settings.options.masquerade_mark);
        let rules = layout.chain(&self.client_chain(client));
        let clear_mark = || Steps::from(set_mark(mark, false));
        let set_mark = || Steps::from(set_mark(mark, true));
        let tag = || vec![meta_into(libc::NFT_META_PRIORITY, self.last_register())];
        let is_not_in = |set| vec![is_not_in(&self.name(set))];
        if self.by != By::NodePort {
            let key = vec![
                destination_address(family),
                protocol_for_ranges(after_address(family)),
                destination_port(after_address(family) + 1),
                source_address_into(family, self.last_register()),
            ];
            rules.rule(
                "outside its source ranges",
                [
                    self.is_in(Set::Restricted),
                    key,
                    is_not_in(Set::SourceRanges),
                    vec![decide(NF_DROP)],
                ],
            );
        }
        if client == Client::Node {
            rules.rule("all are full", [has_tag(u32::MAX, tag::FULL), reset()]);
        }
        let is_refused = || self.is_in(Set::Refused(client));
        let is_masqueraded = || self.is_in(Set::Masqueraded(client));
        let is_far = vec![is_in(&self.name(Set::FarPicks))];
        rules
            .rule("refuse", [is_refused(), reset()])
            .rule("refuse", [is_refused(), port_unreachable()])
            .rule(
                "masquerade",
                [
                    is_masqueraded(),
                    self.key(),
                    is_not_in(Set::PrefersLocal),
                    set_mark(),
                ],
            )
            .rule(
                "masquerade past the local backends",
                [self.key(), tag(), is_far, is_masqueraded(), set_mark()],
            );
        for sign in settings.pod_signs(family) {
            // The node may send from its address on the pods' bridge, and kube-proxy then takes it for a pod.
            if let (Client::Node, PodSign::Source(range)) = (client, sign) {
                let is_from_pods = in_range(source_address(family), range, true);
                let pods_keep_theirs = is_not_in(Set::Masqueraded(Client::Pod));
                rules.rule(
                    "from an address among the pods'",
                    [
                        is_masqueraded(),
                        is_from_pods,
                        self.key(),
                        pods_keep_theirs,
                        clear_mark(),
                    ],
                );
            }
        }
        if client == Client::Node && self.by != By::NodePort {
            // While `kube-ipvs0` has a ClusterIP, the node sends from it, and no reply could come back.
            let mut is_from_it = vec![source_address(family)];
            is_from_it.extend(self.protocol_and_port());
            is_from_it.push(is_in(&self.name(Set::ClusterIps)));
            rules.rule(
                "masquerade the ClusterIP",
                [is_family(family), is_from_it, set_mark()],
            );
        }
        let note_client = vec![
            source_address(family),
            source_address_into(family, after_address(family)),
            update(&clients(family)),
        ];
        rules
            .rule(
                "it may reach itself",
                [lacks_mark(mark), is_family(family), note_client],
            )
            .rule("picked", [self.translate(Set::Picks, tag())]);
        if client == Client::Node {
            let number = vec![random(1, NODES_OWN, self.last_register())];
            rules.rule("the node's own", [self.translate(Set::Draws, number)]);
        }
        let [local, cluster] = [SetKind::Local, SetKind::Cluster].map(|set| self.draw_chain(set));
        rules
            .rule("local", [self.is_in(Set::Local(client)), go_to(&local)])
            .rule("any", [go_to(&cluster)]);
    }

    fn add_draw(self, layout: &mut Layout, set: SetKind) {
        let (rules, register) = (layout.chain(&self.draw_chain(set)), self.last_register());
        let bucket = source_hash(self.family, BUCKETS, draw::first_bucket(set), register);
        rules.rule("by its address", [self.translate(Set::Draws, bucket)]);
        for modulus in draw::moduli() {
            let slot = vec![random(modulus, draw::first_slot(set), register)];
            rules.rule("at random", [self.translate(Set::Draws, slot)]);
        }
        rules.rule("no backend", [vec![decide(NF_DROP)]]);
    }

    fn chain(self, stem: &str) -> String {
        let kind = match self.by {
            By::Address => "address",
            By::NodePort => "port",
            By::Range => "range",
        };
        in_family(&format!("{stem}-{kind}"), self.family)
    }

    fn client_chain(self, client: Client) -> String {
        self.chain(&format!("{}-to", client_name(client)))
    }

    fn draw_chain(self, set: SetKind) -> String {
        self.chain(match set {
            SetKind::Local => "draw-local-for",
            _ => "draw-for",
        })
    }

    /// Loads the frontend, with which every key starts.
    fn key(self) -> Steps {
        [self.address(), self.protocol_and_port()].concat()
    }

    pub fn address(self) -> Steps {
        let mut steps = is_family(self.family);
        steps.push(destination_address(self.family));
        let zero = vec![0; usize::from(loopback(self.family).max_prefix_len() / 8)];
        steps.extend((self.by == By::NodePort).then(|| mask(&zero, &zero)));
        steps
    }

    fn protocol_and_port(self) -> Steps {
        let register = after_address(self.family);
        let protocol = match self.by {
            By::Range => protocol_for_ranges(register),
            _ => meta_into(libc::NFT_META_L4PROTO, register),
        };
        vec![protocol, destination_port(register + 1)]
    }

    pub fn name(self, set: Set) -> String {
        Store {
            family: self.family,
            set,
            has_ranges: self.by == By::Range,
        }
        .name()
    }

    /// For what follows the frontend in a key.
    fn last_register(self) -> i32 {
        after_address(self.family) + 2
    }

    pub fn is_in(self, set: Set) -> Steps {
        [self.key(), vec![is_in(&self.name(set))]].concat()
    }

    /// The next rule is tried if the map has no backend for this `choice`.
    fn translate(self, map: Set, choice: Steps) -> Steps {
        let map = self.name(map);
        let translation = vec![look_up(&map), dnat(self.family, self.by != By::Range)];
        [self.key(), choice, translation].concat()
    }
}
