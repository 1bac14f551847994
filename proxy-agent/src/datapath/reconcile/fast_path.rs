//! Where the fast path may start and end.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use proxy_common::fast_path::{IS_SHARED, PEER, TC, TCP, XDP};
use tracing::warn;

use super::hooks::Hooks;
use super::liberal_conntrack;
use super::node::make_equal;
use crate::datapath::bpf::other_tc::Classifiers;
use crate::datapath::bpf::table::Table;
use crate::datapath::host::inventory::{Framing, Interface, Inventory};
use crate::datapath::options::{MoreOptions, Options};

pub struct FastPath {
    devices: Table<u32, u8>,
    in_tc: bool,
    host_root: PathBuf,
    pin_path: PathBuf,
    has_warned: bool,
}

impl FastPath {
    pub fn open(options: &Options, more: &MoreOptions) -> Result<Self> {
        Ok(Self {
            devices: Table::open(&options.pin_path, "fast_devices")?,
            in_tc: more.fast_path,
            host_root: more.host_root.clone(),
            pin_path: options.pin_path.clone(),
            has_warned: false,
        })
    }

    /// Returns the number of writes.
    pub fn update(&mut self, inventory: &Inventory, hooks: &Hooks) -> Result<u64> {
        let mut wanted = HashMap::new();
        if self.in_tc || !hooks.xdp_devices().is_empty() {
            let tcp = if self.takes_tcp() { TCP } else { 0 };
            let devices = inventory.interfaces.iter().filter(|(_, interface)| {
                !interface.is_ours()
                    && (interface.framing == Some(Framing::Ethernet) || interface.bridge.is_some())
            });
            wanted.extend(devices.map(|(&device, interface)| {
                (device, self.hooks_at(device, interface, hooks) | tcp)
            }));
        }
        make_equal(&self.devices, wanted)
    }

    fn hooks_at(&self, device: u32, interface: &Interface, hooks: &Hooks) -> u8 {
        let on = |device| hooks.others.get(&device).copied().unwrap_or_default();
        // A packet that starts or ends at a bridge's port would skip the bridge's own device.
        let (own, bridge) = (on(device), interface.bridge.map(on).unwrap_or_default());
        if [own.on, bridge.on] != [[Classifiers::None; 2]; 2] || bridge.is_shaped {
            return IS_SHARED;
        }
        let bit = |bit, is_set| if is_set { bit } else { 0 };
        bit(TC, self.in_tc)
            | bit(PEER, interface.is_pod_veth() && !own.has_root_qdisc)
            | bit(XDP, hooks.xdp_devices().contains(&device) && !own.is_shaped)
    }

    fn takes_tcp(&mut self) -> bool {
        let outcome = liberal_conntrack::ensure(&self.host_root, &self.pin_path);
        if let Err(error) = &outcome
            && !self.has_warned
        {
            warn!("TCP stays off the fast path: {error:#}");
        }
        self.has_warned = outcome.is_err();
        outcome.is_ok()
    }
}
