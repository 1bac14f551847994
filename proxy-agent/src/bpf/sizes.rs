//! How large each map is. A hash map's buckets take 16 bytes for each entry that it has room for, so
//! the large ones start small, and grow up to what the flags allow.

use std::collections::BTreeMap;
use std::path::Path;

use aya::maps::{MapData, MapInfo};
use proxy_common::Family;

use super::migrate::stem;
use super::pins::is_format_1;
use super::sys::RawMap;
use super::{flows, format2};
use crate::options::Limits;

/// Maps that grow together, each with its size for a start.
pub type Group = &'static [(&'static str, u32)];

pub const PORTS: Group = &[("services", 16_384), ("names", 16_384), ("maglev", 4096)];
/// The programs count in these, so they cannot be copied once they are in use.
pub const SCHEDULERS: Group = &[
    ("cursors", COUNTS),
    ("connections_v4", COUNTS),
    ("connections_v6", COUNTS),
    ("waiting", 4096),
];
const COUNTS: u32 = 131_072;
/// The rest are for each family.
pub const BACKENDS: Group = &[("frontends", 16_384), ("slots", 32_768), ("members", 8192)];
pub const FLOWS: Group = &[
    ("flows", 65_536),
    ("flow_slots", 65_536),
    ("legs", 65_536),
    ("expected", 8192),
    ("datagrams", 8192),
    ("health", 4096),
    ("answers", 2048),
];
/// For all CPUs together.
pub const FAST_PATH: Group = &[("fast_path", 4096)];
pub const DRAINS: Group = &[("draining", 32_768)];
pub const TUNNEL: Group = &[("local_backends", 32_768)];
pub const NODES: Group = &[("nodes", 16_384)];
pub const AFFINITY: Group = &[("affinity", 65_536)];

/// What is not in use yet has this part of its size.
const UNUSED: u32 = 64;
const GROWTH: u32 = 4;

#[derive(Clone, PartialEq, Eq)]
pub struct Sizes {
    limits: Limits,
    /// By the map's name. It may be above the ceiling.
    grown_to: BTreeMap<String, u32>,
}

impl Sizes {
    pub fn at_ceilings(limits: Limits) -> Self {
        Self {
            limits,
            grown_to: BTreeMap::new(),
        }
    }

    /// What is pinned keeps its size, unless the first release has made it.
    pub fn small(limits: Limits, pin_path: &Path, is_used: impl Fn(Family) -> bool) -> Self {
        let (mut sizes, is_oversized) = (Self::at_ceilings(limits), is_format_1(pin_path));
        let of_family = |family| {
            [
                (BACKENDS, is_used(family)),
                (FLOWS, is_used(family)),
                (FAST_PATH, is_used(family)),
                (AFFINITY, false),
                (DRAINS, false),
                (TUNNEL, false),
                (NODES, false),
            ]
            .map(|(group, is_used)| (group, Some(family), is_used))
        };
        for (group, family, is_used) in Family::ALL
            .into_iter()
            .flat_map(of_family)
            .chain([(PORTS, None, true), (SCHEDULERS, None, false)])
        {
            for (name, usual) in names(group, family) {
                let pinned = match is_oversized && group != SCHEDULERS {
                    true => step_for(usual, entries(&pin_path.join(&name))),
                    false => {
                        MapInfo::from_pin(pin_path.join(&name)).map_or(0, |info| info.max_entries())
                    }
                };
                // A conversion may add entries. If it fails, the migration says why.
                let converted = format2::convert(pin_path, &name).ok().flatten();
                let pinned = pinned.max(converted.map_or(0, |contents| contents.len() as u32));
                sizes.grown_to.insert(
                    name,
                    pinned.max(if is_used { usual } else { usual / UNUSED }),
                );
            }
        }
        for family in Family::ALL.into_iter().filter(|_| is_oversized) {
            if let Ok(flows @ 1..) = flows::total(pin_path, family) {
                sizes = sizes.for_flows(family, flows);
            }
        }
        sizes
    }

    /// With the smallest flow tables in which these flows could double. The fast path's cache starts anew.
    pub fn for_flows(&self, family: Family, flows: u64) -> Self {
        let mut sizes = self.clone();
        sizes
            .grown_to
            .extend(names(FLOWS, Some(family)).chain(names(FAST_PATH, Some(family))));
        while sizes.is_crowded(family, 2 * flows)
            && let Some(grown) = sizes.grown(FLOWS, Some(family))
        {
            sizes = grown;
        }
        sizes
    }

    /// `None` for a map whose size the programs set.
    pub fn of(&self, map: &str) -> Option<u32> {
        let ceiling = self.ceiling(map)?;
        Some(
            self.grown_to
                .get(map)
                .map_or(ceiling, |&size| size.min(ceiling)),
        )
    }

