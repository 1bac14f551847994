//! The programs on the node's devices, and the maps that describe those.

pub mod bounce;
pub mod budget;
mod cache_growth;
pub mod detach;
pub mod follow;
pub mod growth;
pub mod hooks;
pub mod node;
pub mod open_flows;
mod policy_engines;
pub mod preflight;
mod skipped_veths;
mod socket_hooks;
pub mod vlan_tags;

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result};
use proxy_common::Family;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tracing::info;

use self::hooks::Hooks;
use self::node::NodeTables;
use crate::bpf::migrate;
use crate::bpf::object::Object;
use crate::bpf::other_tc::OtherTc;
use crate::bpf::pins::Pins;
use crate::bpf::program::Program;
use crate::bpf::sizes::{Group, Sizes};
use crate::handover::{Upgrade, leave_udp_to_netfilter};
use crate::host::inventory::Inventory;
use crate::host::netlink::Netlink;
use crate::options::{NodeNetwork, Options};
use crate::reconcile::Outcome;
use crate::{fast_path, rules};

/// All that decides what is attached, and what the maps say of the node.
pub(crate) type Surroundings = (
    Inventory,
    Option<NodeNetwork>,
    BTreeMap<u32, OtherTc>,
    BTreeMap<u32, u8>,
    Sizes,
);

/// The loaded programs, and their attachments to this node's devices. Dropping it detaches nothing.
pub struct Datapath {
    pub(crate) options: Options,
    pub(crate) sizes: Sizes,
    /// As of the last pass.
    node: Option<NodeNetwork>,
    /// Where the programs' debug messages are carried into the log.
    runtime: Option<Handle>,
    pins: Pins,
    object: Object,
    tables: NodeTables,
    hooks: Hooks,
    fast_path: fast_path::Devices,
    /// What that has said of each device in the last pass. It goes by offloads too, which no inventory has.
    fast_path_bits: BTreeMap<u32, u8>,
    /// Changes when the maps that describe the node have.
    pub(crate) described: watch::Sender<()>,
    netlink: Netlink,
}

impl Datapath {
    /// Loads the programs and pins their maps, reusing those of an earlier run. Attaches nothing.
    /// The maps start small, and [`growth`] must follow them.
    pub fn open(options: &Options) -> Result<Self> {
        preflight::require(options)?;
        let pins = Pins::claim(&options.pin_path)?;
        migrate::end_released_move(&pins).context(
            "cannot finish an earlier release's move of its flows; the datapath is left running",
        )?;
        let mut netlink = Netlink::route().context("cannot open a netlink socket")?;
        let hooks = Hooks::new(options)?;
        let interfaces = Inventory::read(&mut netlink)?.interfaces;
        let is_used = |family| interfaces.values().any(|it| it.source(family).is_some());
        let sizes = Sizes::small(options.limits, &options.pin_path, is_used);
        let object = Object::load(options, &sizes, &pins)?;
        let tables = NodeTables::open(options)?;
        Ok(Self {
            fast_path: fast_path::Devices::new(options),
            fast_path_bits: BTreeMap::new(),
            described: watch::Sender::default(),
            options: options.clone(),
            sizes,
            node: None,
            runtime: None,
            pins,
            object,
            tables,
            hooks,
            netlink,
        })
    }

    /// Writes our rules, and attaches to every device, taking over earlier attachments with
    /// no gap. While the Node is not known, what depends on it stays as it is pinned.
    pub fn attach(
        &mut self,
        node: Option<&NodeNetwork>,
        prepare_nat: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let upgrade = Upgrade::begin(&self.pins)?;
        rules::prepare(&self.options)?;
        prepare_nat()?;
        let upgrade = upgrade
            .map(|upgrade| upgrade.hand_over(&self.pins))
            .transpose()?;
        // At a first start such flows are kube-proxy's, which the takeover moves to TC.
        if self.pins.links().exists() {
            leave_udp_to_netfilter(self.pins.root())?;
        }
        self.node = node.cloned();
        self.write()?;
        if let Some(upgrade) = upgrade {
            upgrade.finish(&self.pins, &mut self.object)?;
        }
        rules::remove_second_pass()?;
        self.hooks.require_xdp(&self.options)?;
        self.finish_migration()
    }

