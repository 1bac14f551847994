//! The programs on the node's devices, and the maps that describe those.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::stream;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::watch;

use super::adoption::EarlierFlows;
use super::fast_path::FastPath;
use super::hooks::Hooks;
use super::node::NodeTables;
use super::preflight;
use super::reconciler::{Cause, Outcome, Reconciler, Resource, changes_of};
use super::rules::Rules;
use super::second_pass::SecondPass;
use crate::datapath::bpf::object::{Object, Program};
use crate::datapath::bpf::other_tc::OtherTc;
use crate::datapath::bpf::pins::Pins;
use crate::datapath::bpf::{migrate, other_tc};
use crate::datapath::host::changes;
use crate::datapath::host::inventory::Inventory;
use crate::datapath::host::netlink::Netlink;
use crate::datapath::options::{MoreOptions, NodeNetwork, Options};

/// The loaded programs, and their attachments to this node's devices. Dropping it detaches nothing.
pub struct Datapath {
    options: Options,
    more: MoreOptions,
    pins: Pins,
    object: Object,
    tables: NodeTables,
    hooks: Hooks,
    fast_path: FastPath,
    netlink: Netlink,
}

impl Datapath {
    /// Loads the programs and pins their maps, reusing those of an earlier run. Attaches nothing.
    pub fn open(options: &Options) -> Result<Self> {
        Self::open_with(options, MoreOptions::default())
    }

    pub(crate) fn open_with(options: &Options, more: MoreOptions) -> Result<Self> {
        preflight::require(options)?;
        let pins = Pins::claim(&options.pin_path)?;
        let netlink = Netlink::route().context("cannot open a netlink socket")?;
        let hooks = Hooks::new(options)?;
        let object = Object::load(options, &more, &hooks.socket_settings(), &pins)?;
        let tables = NodeTables::open(options, &more)?;
        Ok(Self {
            fast_path: FastPath::open(options, &more)?,
            options: options.clone(),
            more,
            pins,
            object,
            tables,
            hooks,
            netlink,
        })
    }

    /// Writes our rules and routes, and attaches to every device, taking over earlier attachments with
    /// no gap. While the Node is not known, what depends on it stays as it is pinned.
    pub fn attach(&mut self, node: Option<&NodeNetwork>) -> Result<()> {
        Rules::new(self.more.masquerade_mark).prepare()?;
        self.second_pass().reconcile(Cause::Work)?;
        self.reconcile(node)?;
        self.hooks.require_xdp(&self.options)?;
        if migrate::finish(&self.pins)? {
            self.object = Object::load(
                &self.options,
                &self.more,
                &self.hooks.socket_settings(),
                &self.pins,
            )?;
            self.reconcile(node)?;
        }
        Ok(())
    }

    /// Follows devices, addresses and the Node, and repairs what others change.
    pub async fn follow(
        mut self,
        node: watch::Receiver<Option<NodeNetwork>>,
        sync_period: Duration,
        repairs: Counter,
    ) -> Result<Infallible> {
        let devices = changes::subscribe(changes::DEVICES | changes::TC)?;
        let devices = stream::select(devices, other_tc::tcx_changes());
        if let Some(log) = self.object.take_log() {
            tokio::spawn(log);
        }
        let reconciler = Reconciler::new(sync_period, repairs);
        let _adoption = reconciler.start(EarlierFlows(self.options.pin_path.clone()))?;
        let mut rules = reconciler.start(Rules::new(self.more.masquerade_mark))?;
        let second_pass = reconciler.start(self.second_pass())?;
        let nodes = changes_of(node.clone());
        let attachments = reconciler.start(Attachments {
            datapath: self,
            node,
        })?;
        tokio::select! {
            result = attachments.wake_on(stream::select(devices, nodes)) => result,
            result = second_pass.wake_on(changes::subscribe(changes::DEVICES)?) => result,
            error = rules.crashed() => Err(error),
        }
    }

    /// A program, loaded if it was not yet, for running it on a packet.
    pub fn program(&mut self, program: Program) -> Result<BorrowedFd<'_>> {
        self.object.program(program.name()).map(|loaded| loaded.fd)
    }

    fn second_pass(&self) -> SecondPass {
        SecondPass {
            reply_mark: self.more.reply_mark(),
        }
    }

    /// Returns the devices that it found, and the number of writes.
    fn reconcile(&mut self, node: Option<&NodeNetwork>) -> Result<(Inventory, u64)> {
        let found = Inventory::read(&mut self.netlink)?;
        let inventory = &found;
        let mut changes = self.object.restore_pins(&self.pins)?;
        // A device's entry comes before its programs.
        changes += self.tables.update(&self.options, inventory, node)?;
        // A flow that this `tc_serve` opens may need any of these programs.
        let attached = self.hooks.reconcile(
            &self.options,
            inventory,
            &self.pins,
            &mut self.object,
            &mut self.netlink,
        );
        changes += u64::from(self.object.take_over_pipeline()?) + attached?;
        changes += self.fast_path.update(inventory, &self.hooks)?;
        Ok((found, changes))
    }
}

struct Attachments {
    datapath: Datapath,
    node: watch::Receiver<Option<NodeNetwork>>,
}

impl Resource for Attachments {
    const NAME: &str = "the attachments and the node's entries";
    /// A device that lacks our programs may be a pod's.
    const LONGEST_PAUSE: Duration = Duration::from_secs(1);
    type Desired = (Inventory, Option<NodeNetwork>, BTreeMap<u32, OtherTc>);

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<Self::Desired>> {
        let node = self.node.borrow().clone();
        let (inventory, writes) = self.datapath.reconcile(node.as_ref())?;
        let hooks = &self.datapath.hooks;
        if hooks.skipped.is_waiting {
            return Ok(Outcome::Pending);
        }
        Ok(Outcome::InSync {
            desired: (inventory, node, hooks.others.clone()),
            writes,
        })
    }
}
