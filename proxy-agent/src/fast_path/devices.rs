//! Where the fast path may start and end.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use proxy_common::fast_path::device::{IS_SHARED, PEER, TC, TCP, XDP};
use tracing::warn;

use super::conntrack;
use crate::bpf::other_tc::{Classifiers, OtherTc};
use crate::host::ethtool;
use crate::host::inventory::{Framing, Interface, Inventory};
use crate::options::{FastPathMode, Options};

pub struct Devices {
    in_tc: bool,
    is_on: bool,
    host_root: PathBuf,
    pin_path: PathBuf,
    has_warned: bool,
}

impl Devices {
    pub fn new(options: &Options) -> Self {
        Self {
            in_tc: options.fast_path != FastPathMode::Off,
            is_on: options.has_fast_path(),
            host_root: options.host_root.clone(),
            pin_path: options.pin_path.clone(),
            has_warned: false,
        }
    }

    /// The bits for each device that has any, by interface index.
    pub fn bits(
        &mut self,
        inventory: &Inventory,
        others: &BTreeMap<u32, OtherTc>,
        xdp_devices: &BTreeSet<u32>,
    ) -> BTreeMap<u32, u8> {
        if !self.is_on {
            return BTreeMap::new();
        }
        let tcp = bit(TCP, self.takes_tcp());
        let devices = inventory.interfaces.iter().filter(|(_, interface)| {
            let has_ethernet =
                interface.framing == Some(Framing::Ethernet) || interface.bridge.is_some();
            // What comes out of the tunnel is given an Ethernet header.
            !interface.is_old_veth() && (has_ethernet || interface.is_tunnel())
        });
        let on = |device| others.get(&device).copied().unwrap_or_default();
        let hooks = |device, interface: &Interface| {
            // A packet that starts or ends at a bridge's port would skip the bridge's own device.
            let (own, bridge) = (on(device), interface.bridge.map(on).unwrap_or_default());
            if [own.on, bridge.on] != [[Classifiers::None; 2]; 2] || bridge.is_shaped {
                return IS_SHARED;
            }
            bit(TC, self.in_tc)
                | bit(
                    PEER,
                    interface.is_pod_veth()
                        && !own.has_root_qdisc
                        && takes_unfinished_packets(interface),
                )
                | bit(XDP, xdp_devices.contains(&device) && !own.is_shaped)
        };
        devices
            .map(|(&device, interface)| (device, hooks(device, interface) | tcp))
            .collect()
    }

    fn takes_tcp(&mut self) -> bool {
        let outcome = conntrack::ensure(&self.host_root, &self.pin_path);
        if let Err(error) = &outcome
            && !self.has_warned
        {
            warn!("TCP stays off the fast path: {error:#}");
        }
        self.has_warned = outcome.is_err();
        outcome.is_ok()
    }
}

fn bit(bit: u8, is_set: bool) -> u8 {
    if is_set { bit } else { 0 }
}

/// A veth loses TSO if its checksum offload is turned off, or its other end gets native XDP. Then it has work to do.
fn takes_unfinished_packets(veth: &Interface) -> bool {
    ethtool::has_tso(&veth.name).unwrap_or(false)
}