    /// Replaces some maps with larger ones, as a restart with other sizes would. Returns whether it
    /// could: they may be at their ceilings.
    pub(crate) fn grow(&mut self, group: Group, family: Option<Family>) -> Result<bool> {
        let Some(sizes) = self.sizes.grown(group, family) else {
            return Ok(false);
        };
        info!("making room in the map {}", group[0].0);
        self.reload(sizes)?;
        self.finish_migration().map(|()| true)
    }

    /// Gives back what a burst has left.
    pub(crate) fn shrink_flows(&mut self, family: Family, flows: u64) -> Result<()> {
        info!("making the map flows_v{} smaller", family as u8);
        self.reload(self.sizes.for_flows(family, flows))?;
        self.finish_migration()
    }

    /// Makes room for all of a first sync in one step, while there is little to copy.
    pub(crate) fn reserve(&mut self, needs: impl Fn(Family) -> (usize, usize)) -> Result<()> {
        let sizes = self.sizes.fitting(needs);
        if sizes != self.sizes {
            info!("making room in the Service maps");
            self.reload(sizes)?;
        }
        Ok(())
    }

    fn finish_migration(&mut self) -> Result<()> {
        // Sizes that have changed during one migration start the next.
        while migrate::finish(&self.pins)? {
            self.reload(self.sizes.clone())?;
        }
        Ok(())
    }

    fn reload(&mut self, sizes: Sizes) -> Result<()> {
        self.object = Object::load(&self.options, &sizes, &self.pins)?;
        self.sizes = sizes;
        self.carry_log(self.runtime.clone());
        self.write().map(drop)
    }

    pub(crate) fn carry_log(&mut self, runtime: Option<Handle>) {
        self.runtime = runtime;
        if let Some(runtime) = &self.runtime
            && let Some(log) = self.object.take_log()
        {
            runtime.spawn(log);
        }
    }

    pub(crate) fn reconcile(&mut self, node: Option<NodeNetwork>) -> Result<Outcome<Surroundings>> {
        self.node = node;
        let (inventory, writes) = self.write()?;
        // A failure may have cut a growth short.
        self.finish_migration()?;
        // What is written for a device that comes or goes during the pass is no repair.
        let has_changed = writes != 0 && Inventory::read(&mut self.netlink)? != inventory;
        if has_changed || self.hooks.skipped.is_waiting || self.pins.retired().exists() {
            return Ok(Outcome::Pending);
        }
        let desired = (
            inventory,
            self.node.clone(),
            self.hooks.others.clone(),
            self.fast_path_bits.clone(),
            self.sizes.clone(),
        );
        Ok(Outcome::InSync { desired, writes })
    }

    /// Loads the programs again, with or without their part for the tunnel, whose device has just come or gone.
    pub(crate) fn follow_tunnel(&mut self) -> Result<()> {
        self.reload(self.sizes.clone())
    }

    /// A program, loaded if it was not yet, for running it on a packet.
    pub fn program(&mut self, program: Program) -> Result<BorrowedFd<'_>> {
        self.object.program(program).map(|loaded| loaded.fd)
    }

    /// Returns the devices that it found, and the number of writes.
    fn write(&mut self) -> Result<(Inventory, u64)> {
        let found = Inventory::read(&mut self.netlink)?;
        let inventory = &found;
        let mut changes = self.object.restore_pins(&self.pins)?;
        self.hooks
            .survey(inventory, &self.pins, &mut self.netlink)?;
        // A device's entry comes before its programs.
        changes += self.describe(inventory)?;
        let xdp_before = self.hooks.xdp_devices().clone();
        // A flow that this object opens may need any of these programs.
        let attached = self.hooks.reconcile(
            &self.options,
            inventory,
            &self.pins,
            &mut self.object,
            &mut self.netlink,
        );
        changes += u64::from(self.object.take_over_pipeline(&self.pins)?) + attached?;
        if xdp_before != *self.hooks.xdp_devices() {
            changes += self.describe(inventory)?;
        }
        Ok((found, changes))
    }

    fn describe(&mut self, inventory: &Inventory) -> Result<u64> {
        self.fast_path_bits =
            (self.fast_path).bits(inventory, &self.hooks.others, self.hooks.xdp_devices());
        let writes = (self.tables).update(
            &self.options,
            inventory,
            self.node.as_ref(),
            &self.fast_path_bits,
        );
        self.described
            .send_if_modified(|()| !matches!(writes, Ok(0)));
        writes
    }
}
