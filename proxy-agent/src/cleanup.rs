//! Taking everything of ours off the node.

use std::path::Path;

use anyhow::{Context, Result, bail};
use aya::maps::MapInfo;
use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType, loaded_programs};

use crate::bpf::features::has_tcx;
use crate::bpf::object;
use crate::bpf::pins::{Pins, has_links};
use crate::datapath::{bounce, detach, vlan_tags};
use crate::host::inventory::{Inventory, xdp_programs};
use crate::host::netlink::Netlink;
use crate::host::saved_sysctls;
use crate::{handover, rules, tunnel};

/// Detaches every program and removes every pin, device, route and rule of ours. Fails while an agent runs,
/// and if the programs are pinned elsewhere.
pub fn cleanup(pin_path: &Path) -> Result<()> {
    let mut netlink = Netlink::route()?;
    if !has_links(pin_path)
        && let Some(device) = served_device(&mut netlink)?
    {
        bail!(
            "our programs are attached to {device}, but not pinned under {}: give the --pin-path that the \
             agent had, and mount its BPF file system there",
            pin_path.display()
        );
    }
    let pins = pin_path
        .exists()
        .then(|| Pins::claim(pin_path))
        .transpose()?;
    tunnel::remove()?;
    rules::remove_second_pass()?;
    detach::all(pins.as_ref(), &mut netlink)?;
    if pins.is_some() {
        vlan_tags::restore(
            &Inventory::read(&mut netlink)?,
            &Default::default(),
            pin_path,
        )?;
    }
    bounce::remove()?;
    handover::remove_guard()?;
    rules::remove_all()?;
    saved_sysctls::restore(pin_path)?;
    pins.map_or(Ok(()), |pins| pins.remove(&object::pinned_maps()?))
}

/// One on which a link holds a program of ours. `clsact` filters need no pin to be removed.
fn served_device(netlink: &mut Netlink) -> Result<Option<String>> {
    if has_tcx() {
        for interface in Inventory::read(netlink)?
            .interfaces
            .into_values()
            .filter(|it| it.framing.is_some())
        {
            let (_, programs) = SchedClassifier::query_tcx(&interface.name, TcAttachType::Ingress).context(
                "nothing is pinned under --pin-path, and it takes CAP_SYS_ADMIN to tell whose programs are attached",
            )?;
            if programs.iter().any(is_ours) {
                return Ok(Some(interface.name));
            }
        }
        return Ok(None);
    }
    let is_our_id = |id| {
        loaded_programs()
            .flatten()
            .any(|program| program.id() == id && is_ours(&program))
    };
    Ok(xdp_programs(netlink)?
        .into_iter()
        .find_map(|(device, id)| is_our_id(id).then_some(device)))
}

/// Many programs are called `tc_ingress`, so this goes by their maps.
fn is_ours(program: &ProgramInfo) -> bool {
    let mut maps = program
        .map_ids()
        .ok()
        .flatten()
        .unwrap_or_default()
        .into_iter()
        .flat_map(MapInfo::from_id);
    maps.any(|map| {
        matches!(
            map.name_as_str(),
            Some("frontend_ports" | "leg_counts" | "legs_v4")
        )
    })
}
