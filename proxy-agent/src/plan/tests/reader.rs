//! Reads the maps as the datapath does, with none of the plan's code, and panics where a packet
//! would go wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use proxy_common::tunnel::{Forwarding, LocalBackendKey, backend_id};
use proxy_common::{
    BackendKey, Frontend, FrontendKey, MAGLEV_CHUNK, MAGLEV_SIZE, MOST_SORTED_SLOTS, Member,
    Protocol, Scheduler, Service, ServiceId, ServiceName, Set, SetKind, Slot, SlotKey,
    SourceRangeKey, Stored, V4, V6, stride,
};

use super::fake::Contents;
use crate::bpf::table::{Entry, Prefix, StoredAddress};
use crate::plan::Map;

/// What the maps mean: all of them but the ids, the generations and the order of unordered slots.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meaning {
    pub frontends: BTreeMap<(SocketAddr, Protocol), (String, Frontend)>,
    pub ports: BTreeMap<String, Port>,
    pub entries: BTreeMap<Map, usize>,
    /// These two are by port and backend, and depend on the way that led here. A deleted port has no name.
    pub join_times: BTreeMap<(String, SocketAddr), u32>,
    pub deadlines: BTreeMap<(String, SocketAddr), u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub service: Service,
    pub sets: [Vec<(SocketAddr, u16)>; 4],
    /// For each entry of a Maglev table, its backend's place in the sorted set.
    pub tables: Vec<Vec<u8>>,
    /// Under `wrr`, each backend's turns in a round.
    pub turns: Vec<BTreeMap<SocketAddr, i64>>,
    /// Whether each is in each set, and its node.
    pub members: BTreeMap<SocketAddr, ([bool; 4], Option<IpAddr>)>,
    pub local_backends: BTreeSet<SocketAddr>,
    pub ranges: BTreeSet<IpNet>,
}

impl Port {
    pub fn backends(&self, kind: SetKind) -> BTreeSet<SocketAddr> {
        self.sets[kind as usize].iter().map(|slot| slot.0).collect()
    }
}

pub fn read(contents: &Contents) -> Meaning {
    let mut meaning = Meaning::default();
    let reader = Reader(contents);
    reader.family::<V4>(&mut meaning);
    reader.family::<V6>(&mut meaning);
    for (&map, entries) in contents {
        if !matches!(map, Map::FrontendPorts | Map::Draining(_)) && !entries.is_empty() {
            meaning.entries.insert(map, entries.len());
        }
    }
    meaning
}

struct Reader<'a>(&'a Contents);

