//! Replacing a pinned map with one of another size or layout.
//!
//! Keys keep their layout. A value may grow at its end, and the new bytes start as zeros. Any other
//! change needs a conversion here.
//!
//! Most maps are copied. The flow tables change too fast for that: they are retired, and the new
//! programs inherit from them.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use aya::Ebpf;
use aya::maps::{Map, MapData, MapInfo};
use proxy_common::Family;
use tracing::info;

use super::flows;
use super::pins::Pins;
use super::sys::RawMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub kind: u32,
    pub key: u32,
    pub value: u32,
    pub entries: u32,
}

impl Shape {
    fn of(info: &MapInfo) -> Result<Self> {
        Ok(Self {
            kind: info.map_type()? as u32,
            key: info.key_size(),
            value: info.value_size(),
            entries: info.max_entries(),
        })
    }

    fn can_grow_into(&self, new: &Self) -> bool {
        self.kind == new.kind && self.key == new.key && self.value <= new.value
    }
}

/// What becomes of the maps that an earlier run pinned.
#[derive(Default)]
pub struct Migration {
    copied: Vec<String>,
    retired: Vec<String>,
    /// For each of the object's `old_*` maps, where the table that it stands for is pinned now.
    pub inherited: Vec<(String, PathBuf)>,
    /// By [`Family::index`]; zero if there is nothing to inherit.
    pub old_flow_sizes: [u32; 2],
}

impl Migration {
    pub fn plan(pins: &Pins, wanted: &[(String, Shape)]) -> Result<Self> {
        let mut migration = Self::default();
        let mut outgrown = Vec::new();
        for (name, shape) in wanted {
            let Some(pinned) = info_at(&pins.root().join(name))?
                .as_ref()
                .map(Shape::of)
                .transpose()?
            else {
                continue;
            };
            ensure!(
                pinned.can_grow_into(shape),
                "the pinned map {name} has a layout that this release does not know; the datapath is left running"
            );
            if !matches!(stem(name), "flows" | "legs") {
                migration
                    .copied
                    .extend((pinned != *shape).then(|| name.clone()));
            } else if pinned.value != shape.value || pinned.entries < shape.entries {
                // One that is too large can stay: the programs enforce `--max-flows` themselves.
                outgrown.push(name.clone());
            }
        }
        for family in Family::ALL {
            let pair = flow_tables(family);
            if pair
                .iter()
                .any(|name| outgrown.contains(name) || pins.retired().join(name).exists())
            {
                migration.inherit(pins, family, pair)?;
            }
        }
        Ok(migration)
    }

    /// An earlier start may have been killed at any step of this.
    fn inherit(&mut self, pins: &Pins, family: Family, pair: [String; 2]) -> Result<()> {
        for name in pair {
            let (current, retired) = (pins.root().join(&name), pins.retired().join(&name));
            let source = if retired.exists() {
                retired
            } else {
                current.clone()
            };
            let old =
                info_at(&source)?.with_context(|| format!("{} is missing", source.display()))?;
            if stem(&name) == "flows" {
                self.old_flow_sizes[family.index() as usize] = old.value_size();
            }
            self.inherited.push((format!("old_{name}"), source));
            if info_at(&current)?.is_some_and(|current| current.id() == old.id()) {
                self.retired.push(name);
            }
        }
        Ok(())
    }

    /// Whether the loader is to make this map anew, though one is pinned.
    pub fn replaces(&self, name: &str) -> bool {
        self.copied
            .iter()
            .chain(&self.retired)
            .any(|replaced| replaced == name)
    }

    /// Fills the new maps, and only if all fit, pins them in place of the old. The attached programs
    /// go on with the old ones until they are swapped.
    pub fn begin(&self, pins: &Pins, ebpf: &Ebpf) -> Result<()> {
        let pinned = |name: &str| MapData::from_pin(pins.root().join(name));
        let fresh = |name: &str| match ebpf.map(name) {
            Some(
                Map::HashMap(map) | Map::LruHashMap(map) | Map::Array(map) | Map::LpmTrie(map),
            ) => Ok(map),
            _ => bail!("the pinned map {name} has a layout that this release cannot take over"),
        };
        for name in &self.copied {
            copy(&pinned(name)?, fresh(name)?).with_context(|| {
                format!("cannot carry over the map {name}; the datapath is left running")
            })?;
        }
        for name in &self.retired {
            pins.pin(pinned(name)?.fd().as_fd(), &pins.retired().join(name))?;
        }
        for name in self.copied.iter().chain(&self.retired) {
            pins.pin(fresh(name)?.fd().as_fd(), &pins.root().join(name))?;
            info!(map = name, "replaced a map, for its new size or layout");
        }
        Ok(())
    }
}

/// Once the programs are swapped, moves the flows that no packet has moved yet. Returns whether
/// there were retired tables, which the programs should then let go of.
pub fn finish(pins: &Pins) -> Result<bool> {
    let (retired, spent) = (pins.retired(), pins.spent());
    let migrating = retired.exists();
    if migrating {
        flows::inherit_all(pins.root(), &retired)?;
        // In one step, so that no start finds half of a pair.
        fs::rename(&retired, &spent)?;
    }
    if spent.exists() {
        fs::remove_dir_all(&spent)?;
    }
    Ok(migrating)
}

/// A map's name without its family.
pub fn stem(name: &str) -> &str {
    name.strip_suffix("_v4")
        .or(name.strip_suffix("_v6"))
        .unwrap_or(name)
}

fn flow_tables(family: Family) -> [String; 2] {
    ["flows", "legs"].map(|stem| format!("{stem}_v{}", family as u8))
}

fn info_at(path: &Path) -> Result<Option<MapInfo>> {
    path.exists()
        .then(|| MapInfo::from_pin(path))
        .transpose()
        .with_context(|| format!("cannot open the map {}", path.display()))
}

fn copy(from: &MapData, to: &MapData) -> Result<()> {
    let (source, target) = (RawMap::of(from)?, RawMap::of(to)?);
    let (mut grown, mut outcome) = (
        vec![0; to.info()?.value_size() as usize],
        io::Result::Ok(()),
    );
    source.visit(from.info()?.map_type()?, |key, value| {
        grown[..value.len()].copy_from_slice(value);
        if outcome.is_ok() {
            outcome = target.update(key, &grown, 0);
        }
    })?;
    match outcome {
        Err(error) if matches!(error.raw_os_error(), Some(libc::E2BIG | libc::ENOSPC)) => {
            bail!(
                "it holds more than {} entries: raise --max-services or --max-endpoints",
                to.info()?.max_entries()
            )
        }
        outcome => Ok(outcome?),
    }
}
