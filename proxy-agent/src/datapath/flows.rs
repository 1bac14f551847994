//! What the agent does to the flow table, which is otherwise the programs' own.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proxy_common::{Adoption, Flow, Protocol, ServiceId, Stored, Tuple, V4, V6};
use tracing::warn;

use super::pins::ADOPT_PROGRAM;
use super::{StoredAddress, Table, sys};

fn table<A: StoredAddress>(pin_path: &Path) -> Result<Table<Tuple<A>, Flow<A>>> {
    Table::open_family(pin_path, "flows", A::FAMILY)
}

fn count<A: StoredAddress>(pin_path: &Path, counts: impl Fn(&Flow<A>) -> bool) -> Result<usize> {
    let mut count = 0;
    table::<A>(pin_path)?.scan(|_, flow| count += usize::from(counts(&flow)))?;
    Ok(count)
}

/// Flows that would be cut if the programs were detached now.
pub fn live_flows(pin_path: &Path) -> Result<usize> {
    fn is_live<A>(flow: &Flow<A>) -> bool {
        // UDP has no connection to lose: whoever comes after us serves its next datagram.
        flow.inside.protocol != Protocol::Udp && !flow.state.phase().is_over()
    }
    Ok(count::<V4>(pin_path, is_live)? + count::<V6>(pin_path, is_live)?)
}

/// Sets `flow_counts` from the tables themselves.
pub fn recount(pin_path: &Path) -> Result<()> {
    fn recount_family<A: StoredAddress>(pin_path: &Path) -> Result<()> {
        let flows = count::<A>(pin_path, |_| true)? as u64;
        Ok(Table::<u32, u64>::open(pin_path, "flow_counts")?.put(&A::FAMILY.index(), &flows)?)
    }
    recount_family::<V4>(pin_path)?;
    recount_family::<V6>(pin_path)
}

/// Counts the open flows of Service ports that have just begun to count their connections.
pub fn count_connections(pin_path: &Path, services: &[ServiceId]) -> Result<()> {
    let services: std::collections::HashSet<_> = services.iter().collect();
    adopt(pin_path, &|service| services.contains(&service))
}

/// Gives the flows of an earlier run this run's timeouts, and a timer if they were copied.
pub fn adopt_in_background(pin_path: PathBuf) {
    std::thread::spawn(move || {
        if let Err(error) = adopt(&pin_path, &|_| true) {
            warn!("cannot take over the open flows' timers: {error:#}");
        }
    });
}

fn adopt(pin_path: &Path, wanted: &dyn Fn(ServiceId) -> bool) -> Result<()> {
    adopt_family::<V4>(pin_path, wanted)?;
    adopt_family::<V6>(pin_path, wanted)
}

fn adopt_family<A: StoredAddress>(
    pin_path: &Path,
    wanted: &dyn Fn(ServiceId) -> bool,
) -> Result<()> {
    let program = sys::open_pin(&pin_path.join(ADOPT_PROGRAM))
        .context("cannot open the program adopt_flow")?;
    let mut outcome = Ok(0);
    table::<A>(pin_path)?.scan(|key, flow| {
        if outcome.is_ok() && wanted(flow.service) {
            outcome = sys::run_program(
                program.as_fd(),
                Adoption {
                    _header: [0; 15],
                    family: A::FAMILY,
                    key,
                }
                .as_bytes(),
            );
        }
    })?;
    outcome
        .map(drop)
        .context("cannot run the program adopt_flow")
}