impl Reader<'_> {
    fn bytes(&self, map: Map, key: &impl Stored) -> &[u8] {
        let value = self.0.get(&map).and_then(|map| map.get(key.as_bytes()));
        value.unwrap_or_else(|| panic!("{map} lacks {:?}", key.as_bytes()))
    }

    fn get<V: Entry>(&self, map: Map, key: &impl Stored) -> V {
        parse(self.bytes(map, key))
    }

    fn all<K: Entry, V: Entry>(&self, map: Map) -> impl Iterator<Item = (K, V)> {
        let entries = self.0.get(&map).into_iter().flatten();
        entries.map(|(key, value)| (parse(key), parse(value)))
    }

    fn name(&self, id: ServiceId) -> (String, ServiceName) {
        let name: ServiceName = self.get(Map::Names, &id);
        let text = str::from_utf8(&name.text).unwrap().trim_end_matches('\0');
        (
            format!("{text} {:?} {:?}", name.protocol, name.family),
            name,
        )
    }

    fn family<A: StoredAddress>(&self, meaning: &mut Meaning) {
        for (id, service) in self.all::<ServiceId, Service>(Map::Services) {
            let (text, name) = self.name(id);
            if name.family == A::FAMILY {
                let port = self.port::<A>(id, service, name.protocol);
                assert_eq!(meaning.ports.insert(text, port), None, "a port has two ids");
            }
        }
        let backend = |key: BackendKey<A>| {
            let mut ids = self.all::<ServiceId, ServiceName>(Map::Names);
            let name = ids
                .any(|(id, _)| id == key.service)
                .then(|| self.name(key.service).0);
            (
                name.unwrap_or_default(),
                SocketAddr::new(key.address.to_ip(), key.port),
            )
        };
        let members = self.all::<_, Member<A>>(Map::Members(A::FAMILY));
        let slow = members.filter(|(_, member)| member.joined != 0);
        meaning
            .join_times
            .extend(slow.map(|(key, member)| (backend(key), member.joined)));
        let deadlines = self.all::<_, u32>(Map::Draining(A::FAMILY));
        meaning
            .deadlines
            .extend(deadlines.map(|(key, at)| (backend(key), at)));
        for (key, frontend) in self.all::<FrontendKey<A>, Frontend>(Map::Frontends(A::FAMILY)) {
            assert_eq!(self.get::<u8>(Map::FrontendPorts, &u32::from(key.port)), 1);
            let (text, _) = self.name(frontend.service);
            assert!(meaning.ports.contains_key(&text), "{key:?} leads nowhere");
            let address = SocketAddr::new(key.address.to_ip(), key.port);
            let frontend = Frontend {
                service: 0,
                ..frontend
            };
            meaning
                .frontends
                .insert((address, key.protocol), (text, frontend));
        }
    }

    fn port<A: StoredAddress>(
        &self,
        id: ServiceId,
        mut service: Service,
        protocol: Protocol,
    ) -> Port {
        let members: BTreeMap<_, _> = self
            .all::<BackendKey<A>, Member<A>>(Map::Members(A::FAMILY))
            .filter(|(key, _)| key.service == id)
            .map(|(key, member)| {
                let sets = SetKind::ALL.map(|kind| member.is_in(kind));
                let node = member.node().map(|node| node.to_ip());
                (SocketAddr::new(key.address.to_ip(), key.port), (sets, node))
            })
            .collect();
        let local_backends = self
            .all::<LocalBackendKey, Slot<A>>(Map::LocalBackends(A::FAMILY))
            .filter(|(key, slot)| {
                key.service == id && key.id == backend_id(&slot.address, slot.port)
            })
            .map(|(_, slot)| SocketAddr::new(slot.address.to_ip(), slot.port))
            .collect();
        let ranges = self
            .all::<Prefix<SourceRangeKey<A>>, u8>(Map::SourceRanges(A::FAMILY))
            .filter(|(prefix, _)| prefix.key.service == id)
            .map(|(prefix, _)| {
                IpNet::new_assert(prefix.key.address.to_ip(), prefix.bits as u8 - 32)
            })
            .collect();
        let (mut tables, mut turns) = (Vec::new(), Vec::new());
        let sets = SetKind::ALL.map(|kind| {
            let set = service.set(kind);
            let key = |index| SlotKey::new(id, kind, set.generation, index);
            let in_order = self.slots::<A>(key, set, service.scheduler);
            let mut slots = Vec::from_iter(in_order.iter().map(|slot| (slot.0, slot.1)));
            slots.sort_unstable();
            if service.scheduler == Scheduler::WeightedRoundRobin && set.count > 0 {
                turns.push(turns_in(set, &in_order));
            }
            if protocol == Protocol::Udp
                || service.affinity_seconds != 0
                || service.options.is_timed()
                || service.options.forwarding != Forwarding::Nat
            {
                let is_member = |address| {
                    members
                        .get(address)
                        .is_some_and(|m| m.0[kind as usize] || kind == SetKind::Backup)
                };
                assert!(
                    slots.iter().all(|slot| is_member(&slot.0)),
                    "{slots:?} {members:?}"
                );
            }
            if service.scheduler.is_maglev() && set.count > 1 {
                let rank = |slot: &ReadSlot| slots.partition_point(|it| it.0 < slot.0) as u16;
                tables.push(self.table(key, &Vec::from_iter(in_order.iter().map(rank))));
            }
            slots
        });
        for set in [
            &mut service.cluster,
            &mut service.local,
            &mut service.overflow,
            &mut service.backup,
        ] {
            set.generation = 0;
        }
        Port {
            service,
            sets,
            tables,
            turns,
            members,
            local_backends,
            ranges,
        }
    }

    fn slots<A: StoredAddress>(
        &self,
        key: impl Fn(u32) -> SlotKey,
        set: &Set,
        scheduler: Scheduler,
    ) -> Vec<ReadSlot> {
        let slot = |index| {
            let slot: Slot<A> = self.get(Map::Slots(A::FAMILY), &key(index));
            assert_ne!(slot.weight, 0);
            let address = SocketAddr::new(slot.address.to_ip(), slot.port);
            (address, slot.weight, slot.cumulative_weight)
        };
        let slots: Vec<_> = (0..set.count).map(slot).collect();
        if scheduler.is_hashing() && !(scheduler.is_maglev() && set.count > MOST_SORTED_SLOTS) {
            assert!(slots.is_sorted_by(|a, b| a.0 < b.0), "{slots:?}");
        }
        slots
    }

    /// Every chunk is looked up. Of a sorted set, which is never edited, only the first is checked entry by entry.
    fn table(&self, key: impl Fn(u32) -> SlotKey, ranks: &[u16]) -> Vec<u8> {
        let chunks = 0..MAGLEV_SIZE.div_ceil(MAGLEV_CHUNK);
        let chunks: Vec<_> = chunks.map(|at| self.bytes(Map::Maglev, &key(at))).collect();
        let mut table = chunks.concat();
        table.truncate(2 * MAGLEV_SIZE as usize);
        let checked = if ranks.len() > MOST_SORTED_SLOTS as usize {
            MAGLEV_SIZE
        } else {
            MAGLEV_CHUNK
        };
        for entry in &mut table.as_chunks_mut().0[..checked as usize] {
            *entry = ranks[usize::from(u16::from_ne_bytes(*entry))].to_ne_bytes();
        }
        table
    }
}

/// Its address, weight and cumulative weight.
type ReadSlot = (SocketAddr, u16, u32);