    pub fn ceiling(&self, map: &str) -> Option<u32> {
        let limits = &self.limits;
        Some(match stem(map) {
            "frontends" | "services" | "names" | "source_ranges" | "service_totals" => {
                limits.services.saturating_mul(2)
            }
            "slots" | "members" => limits.endpoints,
            "draining" | "local_backends" => {
                (limits.endpoints / 4).max(limits.endpoints.min(65_536))
            }
            "cursors" | "connections" => COUNTS,
            "health" | "waiting" => 4096,
            "fast_path" => limits.flows.saturating_mul(2).clamp(4096, 524_288),
            "maglev" => (limits.endpoints / 8).max(1024),
            "flows" | "legs" | "flow_slots" | "ipvs_tuples" => limits.flows,
            "affinity" | "nodes" => 65_536,
            "expected" | "datagrams" | "answers" => 16_384,
            _ => return None,
        })
    }

    pub fn flows(&self, family: Family) -> u32 {
        self.of(&format!("flows_v{}", family as u8))
            .unwrap_or_default()
    }

    /// The entries of the fast path's cache, for all CPUs together.
    pub fn cache(&self, family: Family) -> u32 {
        self.of(&of_family("fast_path", Some(family)))
            .unwrap_or_default()
    }

    /// Whether the flow tables are to grow. That is early, since flows go on opening while the programs are loaded again.
    pub fn is_crowded(&self, family: Family, flows: u64) -> bool {
        let size = self.flows(family);
        flows > u64::from(size / factor_for_flows(size))
    }

    /// The entries that each of so many CPUs has in the fast path's cache.
    pub fn cache_entries(&self, family: Family, cpus: u32) -> u32 {
        1 << (self.cache(family) / cpus).max(32).ilog2()
    }

    /// Whether the group is still smaller than one that is in use would be.
    pub fn is_unused(&self, group: Group, family: Option<Family>) -> bool {
        names(group, family)
            .any(|(name, usual)| self.of(&name) < self.ceiling(&name).min(Some(usual)))
    }

    /// Grown until each family's ports and backends fit, as far as the ceilings allow.
    pub fn fitting(&self, needs: impl Fn(Family) -> (usize, usize)) -> Self {
        let (mut sizes, mut all_ports) = (self.clone(), 0);
        let mut fit = |group, family, stem: &str, entries: usize| {
            let name = of_family(stem, family);
            while sizes
                .of(&name)
                .is_some_and(|size| (size as usize) < entries)
                && let Some(grown) = sizes.grown(group, family)
            {
                sizes = grown;
            }
        };
        for family in Family::ALL {
            let (ports, backends) = needs(family);
            fit(BACKENDS, Some(family), "frontends", ports);
            fit(BACKENDS, Some(family), "slots", backends);
            all_ports += ports;
        }
        fit(PORTS, None, "services", all_ports);
        sizes
    }

    /// `None` at the ceilings.
    pub fn grown(&self, group: Group, family: Option<Family>) -> Option<Self> {
        let mut grown = self.clone();
        let factor = match family {
            Some(family) if group == FLOWS => factor_for_flows(self.flows(family)),
            _ => GROWTH,
        };
        for (name, usual) in names(group, family) {
            grown
                .grown_to
                .entry(name)
                .and_modify(|size| *size = size.saturating_mul(factor).max(usual));
        }
        names(group, family)
            .any(|(name, _)| grown.of(&name) != self.of(&name))
            .then_some(grown)
    }
}

/// A large table has room enough for a burst in its second half, and its empty places are much of its memory.
fn factor_for_flows(size: u32) -> u32 {
    if size < 262_144 { GROWTH } else { 2 }
}

/// The size that a map would have grown to with so many entries. Zero for none.
fn step_for(usual: u32, entries: u32) -> u32 {
    let steps = std::iter::successors(Some(usual), |size| size.checked_mul(GROWTH));
    let mut steps = [0].into_iter().chain(steps);
    steps.find(|&size| size >= entries).unwrap_or(u32::MAX)
}

/// Zero for a map that is not pinned. If it cannot be read, the migration says why.
fn entries(path: &Path) -> u32 {
    let mut count = 0;
    if let Ok(map) = MapData::from_pin(path)
        && let (Ok(raw), Ok(kind)) = (RawMap::of(&map), map.info().and_then(|it| it.map_type()))
    {
        let _ = raw.visit(kind, |_, _| count += 1);
    }
    count
}

fn names(group: Group, family: Option<Family>) -> impl Iterator<Item = (String, u32)> {
    group
        .iter()
        .map(move |&(stem, usual)| (of_family(stem, family), usual))
}

fn of_family(stem: &str, family: Option<Family>) -> String {
    family.map_or(stem.into(), |family| format!("{stem}_v{}", family as u8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_sync_gets_its_room_at_once_up_to_the_ceilings() {
        let small = Sizes::small(Limits::default(), Path::new("/nonexistent"), |_| true);
        for (needs, expected) in [
            ((10_000, 20_000), [16_384, 32_768, 32_768]),
            ((40_000, 200_000), [65_536, 524_288, 32_768]),
            ((usize::MAX, usize::MAX), [262_144, 1_048_576, 32_768]),
        ] {
            let sizes = small.fitting(|family| if family == Family::V4 { needs } else { (0, 0) });
            assert_eq!(
                ["services", "slots_v4", "slots_v6"].map(|map| sizes.of(map).unwrap()),
                expected
            );
        }
    }
}
