//! The plan's maps, as they are pinned in the kernel.

use std::io;
use std::path::Path;

use anyhow::Result;
use proxy_common::tunnel::LocalBackendKey;
use proxy_common::{
    BackendKey, Frontend, FrontendKey, MaglevChunk, Member, Service, ServiceId, ServiceName, Slot,
    SlotKey, SourceRangeKey, Stored, V4, V6,
};

use super::clock;
use super::format2::{self, Contents};
use super::table::{Entry, Prefix, StoredAddress, Table};
use crate::plan::{Map, Maps};

pub struct PinnedMaps {
    tables: Vec<(Map, Box<dyn AnyTable>)>,
}

impl PinnedMaps {
    pub fn open(pin_path: &Path) -> Result<Self> {
        let mut maps = Self { tables: Vec::new() };
        maps.add_family::<V4>(pin_path)?;
        maps.add_family::<V6>(pin_path)?;
        maps.add::<u32, u8>(pin_path, Map::FrontendPorts)?;
        maps.add::<u32, u8>(pin_path, Map::RangeAddresses)?;
        maps.add::<ServiceId, Service>(pin_path, Map::Services)?;
        maps.add::<SlotKey, MaglevChunk>(pin_path, Map::Maglev)?;
        maps.add::<ServiceId, ServiceName>(pin_path, Map::Names)?;
        Ok(maps)
    }

    /// `None` also for a value that is not valid for its type.
    pub fn get<V: Entry>(&self, map: Map, key: &impl Stored) -> io::Result<Option<V>> {
        let value = self.look_up(map, key.as_bytes())?;
        Ok(value.and_then(|value| V::try_read_from_bytes(&value).ok()))
    }

    pub fn capacities(&self) -> impl Iterator<Item = (Map, u32)> {
        self.tables.iter().map(|(map, table)| (*map, table.room()))
    }

    fn add_family<A: StoredAddress>(&mut self, pin_path: &Path) -> Result<()> {
        self.add::<FrontendKey<A>, Frontend>(pin_path, Map::Frontends(A::FAMILY))?;
        self.add::<SlotKey, Slot<A>>(pin_path, Map::Slots(A::FAMILY))?;
        self.add::<BackendKey<A>, Member<A>>(pin_path, Map::Members(A::FAMILY))?;
        self.add::<LocalBackendKey, Slot<A>>(pin_path, Map::LocalBackends(A::FAMILY))?;
        self.add::<BackendKey<A>, u32>(pin_path, Map::Draining(A::FAMILY))?;
        self.add::<Prefix<SourceRangeKey<A>>, u8>(pin_path, Map::SourceRanges(A::FAMILY))
    }

    /// The subcommands also read an earlier release's pins, before this one's agent has run.
    fn add<K: Entry, V: Entry>(&mut self, pin_path: &Path, map: Map) -> Result<()> {
        let name = map.to_string();
        let came_later = matches!(
            map,
            Map::LocalBackends(_) | Map::Draining(_) | Map::RangeAddresses
        );
        let table: Box<dyn AnyTable> = match format2::convert(pin_path, &name)? {
            Some(contents) => Box::new(contents),
            None if came_later && !pin_path.join(&name).exists() => Box::new(Contents::new()),
            None => Box::new(Table::<K, V>::open(pin_path, &name)?),
        };
        self.tables.push((map, table));
        Ok(())
    }

    fn table(&self, map: Map) -> io::Result<&dyn AnyTable> {
        let found = self.tables.iter().find(|(open, _)| *open == map);
        Ok(&*found.ok_or(io::ErrorKind::NotFound)?.1)
    }
}

impl Maps for PinnedMaps {
    fn put(&self, map: Map, key: &[u8], value: &[u8]) -> io::Result<()> {
        let result = self.table(map)?.put_bytes(key, value);
        // A full trie says ENOSPC, which has the right kind already. A full hash map says E2BIG.
        result.map_err(|error| match error.raw_os_error() {
            Some(libc::E2BIG) => io::ErrorKind::StorageFull.into(),
            _ => error,
        })
    }

    fn delete(&self, map: Map, key: &[u8]) -> io::Result<()> {
        self.table(map)?.delete_bytes(key)
    }

    fn batch(&self, map: Map, keys: &[u8], values: Option<&[u8]>) -> usize {
        self.table(map)
            .map_or(0, |table| table.write_batch(keys, values))
    }

    fn look_up(&self, map: Map, key: &[u8]) -> io::Result<Option<Box<[u8]>>> {
        self.table(map)?.get_bytes(key)
    }

    fn scan(&self, map: Map, visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()> {
        self.table(map)?.scan_bytes(visit)
    }

    fn now(&self) -> io::Result<u32> {
        Ok(clock::now()?)
    }
}

/// A [`Table`] of any key and value.
trait AnyTable: Send + Sync {
    fn room(&self) -> u32;
    fn get_bytes(&self, key: &[u8]) -> io::Result<Option<Box<[u8]>>>;
    fn put_bytes(&self, key: &[u8], value: &[u8]) -> io::Result<()>;
    fn delete_bytes(&self, key: &[u8]) -> io::Result<()>;
    fn write_batch(&self, keys: &[u8], values: Option<&[u8]>) -> usize;
    fn scan_bytes(&self, visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()>;
}

impl<K: Entry, V: Entry> AnyTable for Table<K, V> {
    fn room(&self) -> u32 {
        self.capacity()
    }

    fn get_bytes(&self, key: &[u8]) -> io::Result<Option<Box<[u8]>>> {
        let key = K::try_read_from_bytes(key).or(Err(io::ErrorKind::InvalidInput))?;
        Ok(self.get(&key)?.map(|value| value.as_bytes().into()))
    }

    fn put_bytes(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match (K::try_read_from_bytes(key), V::try_read_from_bytes(value)) {
            (Ok(key), Ok(value)) => self.put(&key, &value),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    fn delete_bytes(&self, key: &[u8]) -> io::Result<()> {
        self.delete_raw(key)
    }

    fn write_batch(&self, keys: &[u8], values: Option<&[u8]>) -> usize {
        self.raw().write_batch(keys, values)
    }

    fn scan_bytes(&self, visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()> {
        for key in self.scan(|key, value| visit(key.as_bytes(), value.as_bytes()))? {
            visit(&key, &[]);
        }
        Ok(())
    }
}

/// A copy, which can only be read.
impl AnyTable for Contents {
    fn room(&self) -> u32 {
        self.len() as u32
    }

    fn get_bytes(&self, key: &[u8]) -> io::Result<Option<Box<[u8]>>> {
        Ok(self.get(key).cloned())
    }

    fn put_bytes(&self, _: &[u8], _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn write_batch(&self, _: &[u8], _: Option<&[u8]>) -> usize {
        0
    }

    fn delete_bytes(&self, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn scan_bytes(&self, visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()> {
        self.iter().for_each(|(key, value)| visit(key, value));
        Ok(())
    }
}
