//! What a port sends traffic to: its entry in `services`, its sets and its members.

use proxy_common::tunnel::Forwarding;
use proxy_common::{
    Address, Scheduler, Service, ServiceId, ServiceOptions, SetKind, SlotKey, Stored,
};

use super::Map;
use super::members::Members;
use super::options::{self, needs_members};
use super::set::{Change, Slots, Staged, Unseen, holds};
use super::writer::{Writer, Written};
use crate::model::{Backend, ServicePort};

pub struct Backends<A> {
    pub id: ServiceId,
    pub service: Option<Service>,
    /// In the order of [`SetKind::ALL`].
    pub sets: [Slots<A>; SetKind::ALL.len()],
    pub members: Members<A>,
    /// The Maglev tables are known to be those for the slots.
    checked: bool,
}

impl<A: Address> Backends<A> {
    pub fn new(id: ServiceId) -> Self {
        Self {
            id,
            service: None,
            sets: Default::default(),
            members: Members::default(),
            checked: false,
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        (self.id, self.service) == (other.id, other.service)
            && self.sets == other.sets
            && self.members.entries == other.members.entries
            && self.members.local == other.members.local
    }

    pub fn of(&self, kind: SetKind) -> Vec<Backend> {
        self.sets[kind as usize].backends()
    }

    pub fn update(&mut self, writer: &mut Writer, wanted: &ServicePort) -> Written {
        let result = self.write(writer, wanted);
        if result.is_ok() {
            writer.forget_join_times(self.id);
        }
        if full_map(&result).is_some()
            && let Some(live) = self.service
        {
            // The caller hears of the first failure, and tries the whole change again later.
            self.make_do(writer, live, wanted).ok();
        }
        result
    }

    /// No frontend may lead here any more.
    pub fn remove(&mut self, writer: &mut Writer) -> Written {
        // The timeout goes with the entry in `services`.
        self.start_drains(writer, &Members::default())?;
        if self.service.is_some() {
            writer.delete(self.id, Map::Services, self.id.as_bytes())?;
        }
        for kind in SetKind::ALL {
            std::mem::take(&mut self.sets[kind as usize]).discard(writer, self.first_slot(kind));
        }
        self.service = None;
        self.members.narrow(writer, self.id, &Members::default())
    }

    /// A backend that has gone must not keep its traffic for want of room.
    fn make_do(&mut self, writer: &mut Writer, live: Service, wanted: &ServicePort) -> Written {
        let mut port = self.without_additions(live, wanted);
        let result = self.write(writer, &port);
        let lacks_slots = matches!(full_map(&result), Some(Map::Slots(_) | Map::Maglev));
        if !lacks_slots || !live.scheduler.is_ordered() {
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

    /// A member is in the maps, with its flags and its node, for as long as any slot can hand it out.
    fn write(&mut self, writer: &mut Writer, wanted: &ServicePort) -> Written {
        let (live, options) = (self.options(), options::encode(wanted));
        let protocol = wanted.name.protocol;
        let will_have_members = needs_members(protocol, wanted.affinity_seconds, options);
        let has_members =
            (self.service).is_some_and(|it| needs_members(protocol, it.affinity_seconds, live));
        let mut members = Members::default();
        if has_members || will_have_members {
            members = self.members.wanted(writer, self.id, live, wanted)?;
        }
        if live.drains && !options.drains {
            self.members.cancel_deadlines(writer, self.id)?;
        }
        self.members.widen(writer, &members, live, options.drains)?;
        self.members.add_local(writer, self.id, &members);
        self.write_sets(writer, wanted)?;
        if !will_have_members {
            members = Members::default();
        }
        self.start_drains(writer, &members)?;
        self.members.narrow(writer, self.id, &members)
    }

    fn start_drains(&mut self, writer: &mut Writer, staying: &Members<A>) -> Written {
        let options = self.options();
        if options.drains {
            self.members
                .set_deadlines(writer, staying, options.drain_timeout)?;
        }
        Ok(())
    }

    fn options(&self) -> ServiceOptions {
        self.service.map(|live| live.options).unwrap_or_default()
    }

    fn write_sets(&mut self, writer: &mut Writer, wanted: &ServicePort) -> Written {
        let mut unseen = Unseen::new();
        self.note_joined(writer, wanted);
        let (service, staged) = self.switch(writer, wanted, &mut unseen).inspect_err(|_| {
            self.checked = false;
            for (map, key) in &unseen {
                writer.discard(key.service, *map, key.as_bytes());
            }
        })?;
        let mut result = Ok(());
        for (kind, staged) in SetKind::ALL.into_iter().zip(staged) {
            let first = self.first_slot(kind);
            result = result.and(self.sets[kind as usize].commit(writer, first, staged));
        }
        let old = self.service.replace(service);
        if service.counts_connections() && old.is_some_and(|old| !old.counts_connections()) {
            writer.began_counting.push(self.id);
        }
        writer.has_new_age |= service.limits.max_age != old.map_or(0, |old| old.limits.max_age);
        self.checked = result.is_ok();
        result
    }

    fn note_joined(&self, writer: &mut Writer, wanted: &ServicePort) {
        if let Some(joined) = &mut writer.joined {
            let held = SetKind::ALL.map(|kind| self.of(kind));
            let addresses = wanted
                .sets()
                .into_iter()
                .flatten()
                .map(|backend| backend.address);
            let new = addresses.filter(|&address| !held.iter().any(|set| holds(set, address)));
            joined.extend(new.map(|address| (self.id, address)));
        }
    }

    fn switch(
        &mut self,
        writer: &mut Writer,
        wanted: &ServicePort,
        unseen: &mut Unseen,
    ) -> Written<(Service, [Staged<A>; SetKind::ALL.len()])> {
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
        let backup = stage(SetKind::Backup, &wanted.backup)?;
        let service = Service {
            backup: backup.header,
            limits: options::encode_limits(wanted.limits),
            session_group: wanted.session_group,
            is_split: wanted.is_split,
            cluster: cluster.header,
            local: local.header,
            overflow: overflow.header,
            affinity_seconds: wanted.affinity_seconds,
            local_max_connections: wanted.local_max_connections,
            scheduler: wanted.scheduler,
            prefer_local: wanted.prefer_local,
            _pad: 0,
            options: options::encode(wanted),
        };
        if self.service != Some(service) {
            writer.put(self.id, Map::Services, self.id.as_bytes(), &service)?;
        }
        Ok((service, [cluster, local, overflow, backup]))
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
            backup: narrow(SetKind::Backup, &wanted.backup),
            scheduler: live.scheduler,
            affinity_seconds: live.affinity_seconds,
            ..wanted.clone()
        };
        port.prefer_local &= !port.local.is_empty();
        // Whatever would take more entries has to wait.
        if live.options.forwarding == Forwarding::Nat {
            (port.forwarding, port.locations) = (Forwarding::Nat, Vec::new());
        }
        if !live.options.is_timed() {
            port.failover = options::decode_failover(live.options);
        }
        // Members that never got a slot give their room back, unless that could reset connections.
        port.serving.retain(|&address| {
            let awaits_slot = holds(&wanted.cluster, address) || holds(&wanted.local, address);
            self.members.holds(self.id, address)
                && (!awaits_slot || port.failover.drain_timeout.is_some())
        });
        port
    }
}

/// The map that had no room, if that is why the write failed.
fn full_map(result: &Written) -> Option<Map> {
    let error = result.as_ref().err()?;
    error.flag().map(|_| error.map)
}
