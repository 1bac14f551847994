//! Keeping our flows off the tuples that netfilter's NAT has given to open connections.
//!
//! No socket shows those, and the programs cannot ask conntrack. They remember the latest SYNs that
//! leave the node; the older connections, kube-proxy's among them, they learn of from here.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::stream;
use netlink_packet_netfilter::conntrack::Status;
use proxy_common::{
    Address, RESERVATION_PAGE_BYTES, RESERVATION_PAGES, Reservation, ReservationPage, Tuple, V4, V6,
};
use tokio::sync::oneshot;
use tracing::debug;

use super::reconciler::{Cause, Outcome, Reconciler, Resource};
use crate::datapath::bpf::table::Table;
use crate::datapath::host::netfilter::conntrack::{self, Direction};
use crate::datapath::host::netfilter::ipvs;

const EMPTY: ReservationPage = [0; RESERVATION_PAGE_BYTES];

/// Those that are not empty.
type Pages = BTreeMap<u32, Box<ReservationPage>>;

/// Calls `ready` after the first reading, and reads again at each `period`.
pub async fn follow(
    pin_path: PathBuf,
    period: Duration,
    ready: impl FnOnce(),
) -> Result<Infallible> {
    let (first_pass, first_pass_ended) = oneshot::channel();
    let reconciler = Reconciler::new(period, Default::default());
    let reservations = reconciler.start(Reservations {
        pin_path,
        first_pass: Some(first_pass),
    })?;
    let _ = first_pass_ended.await;
    ready();
    reservations.wake_on(stream::pending()).await
}

struct Reservations {
    pin_path: PathBuf,
    /// Dropped when that has ended, well or not.
    first_pass: Option<oneshot::Sender<Infallible>>,
}

impl Resource for Reservations {
    const NAME: &str = "the ports that SNAT leaves to netfilter";
    /// A pass reads all of conntrack.
    const LONGEST_PAUSE: Duration = Duration::from_secs(60);
    type Desired = ();

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<()>> {
        let _first_pass = self.first_pass.take();
        refresh(&self.pin_path)?;
        debug!("reserved the ports that netfilter's NAT holds");
        Ok(Outcome::InSync {
            desired: (),
            writes: 0,
        })
    }
}

/// A connection that stays open has its bit in the old page and in the new, so it is never bare.
pub fn refresh(pin_path: &Path) -> Result<()> {
    // A takeover refreshes too, and an older reading must not be written over its newer one.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);

    let mut wanted = Pages::new();
    reserve_from_conntrack(&mut wanted).context("cannot read conntrack")?;
    reserve_from_ipvs(&mut wanted).context("cannot read IPVS's connections")?;
    let table = Table::<u32, ReservationPage>::open(pin_path, "reservations")?;
    (0..RESERVATION_PAGES)
        .try_for_each(|index| table.put(&index, wanted.get(&index).map_or(&EMPTY, |page| page)))
        .context("cannot update the map reservations")
}

/// An entry of IPVS's rewrites the replies on its tuple even after its connection has ended.
fn reserve_from_ipvs(pages: &mut Pages) -> io::Result<()> {
    // The table is slow to list, and without kube-proxy's device it is someone else's.
    if ipvs::has_device() {
        for connection in ipvs::connections()? {
            let reply = Direction {
                source: connection.backend,
                destination: connection.client,
                protocol: connection.service.protocol,
            };
            reserve(pages, &reply);
        }
    }
    Ok(())
}

fn reserve_from_conntrack(pages: &mut Pages) -> io::Result<()> {
    // Under destination NAT the client's socket has another tuple than its replies.
    for status in [Status::SrcNat, Status::DstNat] {
        conntrack::each_with(status, |entry| {
            if let Some(reply) = entry.reply().filter(|_| !entry.is_closed()) {
                reserve(pages, &reply);
            }
        })?;
    }
    Ok(())
}

fn reserve(pages: &mut Pages, reply: &Direction) {
    if let Some(held) = reservation::<V4>(reply).or(reservation::<V6>(reply)) {
        held.add_to(pages.entry(held.page).or_insert_with(|| Box::new(EMPTY)));
    }
}

fn reservation<A: Address>(reply: &Direction) -> Option<Reservation> {
    let (from, to) = (reply.source, reply.destination);
    Some(Reservation::of(&Tuple {
        source: A::from_ip(from.ip())?,
        source_port: from.port(),
        ..Tuple::towards(A::from_ip(to.ip())?, to.port(), reply.protocol)
    }))
}