/// Those of a small set follow its weights after every write, and those of a large one once its change is over.
fn turns_in(set: &Set, slots: &[ReadSlot]) -> BTreeMap<SocketAddr, i64> {
    assert!(set.is_tree && set.stride == stride(set.total_weight));
    let before = |end: usize| -> i64 {
        let nodes = std::iter::successors(Some(end), |&node| Some(node & node.checked_sub(1)?));
        nodes
            .filter(|&node| node > 0)
            .map(|node| i64::from(slots[node - 1].2))
            .sum()
    };
    let turns = (0..slots.len()).map(|index| before(index + 1) - before(index));
    if set.count <= MOST_SORTED_SLOTS {
        let total: i64 = slots.iter().map(|slot| i64::from(slot.1)).sum();
        for (turns, slot) in turns.clone().zip(slots) {
            assert_eq!(
                turns * total,
                i64::from(slot.1) * i64::from(set.total_weight)
            );
        }
    }
    slots.iter().map(|slot| slot.0).zip(turns).collect()
}

fn parse<T: Entry>(bytes: &[u8]) -> T {
    T::try_read_from_bytes(bytes).unwrap_or_else(|_| panic!("invalid entry {bytes:?}"))
}

/// Checks a state on the way from `before` to `after`: what holds in both holds throughout.
pub fn assert_between(before: &Meaning, now: &Meaning, after: &Meaning) {
    for (name, port) in &now.ports {
        let ends = [before, after].map(|end| end.ports.get(name));
        let ranges = ends.iter().flatten().flat_map(|end| &end.ranges);
        assert!(port.ranges.is_subset(&ranges.copied().collect()), "{name}");
        let has_options = |end: &&Port| end.service.options == port.service.options;
        assert!(
            ends.iter().flatten().any(has_options),
            "{name} has options that nobody asked for"
        );
        assert_tunnel_between(ends, port);
        for kind in SetKind::ALL {
            let [old, new] = ends.map(|end| end.map(|end| end.backends(kind)).unwrap_or_default());
            let backends = port.backends(kind);
            assert!(backends.is_subset(&(&old | &new)), "{name} has a stranger");
            assert!(
                backends.is_superset(&(&old & &new)),
                "{name} lost a backend"
            );
            assert!(
                !backends.is_empty() || old.is_empty() || new.is_empty(),
                "{name} is empty"
            );
        }
    }
    for (key, (name, frontend)) in &now.frontends {
        let port = &now.ports[name];
        let owned = |end: &'_ Meaning| {
            let (_, frontend) = end.frontends.get(key).filter(|(owner, _)| owner == name)?;
            Some((*frontend, end.ports[name].clone()))
        };
        let ends = [owned(before), owned(after)];
        let is_end = |(end, _): &(Frontend, Port)| end == frontend;
        assert!(ends.iter().flatten().any(is_end), "{key:?} is {frontend:?}");
        if let [Some(old), Some(new)] = &ends {
            let serves = |frontend: &Frontend, port: &Port| {
                !port.sets[usize::from(frontend.local_policy)].is_empty()
            };
            assert!(serves(frontend, port) || !serves(&old.0, &old.1) || !serves(&new.0, &new.1));
        }
        for range in before
            .ports
            .values()
            .chain(after.ports.values())
            .flat_map(|port| &port.ranges)
        {
            let admits = |frontend: &Frontend, port: &Port| {
                !frontend.restricted || port.ranges.iter().any(|open| open.contains(range))
            };
            let answers = ends
                .each_ref()
                .map(|end| end.as_ref().map(|end| admits(&end.0, &end.1)));
            match (answers, admits(frontend, port)) {
                ([None | Some(false), Some(false)], true) => panic!("{key:?} opened to {range}"),
                ([None | Some(true), Some(true)], false) => panic!("{key:?} closed to {range}"),
                _ => {}
            }
        }
    }
    for key in before
        .frontends
        .keys()
        .filter(|key| after.frontends.contains_key(key))
    {
        assert!(now.frontends.contains_key(key), "{key:?} is absent");
    }
}

/// A backend that a slot hands out has its old node or its new one. If both are this node, the tunnel
/// can bring it requests.
fn assert_tunnel_between(ends: [Option<&Port>; 2], port: &Port) {
    let forwards = |port: &&Port| port.service.options.forwarding != Forwarding::Nat;
    if !forwards(&port) {
        return;
    }
    for backend in SetKind::ALL
        .into_iter()
        .flat_map(|kind| port.backends(kind))
    {
        let nodes = ends.map(|end| Some(end.filter(forwards)?.members.get(&backend)?.1));
        // A set may outlast the port's use of the tunnel, for a frontend that is about to go.
        if nodes[1].is_some() {
            assert!(
                nodes.contains(&Some(port.members[&backend].1)),
                "{backend} is on the wrong node"
            );
            let is_here = |node: &Option<IpAddr>| node.is_some_and(|node| node.is_unspecified());
            let stays_here = nodes.iter().flatten().all(is_here);
            assert!(
                !stays_here || port.local_backends.contains(&backend),
                "{backend} takes no requests"
            );
        }
    }
}
