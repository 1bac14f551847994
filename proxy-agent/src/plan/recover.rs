//! Rebuilds the mirror from whatever the maps hold. What belongs to no port is an orphan.

use std::collections::HashMap;
use std::io;

use proxy_common::tunnel::LocalBackendKey;
use proxy_common::{
    Address, BackendKey, Family, Frontend, FrontendKey, MaglevChunk, Member, SESSION_GROUP,
    Service, ServiceId, ServiceName, SetKind, Slot, SlotKey, Stored, V4, V6,
};
use zerocopy::TryFromBytes;

use super::members::Entry;
use super::mirror::Mirror;
use super::name::decode_name;
use super::port::Port;
use super::ranges::{self, Ranges};
use super::set::has_table;
use super::writer::{Ledger, Orphans};
use super::{Map, Maps, Planner, PortView, maglev};
use crate::model::{ObjectName, PortName};

/// Someone else may have written any count.
const MOST_SLOTS: u32 = 1 << 20;

/// `held` are ids that something besides these maps may still bear.
pub fn recover(maps: &dyn Maps, held: impl IntoIterator<Item = ServiceId>) -> io::Result<Planner> {
    read(maps, held, None)
}

/// The ports of the Services that are wanted, in no order. Other Services' backends are not read.
pub fn ports_of(
    maps: &dyn Maps,
    is_wanted: &dyn Fn(&ObjectName) -> bool,
) -> io::Result<Vec<PortView>> {
    Ok(read(maps, [], Some(is_wanted))?.ports().collect())
}

fn read(
    maps: &dyn Maps,
    held: impl IntoIterator<Item = ServiceId>,
    only: Option<&dyn Fn(&ObjectName) -> bool>,
) -> io::Result<Planner> {
    let mut reader = Reader {
        maps,
        is_partial: only.is_some(),
        orphans: Orphans::new(),
    };
    let (mut v4, mut v6) = (Found::<V4>::default(), Found::<V6>::default());
    let mut ids: Vec<_> = held.into_iter().collect();

    let mut names = Vec::new();
    reader.typed(Map::Names, |id: ServiceId, name: ServiceName| {
        let name = decode_name(&name).filter(|_| id != 0).ok_or(id)?;
        names.extend(only.is_none_or(|only| only(&name.0)).then_some((name, id)));
        Ok(())
    })?;
    names.sort_unstable();
    let mut names = names.into_iter().peekable();
    while let Some((name, id)) = names.next() {
        ids.push(id);
        if names.peek().is_some_and(|(next, _)| *next == name) {
            let key = (Map::Names, id.to_ne_bytes().into());
            reader.orphans.insert(key, id);
        } else if name.1.family == Family::V4 {
            v4.add(id, name);
        } else {
            v6.add(id, name);
        }
    }

    reader.typed_at(Map::Services, ids.iter().copied(), |id, service| {
        v4.service(id, service).or_else(|_| v6.service(id, service))
    })?;
    // No view has a table.
    reader.typed_at(Map::Maglev, [], |key, chunk| {
        v4.chunk(key, &chunk).or_else(|_| v6.chunk(key, &chunk))
    })?;
    let (v4, v6) = (
        v4.read(&mut reader, &mut ids)?,
        v6.read(&mut reader, &mut ids)?,
    );

    let mut ledger = Ledger::default();
    for filter in Map::FILTERS.into_iter().filter(|_| !reader.is_partial) {
        maps.scan(filter, &mut |key, value| {
            if let Some((index, 1..)) = decode::<u32, u8>(key, value) {
                ledger.marks.insert((filter, index));
            }
        })?;
    }
    ids.extend(reader.orphans.values());
    ledger.last_id = before_widest_gap(ids);
    ledger.orphans = reader.orphans;
    Ok(Planner {
        v4,
        v6,
        ledger,
        pending: Default::default(),
    })
}

