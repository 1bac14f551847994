//! Turns the model's ports into map writes, in an order that keeps the maps valid after each one.
//!
//! The [`Planner`] holds a mirror of the maps, which changes only once a write has succeeded and
//! can be rebuilt from any contents. So a change, a retry, a restart and a repair are all the same
//! thing: writing the difference between the mirror and what is wanted.

mod backends;
mod maglev;
mod maps;
mod members;
mod mirror;
mod name;
pub mod nat;
mod options;
mod port;
mod ranges;
mod recover;
mod set;
#[cfg(test)]
mod tests;
mod view;
mod writer;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::{io, mem};

use proxy_common::{FrontendKey, ServiceId, V4, V6};

pub use self::maps::{Map, Maps, WriteError};
use self::mirror::Mirror;
pub use self::name::decode_name;
pub use self::recover::ports_of;
pub use self::view::PortView;
use self::writer::{Ledger, Writer};
use crate::model::{ObjectName, ServicePort};

#[derive(Default)]
pub struct Planner {
    v4: Mirror<V4>,
    v6: Mirror<V6>,
    ledger: Ledger,
    pending: BTreeSet<ObjectName>,
}

#[derive(Debug, Default)]
pub struct Applied {
    pub writes: u64,
    /// The first failure of each Service that had one. These Services stay pending.
    pub failures: Vec<(ObjectName, WriteError)>,
    /// Why entries of no Service are left in the maps. The next call tries again.
    pub unswept: Option<WriteError>,
    /// Ports that have begun to count connections, and may have some open.
    pub began_counting: Vec<ServiceId>,
    /// There is a new deadline in `draining_v*`.
    pub began_draining: bool,
    /// A port's `max-connection-age` has changed.
    pub has_new_age: bool,
    /// The backends that are new in their ports.
    pub joined: Vec<(ServiceId, std::net::SocketAddr)>,
}

impl Planner {
    /// Reads the maps and writes nothing. No id in `held` is given to a new port.
    pub fn recover(maps: &dyn Maps, held: impl IntoIterator<Item = ServiceId>) -> io::Result<Self> {
        recover::recover(maps, held)
    }

    /// Makes these Services' entries what their ports say. A Service with no ports is deleted.
    ///
    /// A frontend that passes from one of them to another is overwritten, and never absent.
    pub fn apply(
        &mut self,
        maps: &dyn Maps,
        changes: impl IntoIterator<Item = (ObjectName, Vec<ServicePort>)>,
    ) -> Applied {
        let Self {
            v4,
            v6,
            ledger,
            pending,
        } = self;
        if pending.is_empty() {
            ledger.join_times.clear();
        }
        let mut writer = Writer::new(maps, ledger);
        writer.joined = (!v4.services.is_empty() || !v6.services.is_empty()).then(Vec::new);
        let mut failures = BTreeMap::new();
        let mut unfinished = BTreeMap::new();
        for (name, ports) in changes {
            pending.remove(&name);
            v4.advance(&mut writer, &name, &ports);
            v6.advance(&mut writer, &name, &ports);
            if v4.has_frontends_to_drop(&name, &ports) || v6.has_frontends_to_drop(&name, &ports) {
                unfinished.insert(name.clone(), ports);
            } else {
                unfinished.remove(&name);
                v4.finish(&mut writer, &name, &ports);
                v6.finish(&mut writer, &name, &ports);
            }
            failures.extend(writer.take_failure().map(|error| (name, error)));
        }
        for (name, ports) in unfinished {
            v4.finish(&mut writer, &name, &ports);
            v6.finish(&mut writer, &name, &ports);
            if let Some(error) = writer.take_failure() {
                failures.entry(name).or_insert(error);
            }
        }
        let unswept = writer.sweep().err();
        pending.extend(failures.keys().cloned());
        Applied {
            writes: writer.writes,
            failures: failures.into_iter().collect(),
            unswept,
            began_counting: writer.began_counting,
            began_draining: writer.began_draining,
            has_new_age: writer.has_new_age,
            joined: writer.joined.unwrap_or_default(),
        }
    }

    /// The Services that must be applied again, after a failed write or someone else's.
    pub fn pending(&self) -> impl Iterator<Item = &ObjectName> {
        self.pending.iter()
    }

    /// Every Service in the maps, once.
    pub fn services(&self) -> impl Iterator<Item = &ObjectName> {
        let only_v6 = |name: &&ObjectName| !self.v4.services.contains_key(*name);
        let v4 = self.v4.services.keys();
        v4.chain(self.v6.services.keys().filter(only_v6))
    }

    /// The keys of a few frontends of each family, for a quick look at the maps.
    pub fn some_frontends(
        &self,
    ) -> (
        impl Iterator<Item = &FrontendKey<V4>>,
        impl Iterator<Item = &FrontendKey<V6>>,
    ) {
        const FEW: usize = 16;
        (
            self.v4.frontends.keys().take(FEW),
            self.v6.frontends.keys().take(FEW),
        )
    }

    /// Call before another thread begins a [`Self::recover`] whose result is to be compared.
    pub fn watch(&mut self) {
        self.ledger.touched.get_or_insert_default();
    }

    /// The ports that were written since [`Self::watch`], of which that thread saw any mixture.
    pub fn unwatch(&mut self, seen: &Self) -> HashSet<ServiceId> {
        // A mark that no frontend needs is no drift, but the next one to need it must set it.
        self.ledger
            .marks
            .retain(|mark| seen.ledger.marks.contains(mark));
        self.ledger.touched.take().unwrap_or_default()
    }

    /// Whether `seen` differs from the mirror in anything but the `touched` ports.
    pub fn differs_from(&self, seen: &Self, touched: &HashSet<ServiceId>) -> bool {
        let ports = self.differences(seen).map(|(_, id)| id);
        let mut ids = ports.chain(self.new_orphans(seen));
        ids.any(|id| !touched.contains(&id))
    }

    /// Reads the maps again and takes them for the truth. The Services that differ become pending.
    /// Returns how many Services and stray entries did.
    pub fn reload(&mut self, maps: &dyn Maps) -> io::Result<usize> {
        let mut seen = Self::recover(maps, [self.ledger.last_id])?;
        let differences = self.differences(&seen).map(|(name, _)| name.clone());
        let drifted: BTreeSet<_> = differences.collect();
        let count = drifted.len() + self.new_orphans(&seen).count();
        seen.pending = &self.pending | &drifted;
        seen.ledger.touched = self.ledger.touched.take();
        for name in &drifted {
            let times = self.v4.join_times(name).chain(self.v6.join_times(name));
            seen.ledger.join_times.extend(times);
        }
        // Those of an earlier reload are older than anybody's edit.
        seen.ledger
            .join_times
            .extend(mem::take(&mut self.ledger.join_times));
        *self = seen;
        Ok(count)
    }

    fn differences<'a>(
        &'a self,
        seen: &'a Self,
    ) -> impl Iterator<Item = (&'a ObjectName, ServiceId)> {
        let v4 = self.v4.differences(&seen.v4, &seen.ledger);
        v4.chain(self.v6.differences(&seen.v6, &seen.ledger))
    }

    fn new_orphans(&self, seen: &Self) -> impl Iterator<Item = ServiceId> {
        let orphans = seen.ledger.orphans.iter();
        let new = orphans.filter(|(entry, _)| !self.ledger.orphans.contains_key(entry));
        new.map(|(_, &id)| id)
    }
}
