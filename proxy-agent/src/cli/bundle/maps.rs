//! The pinned maps that `services` and `flows` do not show.

use std::fmt::Debug;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use aya::maps::MapInfo;
use proxy_common::{Device, LocalAddress, Settings, V4, V6};

use crate::bpf::object::pinned_maps;
use crate::bpf::state::read_counters;
use crate::bpf::table::{Entry, Prefix, Table};
use crate::cli::output::write_table;

pub fn sizes(out: &mut Vec<u8>, pin_path: &Path) -> Result<()> {
    let mut names = pinned_maps()?;
    names.sort();
    let row = |name: String| {
        let info = MapInfo::from_pin(pin_path.join(&name)).ok()?;
        let [key, value, room] =
            [info.key_size(), info.value_size(), info.max_entries()].map(|it| it.to_string());
        Some([
            name,
            format!("{:?}", info.map_type().ok()?),
            key,
            value,
            room,
        ])
    };
    Ok(write_table(
        out,
        ["MAP", "TYPE", "KEY", "VALUE", "ROOM"],
        names.into_iter().filter_map(row),
    )?)
}

pub fn node(out: &mut Vec<u8>, pin_path: &Path) -> Result<()> {
    writeln!(out, "counters\n  {:?}", read_counters(pin_path)?)?;
    dump::<u32, Settings>(out, pin_path, "settings")?;
    dump::<u32, Device>(out, pin_path, "devices")?;
    dump::<V4, LocalAddress>(out, pin_path, "addresses_v4")?;
    dump::<V6, LocalAddress>(out, pin_path, "addresses_v6")?;
    dump::<Prefix<V4>, u8>(out, pin_path, "pod_ranges_v4")?;
    dump::<Prefix<V6>, u8>(out, pin_path, "pod_ranges_v6")
}

fn dump<K: Entry + Debug, V: Entry + Debug>(
    out: &mut Vec<u8>,
    pin_path: &Path,
    name: &str,
) -> Result<()> {
    writeln!(out, "{name}")?;
    for (key, value) in Table::<K, V>::open(pin_path, name)?.entries()? {
        writeln!(out, "  {key:?}: {value:?}")?;
    }
    Ok(())
}
