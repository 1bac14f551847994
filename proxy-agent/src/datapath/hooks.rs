//! Which program belongs where on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Result, ensure};
use proxy_common::Side;
use tracing::{info, warn};

use super::skipped_veths::SkippedVeths;
use super::socket_hooks::Sockets;
use super::{bounce, vlan_tags};
use crate::bpf::features::has_tcx;
use crate::bpf::link::Hook;
use crate::bpf::object::Object;
use crate::bpf::other_tc::{Classifiers, OtherTc};
use crate::bpf::pins::Pins;
use crate::bpf::program::Program;
use crate::bpf::{clsact, link, other_tc};
use crate::host::inventory::{Framing, Interface, Inventory};
use crate::host::netlink::Netlink;
use crate::options::{Options, XdpMode};

pub struct Hooks {
    sockets: Sockets,
    /// Those on which XDP may forward.
    xdp_devices: BTreeSet<u32>,
    /// Those on which it is attached but may not, since they strip VLAN tags.
    idle_xdp_devices: BTreeSet<u32>,
    pub skipped: SkippedVeths,
    pub others: BTreeMap<u32, OtherTc>,
}

impl Hooks {
    pub fn new(options: &Options) -> Result<Self> {
        let sockets = Sockets::new(options)?;
        info!("socket hooks: {sockets}");
        Ok(Self {
            sockets,
            xdp_devices: BTreeSet::new(),
            idle_xdp_devices: BTreeSet::new(),
            skipped: SkippedVeths::default(),
            others: BTreeMap::new(),
        })
    }

    pub fn xdp_devices(&self) -> &BTreeSet<u32> {
        &self.xdp_devices
    }

    pub fn require_xdp(&self, options: &Options) -> Result<()> {
        ensure!(
            options.xdp == XdpMode::Off
                || !self.xdp_devices.is_empty()
                || !self.idle_xdp_devices.is_empty(),
            "--xdp is on, but no network card or bond holds an address of this node. XDP cannot \
             serve a bridge or a VLAN: use --xdp=off"
        );
        Ok(())
    }

    /// Looks at what others have in TC.
    pub fn survey(
        &mut self,
        inventory: &Inventory,
        pins: &Pins,
        netlink: &mut Netlink,
    ) -> Result<()> {
        self.others = other_tc::survey(netlink, inventory, pins)?;
        self.skipped.update(inventory, &self.others);
        Ok(())
    }

    /// Attaches what is missing or outdated and detaches the rest; returns how many it changed. A
    /// device that fails holds up no other.
    pub fn reconcile(
        &mut self,
        options: &Options,
        inventory: &Inventory,
        pins: &Pins,
        object: &mut Object,
        netlink: &mut Netlink,
    ) -> Result<u64> {
        let skipped = &self.skipped.devices;
        let bounced = bounce::devices(inventory, &self.others, skipped);
        let mut wanted = on_devices(options, inventory, skipped, &bounced, &self.others);
        wanted.extend(self.sockets.hooks());
        fs::create_dir_all(pins.links())?;
        // First, since a device takes XDP in only one mode at a time.
        let mut changes = link::detach_except(
            pins,
            &wanted.iter().map(|(hook, _)| hook.pin_name()).collect(),
        )?;
        if !has_tcx() {
            changes += clsact::detach_from(
                netlink,
                inventory.interfaces.iter().filter(|(device, interface)| {
                    tc_program(interface, Side::Ingress).is_none() || skipped.contains(device)
                }),
                &[Side::Ingress, Side::Egress],
            )?;
        }
        let mut with_xdp = BTreeSet::new();
        // A chain with no program that tags for it does nothing, so it comes first.
        let mut failure = bounce::ensure(inventory, &bounced)
            .map(|writes| changes += writes)
            .err();
        let mut failed_devices = BTreeSet::new();
        for (hook, program) in &wanted {
            if matches!(hook, Hook::Tc { device, .. } if failed_devices.contains(device)) {
                continue;
            }
            if link::needs_new_instance(pins, hook, object.program(*program)?) {
                object.unload(*program)?;
            }
            let program = object.program(*program)?;
            let attached = match *hook {
                Hook::Tc {
                    device,
                    side,
                    is_first,
                } if !has_tcx() => clsact::attach(netlink, device, side, is_first, program),
                _ => link::attach(pins, hook, program),
            };
            match (attached, hook) {
                (Ok(changed), _) => {
                    changes += u64::from(changed);
                    if let Hook::Xdp { device, .. } = hook {
                        with_xdp.insert(*device);
                    }
                }
                // The device went while we were at it.
                (Err(error), _)
                    if error
                        .downcast_ref::<std::io::Error>()
                        .and_then(std::io::Error::raw_os_error)
                        == Some(libc::ENODEV) => {}
                (Err(error), hook) => {
                    if let Hook::Tc { device, .. } = hook {
                        failed_devices.insert(*device);
                    }
                    failure.get_or_insert(error.context(format!(
                        "cannot attach {} to {}",
                        program.name,
                        describe(hook, inventory)
                    )));
                }
            }
        }
        self.keep_vlan_tags(inventory, &with_xdp, pins)?;
        failure.map_or(Ok(changes), Err)
    }

