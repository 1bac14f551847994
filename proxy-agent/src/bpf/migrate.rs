//! Replacing a pinned map with one of another size or layout.
//!
//! Keys keep their layout. A value may grow at its end, and the new bytes start as zeros. Any other
//! change needs a conversion, as in [`format2`].
//!
//! Most maps are copied. The flow tables change too fast for that: they are retired, and the new
//! programs inherit from them.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use aya::Ebpf;
use aya::maps::{Map, MapData, MapInfo};
use aya::programs::ProgramInfo;
use proxy_common::released::{Format1, Format2};
use proxy_common::{Family, V4, V6};
use tracing::{info, warn};

use super::pins::{ADOPT_PROGRAM, Pins};
use super::sys::RawMap;
use super::{flows, format2};

const FLOW_TABLES: [&str; 2] = ["flows", "legs"];
/// These start empty when their feature comes or goes.
const DISPOSABLE: [&str; 3] = ["service_totals", "backend_totals", "ipvs_tuples"];
/// These describe one table of flows, and start empty with the next.
const WITH_FLOWS: [&str; 4] = ["entry_counts", "flow_slots", "flow_cursors", "sweeper"];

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
    /// Likewise: the size of `flow_slots_v*`.
    pub flow_room: [u32; 2],
}

impl Migration {
    /// The flow tables shrink only if that leaves ample room, so `wanted` may be raised. The programs enforce `--max-flows`.
    pub fn plan(pins: &Pins, wanted: &mut [(String, Shape)]) -> Result<Self> {
        let mut migration = Self::default();
        let mut outgrown = Vec::new();
        let may_shrink = |family| {
            let table = wanted
                .iter()
                .find(|(name, _)| *name == of_family("flows", family));
            let (flows, room) = (
                flows::total(pins.root(), family),
                table.map_or(0, |it| it.1.entries),
            );
            flows.is_ok_and(|flows| flows <= u64::from(room / 4))
        };
        let fixed = Family::ALL
            .into_iter()
            .filter(|&family| !may_shrink(family));
        let fixed = Vec::from_iter(
            fixed.flat_map(|family| FLOW_TABLES.map(|stem| of_family(stem, family))),
        );
        for (name, shape) in wanted.iter_mut() {
            let Some(pinned) = shape_at(&pins.root().join(&name))? else {
                continue;
            };
            ensure!(
                pinned.can_grow_into(shape) || has_released_flows(pins, name)?,
                "the pinned map {name} has a layout that this release does not know; the datapath is left running"
            );
            if FLOW_TABLES.contains(&stem(name)) {
                if fixed.contains(name) {
                    let flows = shape_at(&pins.root().join(name.replace("legs", "flows")))?;
                    shape.entries = shape.entries.max(flows.unwrap_or(pinned).entries);
                }
                outgrown.extend((pinned != *shape).then(|| name.clone()));
            } else if pinned != *shape && !WITH_FLOWS.contains(&stem(name)) {
                migration.copied.push(name.clone());
            }
        }
        for family in Family::ALL {
            let pair = FLOW_TABLES.map(|stem| of_family(stem, family));
            // Earlier formats count their entries elsewhere.
            let is_pinned = |stem| pins.root().join(of_family(stem, family)).exists();
            let is_uncounted = is_pinned("flows") && !is_pinned("entry_counts");
            if is_uncounted
                || pair
                    .iter()
                    .any(|name| outgrown.contains(name) || pins.retired().join(name).exists())
            {
                migration.inherit(pins, family, pair)?;
            }
            migration.size_index(pins, family, wanted)?;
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
            let is_current = info_at(&current)?.is_some_and(|current| current.id() == old.id());
            if stem(&name) == "flows" {
                self.old_flow_sizes[family.index() as usize] = old.value_size();
                let companions = WITH_FLOWS.map(|stem| of_family(stem, family));
                self.retired
                    .extend(companions.into_iter().filter(|_| is_current));
            }
            self.inherited.push((format!("old_{name}"), source));
            self.retired.extend(is_current.then_some(name));
        }
        Ok(())
    }

