//! What a port sends traffic to: its entry in `services`, its sets and its members.

use std::collections::HashMap;
use std::net::SocketAddr;

use proxy_common::{
    Address, BackendKey, Member, Protocol, Scheduler, Service, ServiceId, SetKind, SlotKey, Stored,
};

use super::Map;
use super::set::{Change, Slots, Staged, Unseen};
use super::writer::{Writer, Written};
use crate::model::{Backend, ServicePort};

type Members<A> = HashMap<BackendKey<A>, Member>;

pub struct Backends<A> {
    pub id: ServiceId,
    pub service: Option<Service>,
    /// In the order of [`SetKind::ALL`].
    pub sets: [Slots<A>; 3],
    pub members: Members<A>,
    /// The Maglev tables are known to be those for the slots.
    checked: bool,
}

impl<A: Address> Backends<A> {
    const MEMBERS: Map = Map::Members(A::FAMILY);

    pub fn new(id: ServiceId) -> Self {
        Self {
            id,
            service: None,
            sets: Default::default(),
            members: HashMap::new(),
            checked: false,
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        (self.id, self.service) == (other.id, other.service)
            && self.sets == other.sets
            && self.members == other.members
    }

    pub fn of(&self, kind: SetKind) -> Vec<Backend> {
        self.sets[kind as usize].backends()
    }

    pub fn update(&mut self, writer: &mut Writer, wanted: &ServicePort) -> Written {
        let result = self.write(writer, wanted);
        if is_full(&result)
            && let Some(live) = self.service
        {
            // The caller hears of the first failure, and tries the whole change again later.
            self.make_do(writer, live, wanted).ok();
        }
        result
    }

    /// No frontend may lead here any more.
    pub fn remove(&mut self, writer: &mut Writer) -> Written {
        if self.service.is_some() {
            writer.delete(self.id, Map::Services, self.id.as_bytes())?;
        }
        for kind in SetKind::ALL {
            std::mem::take(&mut self.sets[kind as usize]).discard(writer, self.first_slot(kind));
        }
        self.service = None;
        self.keep_members(writer, &Members::new())
    }

    /// A backend that has gone must not keep its traffic for want of room.
    fn make_do(&mut self, writer: &mut Writer, live: Service, wanted: &ServicePort) -> Written {
        let mut port = self.without_additions(live, wanted);
        let result = self.write(writer, &port);
        if !is_full(&result) || !live.scheduler.is_ordered() {
            return result;
        }
        // A second copy of the table does not fit. Picked at random, it can be edited in place.
        port.scheduler = Scheduler::Random;
        let unordered = Service {
            scheduler: port.scheduler,
            ..live
        };
        writer.put(self.id, Map::Services, self.id.as_bytes(), &unordered)?;
        self.service = Some(unordered);
        for kind in SetKind::ALL {
            let first = self.first_slot(kind);
            self.sets[kind as usize].discard_table(writer, first);
        }
        self.write(writer, &port)
    }

    /// A member is in the maps, with its flags, for as long as any slot can hand it out.
    fn write(&mut self, writer: &mut Writer, wanted: &ServicePort) -> Written {
        let needs_members = wanted.name.protocol == Protocol::Udp || wanted.affinity_seconds != 0;
        let has_affinity = self.service.is_some_and(|live| live.affinity_seconds != 0);
        let mut members = Members::new();
        if needs_members || has_affinity {
            members = members_for(self.id, wanted);
        }
        for (key, new) in &members {
            let old = self.members.get(key).copied().unwrap_or_default();
            let both = Member {
                in_cluster: old.in_cluster || new.in_cluster,
                in_local: old.in_local || new.in_local,
                in_overflow: old.in_overflow || new.in_overflow,
                ..*new
            };
            self.put_member(writer, key, both)?;
        }
        self.write_sets(writer, wanted)?;
        if !needs_members {
            members.clear();
        }
        self.keep_members(writer, &members)?;
        for (key, member) in &members {
            self.put_member(writer, key, *member)?;
        }
        Ok(())
    }

    fn keep_members(&mut self, writer: &mut Writer, wanted: &Members<A>) -> Written {
        let gone = self.members.keys().filter(|key| !wanted.contains_key(key));
        for key in gone.copied().collect::<Vec<_>>() {
            writer.delete(self.id, Self::MEMBERS, key.as_bytes())?;
            self.members.remove(&key);
        }
        self.members.shrink_to(2 * wanted.len());
        Ok(())
    }

    fn put_member(&mut self, writer: &mut Writer, key: &BackendKey<A>, member: Member) -> Written {
        if self.members.get(key) != Some(&member) {
            writer.put(self.id, Self::MEMBERS, key.as_bytes(), &member)?;
            self.members.insert(*key, member);
        }
        Ok(())
    }

    fn write_sets(&mut self, writer: &mut Writer, wanted: &ServicePort) -> Written {
        let mut unseen = Unseen::new();
        let (service, staged) = self.switch(writer, wanted, &mut unseen).inspect_err(|_| {
            for (map, key) in &unseen {
                writer.discard(key.service, *map, key.as_bytes());
            }
        })?;
        for (kind, staged) in SetKind::ALL.into_iter().zip(staged) {
            let first = self.first_slot(kind);
            self.sets[kind as usize].commit(writer, first, staged);
        }
        let old = self.service.replace(service);
        if service.counts_connections() && old.is_some_and(|old| !old.counts_connections()) {
            writer.began_counting.push(self.id);
        }
        self.checked = true;
        Ok(())
    }

    fn switch(
        &mut self,
        writer: &mut Writer,
        wanted: &ServicePort,
        unseen: &mut Unseen,
    ) -> Written<(Service, [Staged<A>; 3])> {
        let mut stage = |kind, backends| {
            let change = Change {
                id: self.id,
                kind,
                live: self.service,
                scheduler: wanted.scheduler,
                backends,
                check_table: !self.checked,
            };
            self.sets[kind as usize].stage(writer, &change, unseen)
        };
        let cluster = stage(SetKind::Cluster, &wanted.cluster)?;
        let local = stage(SetKind::Local, &wanted.local)?;
        let overflow = stage(SetKind::Overflow, &wanted.overflow)?;
        let service = Service {
            cluster: cluster.header,
            local: local.header,
            overflow: overflow.header,
            affinity_seconds: wanted.affinity_seconds,
            local_max_connections: wanted.local_max_connections,
            scheduler: wanted.scheduler,
            prefer_local: wanted.prefer_local,
            _pad: [0; 2],
        };
        if self.service != Some(service) {
            writer.put(self.id, Map::Services, self.id.as_bytes(), &service)?;
        }
        Ok((service, [cluster, local, overflow]))
    }

    fn first_slot(&self, kind: SetKind) -> SlotKey {
        let generation = self.service.map_or(0, |live| live.set(kind).generation);
        SlotKey::new(self.id, kind, generation, 0)
    }

    /// The port as it is, less the backends that `wanted` has dropped.
    fn without_additions(&self, live: Service, wanted: &ServicePort) -> ServicePort {
        let serves = |backend: &Backend| wanted.serving.binary_search(&backend.address).is_ok();
        let narrow = |kind, wanted: &[Backend]| {
            let mut backends = self.of(kind);
            if wanted.is_empty() || backends.iter().any(|old| holds(wanted, old.address)) {
                backends.retain(|old| holds(wanted, old.address));
            } else {
                backends.retain(serves);
            }
            backends
        };
        let mut port = ServicePort {
            cluster: narrow(SetKind::Cluster, &wanted.cluster),
            local: narrow(SetKind::Local, &wanted.local),
            overflow: narrow(SetKind::Overflow, &wanted.overflow),
            scheduler: live.scheduler,
            affinity_seconds: live.affinity_seconds,
            ..wanted.clone()
        };
        port.prefer_local &= !port.local.is_empty();
        // Members that never got a slot give their room back.
        port.serving.retain(|&address| {
            let known = backend_key(self.id, address).and_then(|key| self.members.get(&key));
            known.is_some() && !holds(&wanted.cluster, address) && !holds(&wanted.local, address)
        });
        port
    }
}

fn is_full(result: &Written) -> bool {
    result.as_ref().is_err_and(|error| error.flag().is_some())
}

fn holds(backends: &[Backend], address: SocketAddr) -> bool {
    backends
        .binary_search_by_key(&address, |backend| backend.address)
        .is_ok()
}

fn backend_key<A: Address>(id: ServiceId, address: SocketAddr) -> Option<BackendKey<A>> {
    A::from_ip(address.ip()).map(|ip| BackendKey::new(id, ip, address.port()))
}

fn members_for<A: Address>(id: ServiceId, port: &ServicePort) -> Members<A> {
    let in_sets = [&port.cluster, &port.local, &port.overflow];
    let in_sets = in_sets.into_iter().flatten().map(|backend| backend.address);
    let member = |address| {
        let member = Member {
            in_cluster: holds(&port.cluster, address),
            in_local: holds(&port.local, address),
            in_overflow: holds(&port.overflow, address),
            _pad: 0,
        };
        Some((backend_key(id, address)?, member))
    };
    let addresses = port.serving.iter().copied().chain(in_sets);
    addresses.filter_map(member).collect()
}