/// This is the highest id, unless someone has written one so high that few would be left after it.
fn before_widest_gap(mut ids: Vec<ServiceId>) -> ServiceId {
    ids.retain(|&id| id < SESSION_GROUP);
    ids.extend([0, SESSION_GROUP]);
    ids.sort_unstable();
    let widest = ids.windows(2).max_by_key(|pair| pair[1] - pair[0]);
    widest.map_or(0, |pair| pair[0])
}

fn decode<K: TryFromBytes, V: TryFromBytes>(key: &[u8], value: &[u8]) -> Option<(K, V)> {
    K::try_read_from_bytes(key)
        .ok()
        .zip(V::try_read_from_bytes(value).ok())
}

/// An entry that no port takes gives the id that it bears.
type Taken<T = ()> = Result<T, ServiceId>;

struct Reader<'a> {
    maps: &'a dyn Maps,
    /// Only some ports are wanted, so what the others have is no orphan.
    is_partial: bool,
    orphans: Orphans,
}

impl Reader<'_> {
    fn raw(&mut self, map: Map, mut take: impl FnMut(&[u8], &[u8]) -> Taken) -> io::Result<()> {
        self.maps.scan(map, &mut |key, value| {
            if let Err(id) = take(key, value)
                && !self.is_partial
            {
                self.orphans.insert((map, key.into()), id);
            }
        })
    }

    /// A partial reading looks these keys up, and leaves the rest of the map unread.
    fn typed_at<K: Stored + TryFromBytes, V: TryFromBytes>(
        &mut self,
        map: Map,
        keys: impl IntoIterator<Item = K>,
        mut take: impl FnMut(K, V) -> Taken,
    ) -> io::Result<()> {
        if !self.is_partial {
            return self.typed(map, take);
        }
        for key in keys {
            let value = self.maps.look_up(map, key.as_bytes())?;
            if let Some((key, value)) = value.and_then(|value| decode(key.as_bytes(), &value)) {
                _ = take(key, value);
            }
        }
        Ok(())
    }

    fn typed<K: TryFromBytes, V: TryFromBytes>(
        &mut self,
        map: Map,
        mut take: impl FnMut(K, V) -> Taken,
    ) -> io::Result<()> {
        self.raw(map, |key, value| {
            decode(key, value).map_or(Err(0), |(key, value)| take(key, value))
        })
    }
}

/// The ports of one family while they are being read.
struct Found<A>(HashMap<ServiceId, Box<Partial<A>>>);

struct Partial<A> {
    service: ObjectName,
    port: Port<A>,
    slots: [Vec<(u32, Slot<A>)>; SetKind::ALL.len()],
}

impl<A> Default for Found<A> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<A: Address + TryFromBytes> Found<A> {
    fn add(&mut self, id: ServiceId, (service, name): (ObjectName, PortName)) {
        let partial = Partial {
            service,
            port: Port::empty(id, name),
            slots: Default::default(),
        };
        self.0.insert(id, Box::new(partial));
    }

    fn port(&mut self, id: ServiceId) -> Taken<&mut Port<A>> {
        Ok(&mut self.0.get_mut(&id).ok_or(id)?.port)
    }

    fn service(&mut self, id: ServiceId, service: Service) -> Taken {
        self.port(id)?.backends.service = Some(service);
        Ok(())
    }

    /// The port whose live generation holds this key, if the key is below `limit`.
    fn reaching(
        &mut self,
        key: SlotKey,
        limit: impl Fn(&Service) -> u32,
    ) -> Taken<&mut Partial<A>> {
        let reaches = |service: Service| {
            let generation = service.set(key.set).generation;
            key == SlotKey::new(key.service, key.set, generation, key.index)
                && key.index < limit(&service)
        };
        match self.0.get_mut(&key.service) {
            Some(partial) if partial.port.backends.service.is_some_and(reaches) => Ok(partial),
            _ => Err(key.service),
        }
    }