    /// `flow_slots_v*` has an entry for each flow that the table has room for.
    fn size_index(
        &mut self,
        pins: &Pins,
        family: Family,
        wanted: &mut [(String, Shape)],
    ) -> Result<()> {
        let (flows, index) = (of_family("flows", family), of_family("flow_slots", family));
        let kept = shape_at(&pins.root().join(&index))?.filter(|_| !self.replaces(&index));
        let table = wanted.iter().find(|(name, _)| *name == flows);
        let room = kept
            .or(table.map(|(_, shape)| *shape))
            .context("there is no flow table")?;
        for (_, shape) in wanted.iter_mut().filter(|(name, _)| *name == index) {
            shape.entries = room.entries;
        }
        self.flow_room[family.index() as usize] = room.entries;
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
    pub fn begin(&self, pins: &Pins, ebpf: &Ebpf) -> Result<Vec<Cache>> {
        let pinned = |name: &str| MapData::from_pin(pins.root().join(name));
        let fresh = |name: &str| match ebpf.map(name) {
            Some(
                Map::HashMap(map)
                | Map::LruHashMap(map)
                | Map::Array(map)
                | Map::PerCpuArray(map)
                | Map::PerCpuHashMap(map)
                | Map::LpmTrie(map),
            ) => Ok(map),
            _ => bail!("the pinned map {name} has a layout that this release cannot take over"),
        };
        let mut caches = Vec::new();
        for name in &self.copied {
            let (from, to) = (pinned(name)?, fresh(name)?);
            let carried = match ebpf.map(name) {
                _ if DISPOSABLE.contains(&stem(name)) => Ok(()),
                Some(Map::LruHashMap(_)) => Cache::copy(from, to).map(|cache| caches.push(cache)),
                _ => format2::convert(pins.root(), name).and_then(|converted| match converted {
                    Some(contents) => fill(to, &contents),
                    None => copy(&from, to, |_, _| true),
                }),
            };
            carried.with_context(|| {
                format!("cannot carry over the map {name}; the datapath is left running")
            })?;
        }
        for name in &self.retired {
            // A timer stops when its map loses its last pin.
            let (current, retired) = (pins.root().join(name), pins.retired().join(name));
            if current.exists() && !retired.exists() {
                pins.pin(pinned(name)?.fd().as_fd(), &retired)?;
            }
        }
        for name in self.copied.iter().chain(&self.retired) {
            pins.pin(fresh(name)?.fd().as_fd(), &pins.root().join(name))?;
            info!(map = name, "replaced a map, for its new size or layout");
        }
        Ok(caches)
    }
}

/// A map that the old programs go on writing after it has been copied, as they do `affinity_v*`.
pub struct Cache {
    from: MapData,
    to: MapData,
    copied: HashMap<Box<[u8]>, Box<[u8]>>,
}

impl Cache {
    fn copy(from: MapData, to: &MapData) -> Result<Self> {
        let mut cache = Self {
            from,
            to: MapData::from_fd(to.fd().as_fd().try_clone_to_owned()?)?,
            copied: HashMap::new(),
        };
        cache.catch_up().map(|()| cache)
    }

