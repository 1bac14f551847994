//! UDP that belongs to no flow. Conntrack has its tuples, so a flow that was translated to one would get its replies.
//! No program can ask conntrack, and only a connected socket on this node would tell of them otherwise.
//!
//! `other_datagrams` has the latest ones. What they displace is left in two Bloom filters, by tuple and by its
//! addresses alone. Random source ports soon fill the first, but the second only as many pairs of hosts do.

use proxy_common::{Protocol, Side, Tuple, hash_of, seconds_to_ticks};

use crate::flow::legs;
use crate::maps::{
    DISPLACED_DATAGRAMS, DISPLACED_LINES, Lookup, OTHER_DATAGRAMS, OTHER_DATAGRAMS_KEPT,
    OtherDatagram, SETTINGS,
};
use crate::packet::{Headers, Ip, Kind};
use crate::{constants, kernel};

/// Remembers the tuple with which a datagram's sender or its receiver gets others. It seldom makes a call.
#[inline(always)]
pub fn note<A: Ip>(packet: &Headers<A>) {
    if packet.tuple.protocol != Protocol::Udp || packet.kind != Kind::Transport {
        return;
    }
    let hash = hash_of(&reply_to_near_end(&packet.tuple));
    if let Some(noted) = place_of(hash)
        && (noted.hash != hash
            || kernel::jiffies().wrapping_sub(noted.seen) > constants::pace().report)
        && !is_a_flows(&packet.tuple)
    {
        let hosts = hash_of_hosts(&reply_to_near_end(&packet.tuple));
        take_place(noted, hash, hosts);
    }
}

/// Whether other UDP has lately had its replies with this tuple.
#[inline(never)]
pub fn has<A: Ip>(reply: &Tuple<A>) -> bool {
    let hash = hash_of(reply);
    place_of(hash).is_some_and(|noted| noted.hash == hash && noted.is_recent())
}

/// False if [`has`] has certainly missed nothing.
#[inline(never)]
pub fn may_have_displaced<A: Ip>(reply: &Tuple<A>) -> bool {
    Displaced::Tuples.may_hold(hash_of(reply)) && Displaced::Hosts.may_hold(hash_of_hosts(reply))
}

#[inline(never)]
fn take_place(noted: &mut OtherDatagram, hash: u32, hosts: u32) {
    if noted.hash != hash && noted.is_recent() {
        Displaced::Tuples.add(noted.hash);
        Displaced::Hosts.add(noted.hosts);
    }
    (noted.hash, noted.hosts, noted.seen) = (hash, hosts, kernel::jiffies());
}

/// On its backend's device a flow's packet looks like any other.
#[inline(always)]
fn is_a_flows<A: Ip>(tuple: &Tuple<A>) -> bool {
    match tuple.side {
        Side::Ingress => legs::has_reply(tuple),
        Side::Egress => legs::has_translated(tuple),
    }
}

#[inline(always)]
fn reply_to_near_end<A: Ip>(tuple: &Tuple<A>) -> Tuple<A> {
    match tuple.side {
        Side::Ingress => tuple.reply(Side::Egress),
        Side::Egress => *tuple,
    }
}

#[inline(always)]
fn hash_of_hosts<A: Ip>(tuple: &Tuple<A>) -> u32 {
    hash_of(&Tuple {
        source_port: 0,
        destination_port: 0,
        ..*tuple
    })
}

#[inline(always)]
fn place_of(hash: u32) -> Option<&'static mut OtherDatagram> {
    OTHER_DATAGRAMS.find(&(hash % OTHER_DATAGRAMS_KEPT as u32))
}

/// How long conntrack may have a tuple after it was last noted.
#[inline(always)]
fn seconds_kept() -> u32 {
    SETTINGS.find(&0).map_or(0, |settings| {
        settings.timeouts.udp_stream + settings.timeouts.report_interval()
    })
}

impl OtherDatagram {
    #[inline(always)]
    fn is_recent(&self) -> bool {
        let second = (8 * constants::pace().moment).max(1);
        kernel::jiffies().wrapping_sub(self.seen) / second <= seconds_kept()
    }
}

/// The halves of `displaced_datagrams`. A cell has the time at which it was last set, so nothing needs clearing.
#[derive(Clone, Copy)]
enum Displaced {
    Tuples,
    Hosts,
}

impl Displaced {
    /// About 8 seconds.
    const TICKS: u32 = 64;

    #[inline(always)]
    fn add(self, hash: u32) {
        if let Some(line) = self.line(hash) {
            // 0 is a cell that was never set.
            let now = Self::now().max(1);
            for cell in Self::cells(hash) {
                line[cell] = now;
            }
        }
    }

    #[inline(always)]
    fn may_hold(self, hash: u32) -> bool {
        let (now, kept) = (
            Self::now().max(1),
            seconds_to_ticks(seconds_kept()) / Self::TICKS + 1,
        );
        let is_set = |set: u16| set != 0 && u32::from(now.wrapping_sub(set)) <= kept;
        self.line(hash)
            .is_some_and(|line| Self::cells(hash).into_iter().all(|cell| is_set(line[cell])))
    }

    #[inline(always)]
    fn now() -> u16 {
        (kernel::now() / Self::TICKS) as u16
    }

    #[inline(always)]
    fn line(self, hash: u32) -> Option<&'static mut [u16; 32]> {
        const HALF: u32 = DISPLACED_LINES as u32 / 2;
        DISPLACED_DATAGRAMS.find(&(self as u32 * HALF + hash % HALF))
    }

    #[inline(always)]
    fn cells(hash: u32) -> [usize; 3] {
        [17, 22, 27].map(|shift| (hash >> shift) as usize % 32)
    }
}