    fn chunk(&mut self, key: SlotKey, chunk: &MaglevChunk) -> Taken {
        let partial = self.reaching(key, |service| {
            let count = service.set(key.set).count as usize;
            maglev::CHUNKS * u32::from(has_table(service.scheduler, count))
        })?;
        let set = &mut partial.port.backends.sets[key.set as usize];
        set.table.set(key.index, chunk);
        Ok(())
    }

    fn slot_keys(&self) -> impl Iterator<Item = SlotKey> + use<A> {
        let sets = self.0.iter().flat_map(|(&id, partial)| {
            let service = partial.port.backends.service;
            SetKind::ALL.map(|kind| Some((id, kind, *service?.set(kind))))
        });
        let sets = Vec::from_iter(sets.flatten().filter(|(.., set)| set.count != 0));
        sets.into_iter().flat_map(|(id, kind, set)| {
            (0..set.count.min(MOST_SLOTS))
                .map(move |index| SlotKey::new(id, kind, set.generation, index))
        })
    }

    /// Adds to `ids` those that deadlines bear.
    fn read(mut self, reader: &mut Reader, ids: &mut Vec<ServiceId>) -> io::Result<Mirror<A>> {
        let mut mirror = Mirror::default();
        reader.typed_at(Map::Slots(A::FAMILY), self.slot_keys(), |key, slot| {
            let partial = self.reaching(key, |service| service.set(key.set).count)?;
            partial.slots[key.set as usize].push((key.index, slot));
            Ok(())
        })?;
        reader.typed(
            Map::Members(A::FAMILY),
            |key: BackendKey<A>, member: Member<A>| {
                if key != BackendKey::new(key.service, key.address, key.port) {
                    return Err(key.service);
                }
                let members = &mut self.port(key.service)?.backends.members;
                members.entries.insert(key, Entry::new(member));
                Ok(())
            },
        )?;
        reader.typed(
            Map::LocalBackends(A::FAMILY),
            |key: LocalBackendKey, slot| {
                let members = &mut self.port(key.service)?.backends.members;
                members.local.insert(key.id, slot);
                Ok(())
            },
        )?;
        reader.typed(Map::Draining(A::FAMILY), |key: BackendKey<A>, _: u32| {
            match self.port(key.service) {
                Ok(port) => {
                    let entry = port.backends.members.entries.entry(key);
                    entry.and_modify(|entry| entry.has_deadline = true);
                }
                // It outlives its port, and must not meet another with that id.
                Err(id) => ids.push(id),
            }
            Ok(())
        })?;
        reader.raw(Map::SourceRanges(A::FAMILY), |key, _| {
            let (id, range) = ranges::decode::<A>(key).ok_or(0_u32)?;
            self.port(id)?.ranges.0.push(range);
            Ok(())
        })?;
        reader.typed(
            Map::Frontends(A::FAMILY),
            |key: FrontendKey<A>, frontend: Frontend| {
                self.port(frontend.service)?.keys.push(key);
                mirror.frontends.insert(key, frontend);
                Ok(())
            },
        )?;
        for partial in self.0.into_values() {
            let (service, port) = partial.complete();
            let ports = mirror.services.entry(service).or_default();
            ports.reserve_exact(1);
            ports.push(port);
        }
        Ok(mirror)
    }
}

impl<A: Address> Partial<A> {
    fn complete(mut self) -> (ObjectName, Port<A>) {
        let backends = &mut self.port.backends;
        for (kind, mut found) in SetKind::ALL.into_iter().zip(self.slots) {
            found.sort_unstable_by_key(|&(index, _)| index);
            let count = backends
                .service
                .map_or(0, |service| service.set(kind).count);
            let set = &mut backends.sets[kind as usize];
            set.slots = found.iter().map(|&(_, slot)| slot).collect();
            if found.len() != count as usize {
                set.remains = Some(found.iter().map(|&(index, _)| index).collect());
            }
        }
        self.port.ranges = Ranges::new(&self.port.ranges.0);
        (self.service, self.port)
    }
}
