//! Everything that talks to the kernel: loading, pinning, attaching, and reading and writing maps.

mod flows;
mod hooks;
mod inventory;
mod migrate;
mod netlink;
mod node;
mod object;
pub mod on_link;
mod options;
mod pins;
mod preflight;
mod programmer;
mod state;
pub mod sys;
mod table;

use std::convert::Infallible;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

pub use self::flows::{count_connections, live_flows};
use self::hooks::Hooks;
use self::inventory::Inventory;
pub use self::netlink::unless_gone;
use self::netlink::{Changes, Netlink};
use self::node::NodeTables;
use self::object::Object;
pub use self::object::Program;
pub use self::options::*;
use self::pins::Pins;
pub use self::pins::{Pins as Claim, has_links};
pub use self::preflight::{Check, Severity, preflight};
pub use self::programmer::*;
pub use self::state::{Counters, classify, read_counters, set_draining};
pub use self::table::*;

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The loaded programs, and their attachments to this node's devices. Dropping it detaches nothing.
pub struct Datapath {
    options: Options,
    pins: Pins,
    object: Object,
    tables: NodeTables,
    hooks: Hooks,
    netlink: Netlink,
    /// What the last complete pass was made for. If a pass for the same changes anything, someone
    /// else has been at our state.
    settled: Option<(Inventory, Option<NodeNetwork>)>,
}

impl Datapath {
    /// Loads the programs and pins their maps, reusing those of an earlier run. Attaches nothing.
    pub fn open(options: &Options) -> Result<Self> {
        preflight::require(options)?;
        let pins = Pins::claim(&options.pin_path)?;
        let netlink = Netlink::connect()?;
        pins.stamp_format()?;
        let hooks = Hooks::new(options)?;
        let object = Object::load(options, &hooks.socket_settings(), &pins)?;
        let tables = NodeTables::open(options)?;
        Ok(Self {
            options: options.clone(),
            pins,
            object,
            tables,
            hooks,
            netlink,
            settled: None,
        })
    }

    /// Attaches to every device, taking over earlier attachments with no gap. While the Node is not
    /// known, what depends on it stays as it is pinned.
    pub fn attach(&mut self, node: Option<&NodeNetwork>) -> Result<()> {
        self.reconcile(node)?;
        self.hooks.require_xdp(&self.options)?;
        if migrate::finish(&self.pins)? {
            self.object = Object::load(&self.options, &self.hooks.socket_settings(), &self.pins)?;
            self.settled = None;
            self.reconcile(node)?;
        }
        Ok(())
    }

    /// Follows devices, addresses and the Node, and repairs what others change.
    pub async fn follow(
        mut self,
        mut node: watch::Receiver<Option<NodeNetwork>>,
        sync_period: Duration,
        repairs: Counter,
    ) -> Result<Infallible> {
        let mut changes = Changes::of_devices()?;
        if let Some(log) = self.object.take_log() {
            tokio::spawn(log);
        }
        flows::adopt_in_background(self.options.pin_path.clone());
        loop {
            let network = node.borrow_and_update().clone();
            // Attaching waits for the kernel for milliseconds, which no Service update should.
            let outcome;
            (self, outcome) = tokio::task::spawn_blocking(move || {
                let outcome = self.reconcile(network.as_ref());
                (self, outcome)
            })
            .await?;
            let wait = match outcome {
                Ok(repaired) => {
                    if repaired != 0 {
                        warn!(
                            repaired,
                            "repaired attachments or node entries that someone else had changed"
                        );
                        repairs.inc_by(repaired);
                    }
                    sync_period
                }
                Err(error) => {
                    warn!("{error:#}; trying again");
                    RETRY_DELAY.min(sync_period)
                }
            };
            tokio::select! {
                changed = changes.next() => changed.context("cannot follow the node's devices")?,
                Ok(()) = node.changed() => {}
                () = sleep_until(Instant::now() + wait) => {}
            }
        }
    }

    /// A program, loaded if it was not yet, for running it on a packet.
    pub fn program(&mut self, program: Program) -> Result<BorrowedFd<'_>> {
        self.object.program(program).map(|loaded| loaded.fd)
    }

    /// Returns how many things it found changed by someone else.
    fn reconcile(&mut self, node: Option<&NodeNetwork>) -> Result<u64> {
        let inputs = (Inventory::read(&mut self.netlink)?, node.cloned());
        let (inventory, was_settled) = (&inputs.0, self.settled.take().as_ref() == Some(&inputs));
        let mut changes = self.object.restore_pins(&self.pins)?;
        // A device's entry comes before its programs, and its `has_xdp` after them.
        changes += self
            .tables
            .update(&self.options, inventory, node, self.hooks.xdp_devices())?;
        changes += u64::from(self.object.take_over_pipeline()?);
        changes += self.hooks.reconcile(
            &self.options,
            inventory,
            &self.pins,
            &mut self.object,
            &mut self.netlink,
        )?;
        changes += self
            .tables
            .update(&self.options, inventory, node, self.hooks.xdp_devices())?;
        self.settled = Some(inputs);
        Ok(if was_settled { changes } else { 0 })
    }
}

/// Detaches every program and removes every pin and route of ours. Fails while an agent runs.
pub fn cleanup(pin_path: &Path) -> Result<()> {
    let pins = pin_path
        .exists()
        .then(|| Pins::claim(pin_path))
        .transpose()?;
    on_link::remove_all()?;
    hooks::detach_all(pins.as_ref(), &mut Netlink::connect()?)?;
    pins.map_or(Ok(()), |pins| pins.remove(&object::pinned_maps()?))
}
