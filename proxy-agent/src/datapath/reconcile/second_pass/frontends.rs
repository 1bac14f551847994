//! The frontends, copied into nftables sets, so that a rule can tell a request that missed our programs.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proxy_common::{
    Family, Flow, Frontend, FrontendKey, FrontendKind, Path as FlowPath, Protocol, Tuple, V4, V6,
};

use super::rules::sets;
use crate::datapath::bpf::table::{StoredAddress, Table};
use crate::datapath::host::kernel::families;
use crate::datapath::host::netfilter::nftables::Set;
use crate::datapath::reconcile::reconciler::{Cause, Outcome, Resource};

type Keys = HashSet<Vec<u8>>;

pub struct FrontendSets {
    pin_path: PathBuf,
    /// What the sets hold, by [`Family::index`]. `None` at first and after a failure.
    written: [[Option<Keys>; 2]; 2],
}

impl FrontendSets {
    pub fn new(pin_path: PathBuf) -> Self {
        Self {
            pin_path,
            written: Default::default(),
        }
    }

    /// Returns how many of the sets someone else had changed.
    fn update<A: StoredAddress>(&mut self, cause: Cause) -> Result<u64> {
        let table =
            Table::<FrontendKey<A>, Frontend>::open_family(&self.pin_path, "frontends", A::FAMILY)?;
        let (sets, mut wanted) = (sets(A::FAMILY), [Keys::new(), Keys::new()]);
        table.scan(|key, frontend| {
            let which = usize::from(frontend.kind == FrontendKind::NodePort);
            wanted[which].insert(sets[which].key(key.address.to_ip(), key.protocol, key.port));
        })?;
        let mut repairs = 0;
        for ((set, mut wanted), written) in sets
            .iter()
            .zip(wanted)
            .zip(&mut self.written[A::FAMILY.index() as usize])
        {
            let failure = || {
                format!(
                    "cannot write the set {} in nftables table {}",
                    set.name, set.table
                )
            };
            let held = match written.take() {
                Some(held) if cause == Cause::Work => held,
                last => {
                    let held = set
                        .ensure()
                        .and_then(|_| set.keys())
                        .with_context(failure)?;
                    repairs += u64::from(last.is_some_and(|last| last != held));
                    held
                }
            };
            set.add(wanted.difference(&held)).with_context(failure)?;
            if !held.is_subset(&wanted) {
                wanted.extend(
                    in_use::<A>(&self.pin_path, set)?
                        .intersection(&held)
                        .cloned(),
                );
                set.remove(held.difference(&wanted)).with_context(failure)?;
            }
            *written = Some(wanted);
        }
        Ok(repairs)
    }
}

impl Resource for FrontendSets {
    const NAME: &str = "the sets of frontends";
    /// A pass reads every frontend.
    const REST: u32 = 10;
    type Desired = ();

    fn reconcile(&mut self, cause: Cause) -> Result<Outcome<()>> {
        let update = |family| match family {
            Family::V4 => self.update::<V4>(cause),
            Family::V6 => self.update::<V6>(cause),
        };
        let writes = families().map(update).sum::<Result<_>>()?;
        Ok(Outcome::InSync {
            desired: (),
            writes,
        })
    }
}

/// A connection outlives its frontend. One on its second pass has no Ethernet address for its client.
fn in_use<A: StoredAddress>(pin_path: &Path, set: &Set) -> Result<Keys> {
    let mut keys = Keys::new();
    Table::<Tuple<A>, Flow<A>>::open_family(pin_path, "flows", A::FAMILY)?.scan(|key, flow| {
        if flow.path == FlowPath::Stack
            && !flow.client.has_macs()
            && key.protocol != Protocol::Udp
            && flow.state.phase().is_live()
        {
            keys.insert(set.key(key.destination.to_ip(), key.protocol, key.destination_port));
        }
    })?;
    Ok(keys)
}
