//! A connection's earlier attempts.
//!
//! A retry gives none up, since its answer may be on its way. It stays a flow, under a key that no request has:
//! see [`Tuple::attempt`]. If it is answered first, it changes places with the latest.

use proxy_common::failover::MAX_ATTEMPTS;
use proxy_common::flow_table::Flow;
use proxy_common::{Address, Protocol, State, Tuple, hash_address};

use crate::flow::table::Admission;
use crate::flow::{cell, count, filter, legs, table};
use crate::global::global_fn;
use crate::maps::{self, Lookup, Maps};
use crate::spill::copy;
use crate::{constants, kernel};

/// The backends that a new flow's connection has tried.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tried {
    /// Each one's [`id`].
    pub ids: [u32; 2],
    pub count: u32,
    pub initial_sequence: u32,
}

#[inline(never)]
pub fn id<A: Address>(address: &A, port: u16) -> u32 {
    hash_address(address) ^ u32::from(port)
}

/// One connection's attempts.
pub struct Attempts<A> {
    /// That of the attempt in hand.
    key: Tuple<A>,
    moved: Flow<A>,
    /// Where [`Self::rekey`] is to put it.
    place: u8,
}

impl<A: Maps> Attempts<A> {
    #[inline(always)]
    pub fn of(key: &Tuple<A>) -> Option<&'static mut Self> {
        // SAFETY: each use writes the fields that it reads.
        let attempts = unsafe { maps::spare_scratch::<Self>() }?;
        copy(&mut attempts.key, key);
        Some(attempts)
    }

    #[inline(never)]
    fn of_flow(flow: &Flow<A>) -> Option<&'static mut Self> {
        Self::of(&flow.key())
    }

    /// The flow in a place. Requests take the one in place zero.
    #[inline(always)]
    pub fn at(&mut self, place: u8) -> Option<&'static mut Flow<A>> {
        self.key.attempt = place;
        A::flows().find(&self.key)
    }

    /// As [`Self::at`], if it is not left from an older connection.
    #[inline(always)]
    pub fn beside(&mut self, latest: &Flow<A>, place: u8) -> Option<&'static mut Flow<A>> {
        self.at(place)
            .filter(|flow| flow.initial_sequence == latest.initial_sequence)
    }

    /// Fails if it has ended, or if it is TCP's and has just been answered.
    #[inline(always)]
    fn shift(&mut self, from: u8, to: u8) -> bool {
        (self.key.attempt, self.place) = (from, to);
        global_fn!(rekey, A, fn() -> bool {
            // SAFETY: the caller has filled it, and does not touch it until this returns.
            unsafe { maps::spare_scratch::<Attempts<A>>() }.and_then(Attempts::rekey).is_some()
        })
    }

    #[inline(always)]
    fn rekey(&mut self) -> Option<()> {
        let Self { key, moved, place } = self;
        let old = A::flows().find(key)?;
        let bits = kernel::load(&old.state.bits);
        let is_taken = bits
            & (State::ENDED | (State::REPLIED * u32::from(key.protocol == Protocol::Tcp)))
            != 0;
        (!is_taken && kernel::replace(&mut old.state.bits, bits, bits | State::ENDED))
            .then_some(())?;
        count::take_off(old);
        copy(moved, old);
        moved.state.bits &= !(State::ENDED | State::RETRY);
        (moved.place, moved.requests.reported, moved.replies.reported) = (*place, 0, 0);
        key.attempt = *place;
        if *place != 0 {
            A::flows().find(key).map(table::end);
        }
        if table::insert(moved) != Admission::Added {
            kernel::clear_bits(&mut old.state.bits, State::ENDED);
            table::end(old);
            return None;
        }
        legs::follow(moved);
        A::flow_index().find(&moved.position)?.key.attempt = *place;
        cell::raise(old);
        table::remove(old).then_some(())
    }

    /// Has requests take the attempt in `place`.
    #[inline(always)]
    fn bring_back(&mut self, place: u8) -> Option<()> {
        let mut others = 0;
        if let Some(latest) = self.at(0) {
            others = latest.other_attempts;
            self.shift(0, latest.attempt + 1).then_some(())?;
        }
        self.shift(place, 0).then_some(())?;
        let flow = self.at(0)?;
        (flow.other_attempts, flow.last_seen) = (others.max(flow.other_attempts), kernel::now());
        count::add(flow);
        Some(())
    }
}

/// Moves the flow with this key aside, if it is to be retried, and says what its connection has tried.
#[inline(always)]
pub fn make_way<A: Maps>(key: &Tuple<A>, tried: &mut Tried) -> bool {
    constants::has_failover()
        && filter::may_have_entry(key)
        && global_fn!(make_way, A, fn(key: &Tuple<A>, tried: &mut Tried) -> bool {
            Attempts::of(key).and_then(|attempts| attempts.make_way(tried)).is_some()
        })
}

impl<A: Maps> Attempts<A> {
    #[inline(always)]
    fn make_way(&mut self, tried: &mut Tried) -> Option<()> {
        let latest = self.at(0)?;
        latest.state.has(State::RETRY).then_some(())?;
        // Only UDP goes on beyond that, from a backend that is ejected.
        if latest.other_attempts + 1 >= MAX_ATTEMPTS {
            return table::end(latest).then_some(());
        }
        let id_of = |flow: &Flow<A>| id(&flow.inside.destination, flow.slot_port());
        tried.ids[0] = id_of(latest);
        // With two attempts so far, they are the first and the second.
        if latest.other_attempts != 0 {
            tried.ids[1] = self
                .beside(latest, 2 - (latest.attempt & 1))
                .map_or(0, |other| id_of(other));
        }
        (tried.count, tried.initial_sequence) = (
            u32::from(latest.other_attempts) + 1,
            latest.initial_sequence,
        );
        self.shift(0, latest.attempt + 1).then_some(())
    }
}

/// For an earlier attempt that has been answered. Returns whether it is the first, and so the one for requests now.
#[inline(always)]
pub fn wins<A: Maps>(flow: &Flow<A>) -> bool {
    global_fn!(wins, A, fn(flow: &Flow<A>) -> bool {
        let has_lost = |latest: &mut Flow<A>| {
            latest.state.has(State::REPLIED) || latest.initial_sequence != flow.initial_sequence
        };
        // The latest may be yet to move over from an older table.
        !filter::is_inheriting::<A>()
            && Attempts::of_flow(flow).is_some_and(|attempts| {
                !attempts.at(0).is_some_and(has_lost) && attempts.bring_back(flow.place).is_some()
            })
    })
}

/// With no backend left to try, turns to the silent one that has gone longest with no SYN: that may have been lost.
#[inline(always)]
pub fn return_to_silent<A: Maps>(flow: &Flow<A>) -> bool {
    flow.other_attempts != 0
        && global_fn!(return_to_silent, A, fn(flow: &Flow<A>) -> bool {
            let Some(attempts) = Attempts::of_flow(flow) else {
                return false;
            };
            let (mut oldest, mut seen) = (0, u32::MAX);
            for place in 1..=MAX_ATTEMPTS {
                if let Some(other) = attempts.beside(flow, place)
                    && !other.state.has(State::REFUSED)
                    && other.last_seen < seen
                {
                    (oldest, seen) = (place, other.last_seen);
                }
            }
            oldest != 0 && attempts.bring_back(oldest).is_some()
        })
}
