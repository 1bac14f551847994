//! The Service maps, which are replaced with larger ones when a write finds no room.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use proxy_common::{Family, Service};
use zerocopy::TryFromBytes;

use crate::bpf::service_maps::PinnedMaps;
use crate::datapath::growth::SharedDatapath;
use crate::plan::{Map, Maps};

pub struct GrowingMaps {
    pin_path: PathBuf,
    current: Mutex<Arc<PinnedMaps>>,
    pub datapath: SharedDatapath,
}

impl GrowingMaps {
    pub fn open(pin_path: &Path, datapath: SharedDatapath) -> Result<Self> {
        Ok(Self {
            pin_path: pin_path.into(),
            current: Arc::new(PinnedMaps::open(pin_path)?).into(),
            datapath,
        })
    }

    /// What each can grow to.
    pub fn ceilings(&self) -> Vec<(Map, u32)> {
        let sizes = self.datapath.lock().sizes.clone();
        let ceiling = |map: Map| sizes.ceiling(&map.to_string());
        self.current()
            .capacities()
            .map(|(map, size)| (map, ceiling(map).unwrap_or(size)))
            .collect()
    }

    pub fn reserve(&self, needs: impl Fn(Family) -> (usize, usize)) -> Result<()> {
        let outcome = self.datapath.lock().reserve(needs);
        self.reopen().and(outcome)
    }

    fn reopen(&self) -> Result<()> {
        *self.lock() = Arc::new(PinnedMaps::open(&self.pin_path)?);
        Ok(())
    }

    fn current(&self) -> Arc<PinnedMaps> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Arc<PinnedMaps>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn make_room(&self, map: Map) -> Result<bool> {
        let outcome = self.datapath.make_room(map);
        // One that has failed may still have replaced them.
        if !matches!(outcome, Ok(false)) {
            self.reopen()?;
        }
        outcome
    }
}

impl Maps for GrowingMaps {
    fn put(&self, map: Map, key: &[u8], value: &[u8]) -> io::Result<()> {
        let failed = |error| io::Error::other(format!("{error:#}"));
        if let (Map::Services, Ok(service)) = (map, Service::try_read_from_bytes(value)) {
            self.datapath.make_room_for(&service).map_err(failed)?;
        }
        loop {
            let result = self.current().put(map, key, value);
            let is_full = result
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::StorageFull);
            if !is_full || !self.make_room(map).map_err(failed)? {
                return result;
            }
        }
    }

    fn delete(&self, map: Map, key: &[u8]) -> io::Result<()> {
        self.current().delete(map, key)
    }

    fn batch(&self, map: Map, keys: &[u8], values: Option<&[u8]>) -> usize {
        self.current().batch(map, keys, values)
    }

    fn look_up(&self, map: Map, key: &[u8]) -> io::Result<Option<Box<[u8]>>> {
        self.current().look_up(map, key)
    }

    fn scan(&self, map: Map, visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()> {
        self.current().scan(map, visit)
    }

    fn now(&self) -> io::Result<u32> {
        self.current().now()
    }
}
