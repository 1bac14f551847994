//! Maps in memory, which can fail, fill up, and be inspected after every write.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;

use proxy_common::SlotKey;

use crate::plan::{Map, Maps};

pub type Contents = BTreeMap<Map, BTreeMap<Vec<u8>, Vec<u8>>>;

pub const START: u32 = 1000;

type Inspector = Box<dyn Fn(&Contents)>;

#[derive(Default)]
pub struct FakeMaps {
    pub contents: RefCell<Contents>,
    pub capacities: BTreeMap<Map, usize>,
    pub inspector: Option<Inspector>,
    /// Each write takes one bit, from the lowest, and fails if it is set.
    pub faults: Cell<u128>,
    /// The writes left before the agent is killed, which to the maps is every later write failing.
    pub life: Cell<Option<u64>>,
    /// Ticks since the clock read [`START`].
    pub elapsed: u32,
}

impl FakeMaps {
    pub fn len(&self, map: Map) -> usize {
        self.contents.borrow().get(&map).map_or(0, BTreeMap::len)
    }

    fn write(&self, map: Map, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        let faults = self.faults.replace(self.faults.get() >> 1);
        let life = self.life.get();
        self.life.set(life.map(|life| life.saturating_sub(1)));
        if faults & 1 == 1 || life == Some(0) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let mut contents = self.contents.borrow_mut();
        let entries = contents.entry(map).or_default();
        let is_full = self.capacities.get(&map) == Some(&entries.len());
        match value {
            Some(_) if is_full && !entries.contains_key(key) => {
                return Err(io::ErrorKind::StorageFull.into());
            }
            Some(value) => entries.insert(key.into(), value.into()),
            None => entries.remove(key),
        };
        if let Some(inspect) = &self.inspector {
            inspect(&contents);
        }
        Ok(())
    }
}

impl Maps for FakeMaps {
    fn put(&self, map: Map, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.write(map, key, Some(value))
    }

    fn delete(&self, map: Map, key: &[u8]) -> io::Result<()> {
        self.write(map, key, None)
    }

    fn batch(&self, map: Map, keys: &[u8], values: Option<&[u8]>) -> usize {
        let keys = keys.chunks(size_of::<SlotKey>());
        let mut values = values.map(|values| values.chunks(values.len() / keys.len()));
        keys.take_while(|key| {
            self.write(map, key, values.as_mut().and_then(Iterator::next))
                .is_ok()
        })
        .count()
    }

    fn look_up(&self, map: Map, key: &[u8]) -> io::Result<Option<Box<[u8]>>> {
        let contents = self.contents.borrow();
        Ok(contents
            .get(&map)
            .and_then(|entries| Some(entries.get(key)?[..].into())))
    }

    fn scan(&self, map: Map, visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()> {
        for (key, value) in self.contents.borrow().get(&map).into_iter().flatten() {
            visit(key, value);
        }
        Ok(())
    }

    fn now(&self) -> io::Result<u32> {
        Ok(START + self.elapsed)
    }
}
