//! XDP is not told of a VLAN tag that the NIC has stripped, and would take the frame for an untagged one.
//! So NICs leave tags in the frame for as long as we have XDP on them.
//!
//! A symbolic link among the pins notes each offload that we have turned off, by its name and its device's index.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tracing::info;

use crate::host::ethtool::Feature;
use crate::host::inventory::Inventory;

/// For 802.1Q and 802.1ad.
const OFFLOADS: [&str; 2] = ["rx-vlan-hw-parse", "rx-vlan-stag-hw-parse"];

/// Fails if some frames of this uplink may still lose their tags.
pub fn keep(inventory: &Inventory, uplink: u32, pin_path: &Path) -> Result<()> {
    let nics = inventory
        .interfaces
        .iter()
        .filter(|&(&device, nic)| device == uplink || nic.bond == Some(uplink));
    // A bond strips nothing itself.
    for (device, nic) in nics.filter(|(_, nic)| !nic.is_bond()) {
        for offload in OFFLOADS {
            let cannot = || format!("cannot turn {offload} off on {}", nic.name);
            let feature = Feature::of(&nic.name, offload).with_context(cannot)?;
            if !feature.is_on().with_context(cannot)? {
                continue;
            }
            let note = pin_path.join(format!("{offload}_{device}"));
            if !note.is_symlink() {
                symlink("on", &note).with_context(|| format!("cannot write {}", note.display()))?;
            }
            feature.request(false).with_context(cannot)?;
            ensure!(!feature.is_on().with_context(cannot)?, cannot());
            info!(
                "XDP needs {offload} off on {}, and `cleanup` puts it back",
                nic.name
            );
        }
    }
    Ok(())
}

/// Turns the offloads on again, but for the uplinks that still have XDP.
pub fn restore(inventory: &Inventory, uplinks: &BTreeSet<u32>, pin_path: &Path) -> Result<()> {
    for entry in fs::read_dir(pin_path)? {
        let entry = entry?;
        let name = entry.file_name().display().to_string();
        let noted = name
            .split_once('_')
            .filter(|(offload, _)| OFFLOADS.contains(offload));
        let Some((offload, Ok(device))) = noted.map(|(offload, device)| (offload, device.parse()))
        else {
            continue;
        };
        if let Some(nic) = inventory.interfaces.get(&device) {
            if uplinks.contains(&nic.bond.unwrap_or(device)) {
                continue;
            }
            Feature::of(&nic.name, offload)
                .and_then(|feature| feature.request(true))
                .with_context(|| format!("cannot turn {offload} on again on {}", nic.name))?;
        }
        fs::remove_file(entry.path())?;
    }
    Ok(())
}
