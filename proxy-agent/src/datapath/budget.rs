//! Keeping the flow tables within the memory limit of the agent's cgroup.

use anyhow::{Result, ensure};
use proxy_common::flow_table::{Flow, IndexEntry, Leg};
use proxy_common::{Address, Family, Tuple, V4, V6, fast_path};
use tracing::info;

use crate::host::cgroup;
use crate::host::inventory::Inventory;
use crate::host::netlink::Netlink;
use crate::options::Options;

/// The agent and its other maps, with a thousand Services, while it loads its programs.
const RESERVE: u64 = 48 << 20;
/// Under any limit there is room for this many.
const FEWEST_FLOWS: u32 = 1024;

/// Lowers the ceiling to what fits, and says how many that are.
pub fn fit(options: &mut Options) -> Result<()> {
    if let Some(memory) = cgroup::memory() {
        let interfaces = Inventory::read(&mut Netlink::route()?)?.interfaces;
        let is_used = |family| interfaces.values().any(|it| it.source(family).is_some());
        let fitting = flows_in(memory.limit, bytes_in_each_family(is_used));
        if fitting < options.limits.flows {
            (options.limits.flows, options.memory_limit) = (fitting, Some(memory.limit));
        }
    }
    let cause = options.memory_limit.map_or(String::new(), |bytes| {
        format!(", under the memory limit of {} MiB", bytes >> 20)
    });
    info!(
        "there is room for {} flows in each family{cause}",
        options.limits.flows
    );
    Ok(())
}

/// While a table grows, the flows of the old one are there twice.
fn flows_in(limit: u64, bytes_each: u64) -> u32 {
    let flows = limit.saturating_sub(RESERVE) / (bytes_each * 3 / 2).max(1);
    u32::try_from(flows).unwrap_or(u32::MAX).max(FEWEST_FLOWS)
}

/// Fails unless a table of so many flows fits beside all that is in memory now, which many Services add to.
pub fn require_room<A: Address>(flows: u32) -> Result<()> {
    if let Some(cgroup::Memory { limit, used }) = cgroup::memory() {
        ensure!(
            used + u64::from(flows) * flow_bytes::<A>() <= limit,
            "a table of {flows} flows does not fit under the memory limit of {} MiB",
            limit >> 20
        );
    }
    Ok(())
}

/// The fast path's cache gets only memory that the flows can never need.
pub fn has_room_for_cache<A: Address>(
    entries: u32,
    options: &Options,
    is_used: impl Fn(Family) -> bool,
) -> bool {
    cgroup::memory().is_none_or(|cgroup::Memory { limit, used }| {
        let flows = u64::from(options.limits.flows) * bytes_in_each_family(&is_used);
        used + flows + u64::from(entries) * size_of::<fast_path::Entry<A>>() as u64 <= limit
    })
}

/// For one flow in each of those that are used.
fn bytes_in_each_family(is_used: impl Fn(Family) -> bool) -> u64 {
    u64::from(is_used(Family::V4)) * flow_bytes::<V4>()
        + u64::from(is_used(Family::V6)) * flow_bytes::<V6>()
}

/// What the kernel takes for a flow in a full table: two entries, their buckets, and a place in the index.
fn flow_bytes<A: Address>() -> u64 {
    const BUCKET: usize = 16;
    let entries = allocated::<A, Flow<A>>() + allocated::<A, Leg<A>>();
    (entries + 2 * BUCKET + size_of::<IndexEntry<A>>()) as u64
}

/// An element of a hash map, in its slab.
fn allocated<A, V>() -> usize {
    const HEADER: usize = 56;
    const CGROUP_POINTER: usize = 8;
    let size = HEADER + size_of::<Tuple<A>>() + size_of::<V>();
    let slab = match size {
        65..=96 => 96,
        129..=192 => 192,
        _ => size.next_power_of_two(),
    };
    slab + CGROUP_POINTER
}
