//! Questions to a running datapath, which need no agent.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, PerCpuArray};
use proxy_common::{Client, Counter, Family, LocalAddress, MAX_COUNTERS, Settings, V4, V6};

use super::flows;
use super::pins::check_format;
use super::table::{Prefix, StoredAddress, Table};

#[derive(Debug)]
pub struct Counters {
    totals: Vec<u64>,
    flows: [u64; 2],
}

impl Counters {
    pub fn get(&self, counter: Counter) -> u64 {
        self.totals.get(counter as usize).copied().unwrap_or(0)
    }

    pub(crate) fn fast_path_packets(&self) -> u64 {
        self.get(Counter::FastPathPackets) + self.get(Counter::Xdp)
    }

    /// Packets dropped or refused, by the reason's label.
    pub(crate) fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Counter::DROPS
            .into_iter()
            .map(|(counter, reason)| (reason, self.get(counter)))
    }

    pub fn flows(&self, family: Family) -> u64 {
        self.flows[family.index() as usize]
    }
}

pub fn read_counters(pin_path: &Path) -> Result<Counters> {
    check_format(pin_path)?;
    let [v4, v6] = Family::ALL.map(|family| flows::total(pin_path, family));
    let counters = open_counters(pin_path)?;
    let total = |index| {
        Ok(counters
            .get(&index, 0)?
            .iter()
            .fold(0_u64, |sum, count| sum.wrapping_add(*count)))
    };
    Ok(Counters {
        totals: (0..MAX_COUNTERS as u32).map(total).collect::<Result<_>>()?,
        flows: [v4?, v6?],
    })
}

fn open_counters(pin_path: &Path) -> Result<PerCpuArray<MapData, u64>> {
    let map =
        MapData::from_pin(pin_path.join("counters")).context("cannot open the map counters")?;
    Ok(Map::PerCpuArray(map).try_into()?)
}

/// Format 2 kept these from the array's end down. To be called once its programs have stopped counting.
pub(super) fn move_format_2_counters(pin_path: &Path) -> Result<()> {
    use Counter::*;
    let moved = [
        FastPathPackets,
        Retries,
        Ejections,
        TunnelPackets,
        TunnelRefused,
        TunnelFallbacks,
    ];
    let mut counters = open_counters(pin_path)?;
    for (counter, old_index) in moved.into_iter().zip((0..MAX_COUNTERS as u32).rev()) {
        let (old, new) = (
            counters.get(&old_index, 0)?,
            counters.get(&(counter as u32), 0)?,
        );
        if old.iter().any(|&count| count != 0) {
            let sums = Vec::from_iter(old.iter().zip(new.iter()).map(|(old, new)| old + new));
            counters.set(old_index, vec![0; sums.len()].try_into()?, 0)?;
            counters.set(counter as u32, sums.try_into()?, 0)?;
        }
    }
    Ok(())
}

/// While draining, open flows go on and new ones are left to the stack.
pub fn set_draining(pin_path: &Path, draining: bool) -> Result<()> {
    let table = Table::<u32, Settings>::open(pin_path, "settings")?;
    let settings = table
        .get(&0)?
        .context("the map settings holds no valid value")?;
    Ok(table.put(
        &0,
        &Settings {
            draining,
            ..settings
        },
    )?)
}

/// What the programs take a client for, going by its address alone.
pub fn classify(pin_path: &Path, client: IpAddr) -> Result<Client> {
    fn classify_in<A: StoredAddress>(pin_path: &Path, client: IpAddr) -> Result<Client> {
        let address = A::from_ip(client).context("the address is of another family")?;
        let addresses = Table::<A, LocalAddress>::open_family(pin_path, "addresses", A::FAMILY)?;
        let pod_ranges = Table::<Prefix<A>, u8>::open_family(pin_path, "pod_ranges", A::FAMILY)?;
        Ok(
            if client.is_loopback() || addresses.get(&address)?.is_some() {
                Client::Node
            } else if pod_ranges
                .get(&Prefix {
                    bits: 8 * size_of::<A>() as u32,
                    key: address,
                })?
                .is_some()
            {
                Client::Pod
            } else {
                Client::Outside
            },
        )
    }
    match Family::of(client) {
        Family::V4 => classify_in::<V4>(pin_path, client),
        Family::V6 => classify_in::<V6>(pin_path, client),
    }
}
