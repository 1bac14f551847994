//! What a request needs to go through the stack again, when our programs have met it too late: a device,
//! routes to it, and netfilter rules. `docs/architecture.md` has the picture.

mod device;
mod frontends;
mod rules;

use anyhow::{Context, Result};

pub use self::device::index;
pub(super) use self::device::{add_route, bring_up, link};
pub use self::frontends::{FrontendSets, add_frontends};
pub(super) use self::rules::{move_there, set_priority, table_family};
use super::reconciler::{Cause, Outcome, Resource};
use crate::datapath::host::inventory::{Interface, Inventory};
use crate::datapath::host::kernel::{families, has_ipv6};
use crate::datapath::host::netlink::Netlink;

pub struct SecondPass {
    pub reply_mark: u32,
}

impl Resource for SecondPass {
    const NAME: &str = "the second pass";
    type Desired = u32;

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<u32>> {
        let netlink = &mut Netlink::strict_route()?;
        let inventory = Inventory::read(netlink)?;
        let mtu = device::wanted_mtu(&inventory);
        let mut writes = device::ensure(netlink, mtu, self.reply_mark)?;
        if has_ipv6() && inventory.interfaces.values().any(Interface::is_tunnel) {
            device::leave_room_for_tunnel(netlink, mtu)?;
        }
        for family in families() {
            let written = rules::ensure(family, self.reply_mark);
            writes += written.context("the second pass needs nf_tables' dup and fib modules, and conntrack's zones and labels")?;
        }
        Ok(Outcome::InSync {
            desired: mtu,
            writes,
        })
    }
}

pub fn remove_all() -> Result<()> {
    families().try_for_each(rules::remove)?;
    device::remove(&mut Netlink::strict_route()?)
}
