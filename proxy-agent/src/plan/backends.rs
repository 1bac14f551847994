//! What a port sends traffic to: its entry in `services`, its sets and its members.

use std::collections::HashMap;
use std::net::SocketAddr;

use proxy_common::{
    Address, BackendKey, Member, Protocol, Service, ServiceId, SetKind, SlotKey, Stored,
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
        let full = result.as_ref().is_err_and(|error| error.flag().is_some());
        if full && self.service.is_some() {
            // A backend that has gone must not keep its traffic for want of room for a new one.
            // The caller hears of the first failure, and tries the whole change again later.
            self.write(writer, &self.without_additions(wanted)).ok();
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
        for (key, _) in self.members.drain() {
            writer.discard(self.id, Self::MEMBERS, key.as_bytes());
        }
        Ok(())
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
        for (key, _) in self.members.extract_if(|key, _| !members.contains_key(key)) {
            writer.discard(self.id, Self::MEMBERS, key.as_bytes());
        }
        for (key, member) in &members {
            self.put_member(writer, key, *member)?;
        }
        self.members.shrink_to(2 * members.len());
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
    fn without_additions(&self, wanted: &ServicePort) -> ServicePort {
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
            ..wanted.clone()
        };
        if let Some(live) = self.service {
            port.scheduler = live.scheduler;
            port.affinity_seconds = live.affinity_seconds;
        }
        port.prefer_local &= !port.local.is_empty();
        // Members that never got a slot give their room back.
        port.serving.retain(|&address| {
            let known = backend_key(self.id, address).and_then(|key| self.members.get(&key));
            known.is_some() && !holds(&wanted.cluster, address) && !holds(&wanted.local, address)
        });
        port
    }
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
