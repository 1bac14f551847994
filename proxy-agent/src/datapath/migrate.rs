//! Carrying a pinned map's contents into one of another size or layout.
//!
//! Keys keep their layout. A value may grow at its end, and the new bytes start as zeros. Any other
//! change needs a conversion here.

use std::os::fd::AsFd;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use aya::Ebpf;
use aya::maps::{Map, MapData, MapType};
use tracing::info;

use super::flows;
use super::pins::{Pins, absent_is_fine};
use super::sys::RawMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub kind: u32,
    pub key: u32,
    pub value: u32,
    pub entries: u32,
}

impl Shape {
    fn of(map: &MapData) -> Result<Self> {
        let info = map.info()?;
        Ok(Self {
            kind: info.map_type()? as u32,
            key: info.key_size(),
            value: info.value_size(),
            entries: info.max_entries(),
        })
    }

    pub fn pinned_at(path: &Path) -> Result<Option<Self>> {
        let read = || Self::of(&MapData::from_pin(path)?);
        path.exists()
            .then(read)
            .transpose()
            .with_context(|| format!("cannot open the map {}", path.display()))
    }
}

/// A map's name without its family.
pub fn stem(name: &str) -> &str {
    name.strip_suffix("_v4")
        .or(name.strip_suffix("_v6"))
        .unwrap_or(name)
}

fn holds_flows(name: &str) -> bool {
    matches!(stem(name), "flows" | "legs")
}

/// The programs enforce `--max-flows` themselves, so a flow table that is too large can stay.
pub fn can_keep(name: &str, pinned: &Shape, wanted: &Shape) -> bool {
    let fits =
        pinned.entries == wanted.entries || (holds_flows(name) && pinned.entries > wanted.entries);
    fits && *pinned
        == Shape {
            entries: pinned.entries,
            ..*wanted
        }
}

/// Fills the new maps from the pinned ones, and only if all fit, pins them in their place. The
/// attached programs go on with the old ones until they are swapped.
pub fn begin(pins: &Pins, ebpf: &Ebpf, replaced: &[&str]) -> Result<()> {
    let mut pairs = Vec::new();
    for &name in replaced {
        let old = MapData::from_pin(pins.root().join(name))?;
        let new = match ebpf.map(name) {
            Some(
                Map::HashMap(map) | Map::LruHashMap(map) | Map::Array(map) | Map::LpmTrie(map),
            ) => map,
            _ => bail!("the pinned map {name} has a layout that this release cannot take over"),
        };
        let entries = copy(&old, new).with_context(|| {
            format!("cannot carry over the map {name}; the datapath is left running")
        })?;
        info!(
            map = name,
            entries, "carried a map over to its new size or layout"
        );
        pairs.push((name, old, new));
    }
    for (name, old, new) in pairs {
        // Unpinned, a map would lose its timers. If an earlier start got no further than this, its
        // retired map is still the one in use.
        let retired = pins.retired().join(name);
        if holds_flows(name) && !retired.exists() {
            pins.pin(old.fd().as_fd(), &retired)?;
        }
        pins.pin(new.fd().as_fd(), &pins.root().join(name))?;
    }
    Ok(())
}

/// Once the programs are swapped, fetches the flows that the old ones opened meanwhile.
pub fn finish(pins: &Pins) -> Result<()> {
    let Ok(retired) = fs::read_dir(pins.retired()) else {
        return Ok(());
    };
    for entry in retired {
        let entry = entry?;
        copy(
            &MapData::from_pin(entry.path())?,
            &MapData::from_pin(pins.root().join(entry.file_name()))?,
        )
        .with_context(|| format!("cannot carry over {}", entry.path().display()))?;
    }
    absent_is_fine(fs::remove_dir_all(pins.retired()))?;
    flows::recount(pins.root())
}

/// Entries that `to` has already are newer, and stay.
fn copy(from: &MapData, to: &MapData) -> Result<usize> {
    const IF_ABSENT: u64 = 1;
    let (old, new) = (Shape::of(from)?, Shape::of(to)?);
    let kind = from.info()?.map_type()?;
    ensure!(
        old.kind == new.kind && old.key == new.key && old.value <= new.value,
        "its layout is not one that this release knows"
    );
    // SAFETY: the sizes are the maps' own, and `begin` passes no per-CPU map.
    let (source, target) = unsafe {
        (
            RawMap::new(from.fd().as_fd(), old.key as usize, old.value as usize),
            RawMap::new(to.fd().as_fd(), new.key as usize, new.value as usize),
        )
    };
    let flags = if kind == MapType::Array { 0 } else { IF_ABSENT };
    let (mut grown, mut copied, mut outcome) = (vec![0; new.value as usize], 0, io::Result::Ok(()));
    source.visit(kind, |key, value| {
        grown[..value.len()].copy_from_slice(value);
        match target.update(key, &grown, flags) {
            Ok(()) => copied += 1,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => outcome = Err(error),
        }
    })?;
    match outcome {
        Err(error) if matches!(error.raw_os_error(), Some(libc::E2BIG | libc::ENOSPC)) => {
            bail!(
                "it holds more than {} entries: raise --max-services or --max-endpoints",
                new.entries
            )
        }
        outcome => Ok(outcome.map(|()| copied)?),
    }
}
