//! Follows a connection's first packet through the maps, as the datapath would.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use proxy_common::tunnel::Forwarding;
use proxy_common::{
    Client, Frontend, FrontendKey, FrontendKind, LocalAddress, Outcome, Protocol, Rule, Service,
    ServiceId, ServiceName, SetKind, Settings, SourceRangeKey, decide,
};

use super::explanation::{Explanation, LeftOut, Stage, Verdict, describe_exclusion, describe_rule};
use super::pick::Picker;
use super::{forwarding, policies};
use crate::agent::query;
use crate::bpf::service_maps::PinnedMaps;
use crate::bpf::state::classify;
use crate::bpf::table::{Entry, Prefix, StoredAddress, Table};
use crate::cli::fast_path::{BY_NETFILTER, FROM_THE_NODE, Obstacles, Reason};
use crate::cli::output::{frontend_type, word};
use crate::model::{ObjectName, PortName};
use crate::plan::{Map, decode_name};

const CHANGED: &str = "the Service is being changed; try again";

pub struct Connection<'a> {
    pub pin_path: &'a Path,
    pub source: IpAddr,
    pub destination: SocketAddr,
    pub protocol: Protocol,
}

impl Connection<'_> {
    pub fn explain<A: StoredAddress>(&self, obstacles: &mut Obstacles) -> Result<Explanation> {
        let [source, address] = [self.source, self.destination.ip()].map(A::from_ip);
        let (source, address) = source
            .zip(address)
            .context("an address is of the other family")?;
        let client = classify(self.pin_path, self.source)?;
        let mut story = self.untouched(client);
        let local: Option<LocalAddress> = self.look_up::<A, _, _>("addresses", &address)?;
        let Some(frontend) = self.frontend(address, local, &mut story)? else {
            if local.is_none() && self.is_cluster_ip(address)? {
                story.conclude(
                    Verdict::Refused,
                    "unused_port",
                    "the address is a ClusterIP, and its Service has no such port",
                );
            }
            return Ok(story);
        };
        let name: ServiceName = self.get("names", frontend.service)?;
        let (name, port) = decode_name(&name).context(CHANGED)?;
        story.service = Some(name.to_string());
        story.port = Some(port.name.clone());
        story.frontend = Some(frontend_type(frontend.kind));
        story.is_to_the_node = local.is_some();
        story.picked_by = frontend.untagged.then_some(Stage::Netfilter);
        // A running agent names the rule.
        story.by_netfilter = frontend.by_netfilter.then(|| match story.transport {
            Protocol::Sctp => "its protocol".into(),
            _ => "a rule that `check` names".into(),
        });
        if frontend.kind == FrontendKind::ClusterIp && local.is_some() {
            let note =
                "this node holds the address, so a local listener would get the connection instead";
            story.notes.push(note.to_owned());
        }

        let settings: Settings = self.get("settings", 0)?;
        if settings.draining {
            story.conclude(
                Verdict::Untouched,
                "draining",
                "`cleanup --drain` is handing this node back",
            );
            return Ok(story);
        }
        if frontend.restricted && !self.is_in_ranges(frontend.service, source)? {
            let reason = "the client is outside loadBalancerSourceRanges";
            story.conclude(Verdict::Dropped, "source_not_allowed", reason);
            return Ok(story);
        }
        let maps = PinnedMaps::open(self.pin_path)?;
        let service: Service = maps
            .get(Map::Services, &frontend.service)?
            .context(CHANGED)?;
        let (outcome, rule) = decide(&frontend, &service, client, settings.masquerade(A::FAMILY));
        let is_drawn = client == Client::Node
            && (self.protocol != Protocol::Tcp || service.session_group != 0);
        story
            .notes
            .extend(policies::notes(&frontend, &service, is_drawn));
        let (verdict, set) = match outcome {
            Outcome::Refuse => (Verdict::Refused, SetKind::Cluster),
            Outcome::Drop => (Verdict::Dropped, SetKind::Local),
            Outcome::Serve { set, source_nat } => {
                let options = service.options;
                let picker = Picker::open(
                    self.pin_path,
                    frontend.service,
                    service,
                    source,
                    self.destination.port(),
                )?;
                let set = picker.pick(set, rule, &mut story)?;
                if !story.backends.is_empty()
                    && story.backends.iter().all(|it| picker.is_full(it))
                    && !is_drawn
                {
                    story.conclude(
                        Verdict::Refused,
                        "backends_full",
                        "every backend that it may use has its max-connections open",
                    );
                    return Ok(story);
                }
                let stays_local = rule == Rule::PreferLocal && set == SetKind::Local;
                let hairpin = story
                    .backend
                    .is_some_and(|backend| backend.ip() == self.source);
                story.source_nat = Some((source_nat && !stays_local) || hairpin);
                story.forwarding = Some(Forwarding::Nat.name());
                let is_external =
                    client == Client::Outside && frontend.kind != FrontendKind::ClusterIp;
                if is_external && options.forwarding != Forwarding::Nat && !frontend.by_netfilter {
                    forwarding::explain::<A>(
                        self.pin_path,
                        &maps,
                        frontend.service,
                        options.forwarding,
                        &mut story,
                    )?;
                }
                story.slow_because = self.obstacle(obstacles, client, &story);
                story.fast_path = Some(story.slow_because.is_none());
                (Verdict::Served, set)
            }
        };
        story.conclude(verdict, &word(rule), describe_rule(rule));
        self.ask_agent(&name, &port, set, rule, &mut story);
        Ok(story)
    }

    /// What keeps it off the fast path, whichever backend it gets.
    fn obstacle(
        &self,
        obstacles: &mut Obstacles,
        client: Client,
        story: &Explanation,
    ) -> Option<Reason> {
        if client == Client::Node {
            return Some(FROM_THE_NODE);
        }
        if story.by_netfilter.is_some() {
            return Some(BY_NETFILTER);
        }

        let first = obstacles.device_towards(self.source);
        let reasons: Option<Vec<_>> = story
            .possible_backends()
            .map(|backend| {
                obstacles.between(
                    first,
                    backend.ip(),
                    self.protocol,
                    [(self.source, 0).into(), story.destination, backend],
                )
            })
            .collect();
        reasons?.into_iter().next()
    }

    fn frontend<A: StoredAddress>(
        &self,
        address: A,
        local: Option<LocalAddress>,
        story: &mut Explanation,
    ) -> Result<Option<Frontend>> {
        let at = |address| {
            let key = FrontendKey::new(address, self.destination.port(), self.protocol);
            self.look_up::<A, _, Frontend>("frontends", &key)
        };
        if let Some(frontend) = at(address)?.filter(|it| it.kind != FrontendKind::NodePort) {
            return Ok(Some(frontend));
        }
        let key = FrontendKey::new(address, self.destination.port(), self.protocol);
        for key in key.of_ranges_near() {
            let range = self.look_up::<A, _, Frontend>("frontends", &key)?;
            match range.filter(|it| it.has_in_range(self.destination.port())) {
Some(_) if local.is_some() => story.notes.push("a Service's range has this port, but a range never takes an address of the node".into()),
Some(range) => return Ok(Some(range)),
None => {}
}
        }
        let node_port = at(A::UNSPECIFIED)?;
        let note = match local {
            _ if node_port.is_none() => return Ok(None),
            Some(local) if local.serves_node_ports => return Ok(node_port),
            Some(_) => {
                "the port is a NodePort, but this address serves none: see --nodeport-addresses"
            }
            None => {
                "the port is a NodePort, but the address is not this node's: ask the node that has it"
            }
        };
        story.notes.push(note.to_owned());
        Ok(None)
    }

    fn is_cluster_ip<A: StoredAddress>(&self, address: A) -> Result<bool> {
        let frontends =
            Table::<FrontendKey<A>, Frontend>::open_family(self.pin_path, "frontends", A::FAMILY)?;
        let mut is_found = false;
        frontends.scan(|key, frontend| {
            is_found |= key.address == address && frontend.kind == FrontendKind::ClusterIp
        })?;
        Ok(is_found)
    }

    fn is_in_ranges<A: StoredAddress>(&self, service: ServiceId, address: A) -> Result<bool> {
        let key = Prefix {
            bits: u8::BITS * size_of::<SourceRangeKey<A>>() as u32,
            key: SourceRangeKey { service, address },
        };
        Ok(self.look_up::<A, _, u8>("source_ranges", &key)?.is_some())
    }

    fn ask_agent(
        &self,
        name: &ObjectName,
        port: &PortName,
        set: SetKind,
        rule: Rule,
        story: &mut Explanation,
    ) {
        let answer = query::ask(self.pin_path, name, port, set);
        let is_node_port = story.frontend == Some(frontend_type(FrontendKind::NodePort));
        let is_this = |frontend: &SocketAddr| match is_node_port {
            true => {
                frontend.ip().is_unspecified()
                    && frontend.is_ipv4() == self.destination.is_ipv4()
                    && frontend.port() == self.destination.port()
            }
            false if *port.name == *crate::model::RANGES => frontend.ip() == self.destination.ip(),
            false => *frontend == self.destination,
        };
        let mut rules = answer.iter().flat_map(|answer| &answer.by_netfilter);
        if let Some((_, rule)) = rules.find(|(frontend, _)| is_this(frontend)) {
            story.by_netfilter = Some(rule.clone());
        }
        match answer {
            Ok(answer) if rule == Rule::NotAnEntryNode => {
                story
                    .reason
                    .extend(answer.closed_because.map(|why| format!(": {why}")));
            }
            Ok(answer) => {
                story
                    .left_out
                    .extend(answer.left_out.into_iter().map(|(address, why)| LeftOut {
                        address,
                        reason: describe_exclusion(why),
                    }));
            }
            Err(error) => story.notes.push(format!(
                "endpoints that are left out are not shown: {error}"
            )),
        }
    }

    fn untouched(&self, client: Client) -> Explanation {
        Explanation {
            destination: self.destination,
            protocol: self.protocol.name(),
            from: self.source,
            client: word(client),
            service: None,
            port: None,
            frontend: None,
            outcome: Verdict::Untouched,
            decision: Verdict::Untouched,
            rule: "no_frontend".to_owned(),
            reason: "no Service has this address and port on this node".to_owned(),
            set: None,
            scheduler: None,
            forwarding: None,
            picked_by: None,
            translated_by: None,
            by_netfilter: None,
            source_nat: None,
            fast_path: None,
            slow_because: None,
            backend: None,
            backends: vec![],
            left_out: vec![],
            seen_as: Default::default(),
            notes: vec![],
            checks: vec![],
            cause: None,
            fix: None,
            tunnels: vec![],
            transport: self.protocol,
            kind_of_client: client,
            is_to_the_node: false,
        }
    }

    fn look_up<A: StoredAddress, K: Entry, V: Entry>(
        &self,
        stem: &str,
        key: &K,
    ) -> Result<Option<V>> {
        Ok(Table::open_family(self.pin_path, stem, A::FAMILY)?.get(key)?)
    }

    fn get<V: Entry>(&self, map: &str, key: u32) -> Result<V> {
        Table::open(self.pin_path, map)?.get(&key)?.context(CHANGED)
    }
}

impl Explanation {
    fn conclude(&mut self, outcome: Verdict, rule: &str, reason: &str) {
        (self.decision, self.rule, self.reason) = (outcome, rule.to_owned(), reason.to_owned());
    }
}