    /// Copies what has changed since the last time.
    pub fn catch_up(&mut self) -> Result<()> {
        copy(&self.from, &self.to, |key, value| {
            self.copied
                .insert(key.into(), value.into())
                .is_none_or(|before| *before != *value)
        })
    }
}

/// Once the programs are swapped, moves the flows that no packet has moved yet. Returns whether
/// that has emptied retired tables, which the programs should then let go of.
pub fn finish(pins: &Pins) -> Result<bool> {
    let (retired, spent) = (pins.retired(), pins.spent());
    let migrating = retired.exists();
    if migrating {
        flows::inherit_all(pins.root(), &retired)?;
        let unmoved = flows::unmoved(pins.root())?;
        if unmoved != 0 {
            warn!(
                flows = unmoved,
                "the new flow table has no room or no memory for some flows yet"
            );
            return Ok(false);
        }
        // In one step, so that no start finds half of a pair.
        fs::rename(&retired, &spent)?;
    }
    if spent.exists() {
        fs::remove_dir_all(&spent)?;
    }
    Ok(migrating)
}

/// An earlier release may have been stopped in a move of its own, with flows in two tables of its layout. Our
/// programs read only one.
pub fn end_released_move(pins: &Pins) -> Result<()> {
    let (root, retired) = (pins.root(), pins.retired());
    let mut targets = Vec::new();
    for name in Family::ALL.map(|family| of_family("flows", family)) {
        if let (Some(new), Some(old)) =
            (info_at(&root.join(&name))?, info_at(&retired.join(&name))?)
            && new.id() != old.id()
            && is_released(new.value_size())
        {
            targets.push(new.id());
        }
    }
    if targets.is_empty() {
        return Ok(());
    }
    let adopt = ProgramInfo::from_pin(root.join(ADOPT_PROGRAM))?;
    let known = adopt.map_ids()?.unwrap_or_default();
    if targets.iter().all(|id| known.contains(id)) {
        flows::inherit_all(root, &retired)?;
        fs::rename(&retired, pins.spent())?;
        return Ok(fs::remove_dir_all(pins.spent())?);
    }
    // No program has used the new tables yet. The flows go back last, so that a kill leaves this to be done again.
    let mut names = Vec::from_iter(fs::read_dir(&retired)?.flatten().map(|it| it.file_name()));
    names.sort_by_key(|name| name.as_encoded_bytes().starts_with(b"flows_"));
    names
        .iter()
        .try_for_each(|name| fs::rename(retired.join(name), root.join(name)))?;
    Ok(())
}

fn is_released(flow_size: u32) -> bool {
    let sizes = [
        size_of::<Format1<V4>>(),
        size_of::<Format2<V4>>(),
        size_of::<Format1<V6>>(),
        size_of::<Format2<V6>>(),
    ];
    sizes.contains(&(flow_size as usize))
}

/// Whether it is one of a pair of flow tables that a release has made. The programs read those.
fn has_released_flows(pins: &Pins, name: &str) -> Result<bool> {
    let flows = name.replace("legs", "flows");
    let shapes = [
        shape_at(&pins.root().join(&flows))?,
        shape_at(&pins.retired().join(&flows))?,
    ];
    Ok(
        FLOW_TABLES.contains(&stem(name))
            && shapes.iter().flatten().any(|it| is_released(it.value)),
    )
}

/// A map's name without its family.
pub fn stem(name: &str) -> &str {
    name.strip_suffix("_v4")
        .or(name.strip_suffix("_v6"))
        .unwrap_or(name)
}

fn of_family(stem: &str, family: Family) -> String {
    format!("{stem}_v{}", family as u8)
}

fn shape_at(path: &Path) -> Result<Option<Shape>> {
    info_at(path)?.as_ref().map(Shape::of).transpose()
}

fn info_at(path: &Path) -> Result<Option<MapInfo>> {
    path.exists()
        .then(|| MapInfo::from_pin(path))
        .transpose()
        .with_context(|| format!("cannot open the map {}", path.display()))
}

fn copy(
    from: &MapData,
    to: &MapData,
    mut is_wanted: impl FnMut(&[u8], &[u8]) -> bool,
) -> Result<()> {
    let (source, target) = (RawMap::of(from)?, RawMap::of(to)?);
    let (mut grown, mut outcome) = (
        vec![0; to.info()?.value_size() as usize],
        io::Result::Ok(()),
    );
    source.visit(from.info()?.map_type()?, |key, value| {
        grown[..value.len()].copy_from_slice(value);
        if outcome.is_ok() && is_wanted(key, value) {
            outcome = target.update(key, &grown, 0);
        }
    })?;
    name_the_limit(to, outcome)
}

fn fill(to: &MapData, contents: &format2::Contents) -> Result<()> {
    let (map, mut entries) = (RawMap::of(to)?, contents.iter());
    name_the_limit(
        to,
        entries.try_for_each(|(key, value)| map.update(key, value, 0)),
    )
}

fn name_the_limit(to: &MapData, outcome: io::Result<()>) -> Result<()> {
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
