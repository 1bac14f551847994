//! Where our programs are attached, and whether the rules that they need are there, as the kernel has it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use aya::maps::MapData;
use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use proxy_common::Side;

use crate::bpf::features::has_tcx;
use crate::bpf::link::Hook;
use crate::bpf::other_tc::OtherTc;
use crate::bpf::pipeline::{PIPELINE, ProgramArray};
use crate::bpf::program::Program;
use crate::bpf::{clsact, link, other_tc, pins};
use crate::host::inventory::{Framing, Inventory};
use crate::host::netlink::Netlink;
use crate::nat;
use crate::netfilter::nftables;
use crate::rules::TABLE;

pub struct Hooks {
    pub inventory: Inventory,
    /// Each device that our TC programs belong on, with the sides that lack one.
    pub lacking: BTreeMap<u32, Vec<Side>>,
    pub others: BTreeMap<u32, OtherTc>,
    /// Whether the attached programs have `tc_dispatch` to call.
    pub has_pipeline: bool,
    /// Whether nftables has our table, which does all SNAT.
    pub has_table: bool,
    /// Whether that has the chains that do DNAT.
    pub has_dnat: bool,
    pin_path: PathBuf,
}

impl Hooks {
    pub fn read(pin_path: &Path) -> Result<Self> {
        let netlink = &mut Netlink::route()?;
        let inventory = Inventory::read(netlink)?;
        let mut lacking = BTreeMap::new();
        for (&device, interface) in &inventory.interfaces {
            if interface.is_old_veth()
                || matches!(interface.framing, None | Some(Framing::Loopback))
            {
                continue;
            }
            let lacks = |&side: &Side| {
                let pin = pins::links_in(pin_path).join(
                    Hook::Tc {
                        device,
                        side,
                        is_first: false,
                    }
                    .pin_name(),
                );
                let is_ours = |filters: Vec<clsact::Filter>| filters.iter().any(|it| it.is_ours);
                !link::is_attached(&pin)
                    && !clsact::filters(netlink, device, side).is_ok_and(is_ours)
            };
            let sides = [Side::Ingress, Side::Egress].into_iter();
            lacking.insert(device, sides.filter(lacks).collect());
        }
        Ok(Self {
            others: other_tc::survey_at(netlink, &inventory, pin_path)?,
            has_pipeline: has_pipeline(pin_path).unwrap_or(false),
            has_table: nftables::chains(Inet)?
                .iter()
                .any(|chain| chain.table == TABLE),
            has_dnat: nat::has_chains()?,
            pin_path: pin_path.into(),
            inventory,
            lacking,
        })
    }

    pub fn name(&self, device: u32) -> String {
        let interface = self.inventory.interfaces.get(&device);
        interface.map_or_else(|| format!("device {device}"), |it| it.name.clone())
    }

    pub fn lacks(&self, device: u32) -> &[Side] {
        self.lacking.get(&device).map_or(&[], Vec::as_slice)
    }

    /// Whether the agent may have left it to netfilter on purpose, as it does with a new veth where there
    /// is no TCX.
    pub fn is_skipped(&self, device: u32) -> bool {
        let interface = self.inventory.interfaces.get(&device);
        !has_tcx() && self.lacks(device).len() == 2 && interface.is_some_and(|it| it.is_pod_veth())
    }

    /// The devices that lack a program, and not on purpose.
    pub fn missing(&self) -> impl Iterator<Item = u32> {
        let devices = self.lacking.keys().copied();
        devices.filter(|&device| !self.lacks(device).is_empty() && !self.is_skipped(device))
    }

    /// The name of each pinned link, and whether it is attached.
    pub fn links(&self) -> BTreeMap<String, bool> {
        let pins = fs::read_dir(pins::links_in(&self.pin_path))
            .into_iter()
            .flatten()
            .flatten();
        pins.map(|pin| {
            (
                pin.file_name().display().to_string(),
                link::is_attached(&pin.path()),
            )
        })
        .collect()
    }

    /// Whether a socket hook picks the backends of the node's own TCP.
    pub fn picks_for_sockets(&self) -> bool {
        link::is_attached(&pins::links_in(&self.pin_path).join(Program::SocketEvents.name()))
    }
}

fn has_pipeline(pin_path: &Path) -> Result<bool> {
    let pipeline = MapData::from_pin(pin_path.join(PIPELINE))?;
    Ok(ProgramArray::of(&pipeline)?.id_at(0)?.is_some())
}