    fn keep_vlan_tags(
        &mut self,
        inventory: &Inventory,
        with_xdp: &BTreeSet<u32>,
        pins: &Pins,
    ) -> Result<()> {
        let idle_before = std::mem::take(&mut self.idle_xdp_devices);
        for &device in with_xdp {
            if let Err(error) = vlan_tags::keep(inventory, device, pins.root()) {
                self.idle_xdp_devices.insert(device);
                if !idle_before.contains(&device) {
                    warn!("XDP would not see VLAN tags, and leaves this uplink to TC: {error:#}");
                }
            }
        }
        self.xdp_devices = with_xdp - &self.idle_xdp_devices;
        vlan_tags::restore(inventory, with_xdp, pins.root())
    }
}

fn on_devices(
    options: &Options,
    inventory: &Inventory,
    skipped: &BTreeSet<u32>,
    bounced: &BTreeSet<u32>,
    others: &BTreeMap<u32, OtherTc>,
) -> Vec<(Hook, Program)> {
    let mut hooks = Vec::new();
    // Egress first: nothing is translated on ingress before its way back is ready.
    for side in [Side::Egress, Side::Ingress] {
        let interfaces = inventory
            .interfaces
            .iter()
            .filter(|(device, _)| !skipped.contains(device));
        hooks.extend(interfaces.filter_map(|(&device, interface)| {
            let is_bounced = bounced.contains(&device);
            // Others must see a reply as it leaves the node, and may end the chain.
            let has_others = others
                .get(&device)
                .is_some_and(|it| it.on[side as usize] != Classifiers::None);
            let is_first = is_bounced || (side == Side::Egress && has_others);
            let program = match tc_program(interface, side)? {
                Program::TcIngress if is_bounced => Program::TcIngressLate,
                program => program,
            };
            Some((
                Hook::Tc {
                    device,
                    side,
                    is_first,
                },
                program,
            ))
        }));
    }
    if options.xdp != XdpMode::Off {
        let uplinks = inventory
            .interfaces
            .iter()
            .filter(|(_, interface)| interface.is_uplink());
        hooks.extend(uplinks.map(|(&device, _)| {
            (
                Hook::Xdp {
                    device,
                    native: options.xdp == XdpMode::Native,
                },
                Program::Xdp,
            )
        }));
    }
    hooks
}

fn tc_program(interface: &Interface, side: Side) -> Option<Program> {
    if interface.is_old_veth() {
        return None;
    }
    if interface.is_tunnel() {
        return Some(match side {
            Side::Ingress => Program::TcTunnelIn,
            Side::Egress => Program::TcTunnelOut,
        });
    }
    match (interface.framing?, side) {
        (Framing::Loopback, _) => None,
        (Framing::Ethernet, Side::Ingress) => Some(Program::TcIngress),
        (Framing::Ethernet, Side::Egress) => Some(Program::TcEgress),
        (Framing::Raw, Side::Ingress) => Some(Program::TcIngressRaw),
        (Framing::Raw, Side::Egress) => Some(Program::TcEgressRaw),
    }
}

fn describe(hook: &Hook, inventory: &Inventory) -> String {
    let name = |device| {
        inventory
            .interfaces
            .get(device)
            .map_or("?", |interface| &interface.name)
    };
    match hook {
        Hook::Tc { device, .. }
        | Hook::Xdp {
            device,
            native: false,
        } => name(device).to_owned(),
        Hook::Xdp {
            device,
            native: true,
        } => format!(
            "{} in native mode (--xdp=generic works with any driver)",
            name(device)
        ),
        Hook::Socket { cgroup, .. } => cgroup.display().to_string(),
    }
}
