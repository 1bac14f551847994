//! Reading a retired flow table, in this layout or in a released one. Its format is a constant, so the verifier
//! checks each read against the values that the table really has.

use core::ptr;

use proxy_common::flow_table::Flow;
use proxy_common::released::{self, Format1, Format2};
use proxy_common::{Path, Side, State, Tuple};

use crate::maps::{Lookup, Maps};
use crate::{constants, spill};

#[derive(PartialEq)]
enum Format {
    First,
    Second,
    /// Its values may be shorter.
    This,
}

#[inline(always)]
fn value_size<A: Maps>() -> usize {
    constants::old_flow_size()[A::FAMILY.index() as usize] as usize
}

#[inline(always)]
fn format<A: Maps>() -> Format {
    match value_size::<A>() {
        size if size == size_of::<Format1<A>>() => Format::First,
        size if size == size_of::<Format2<A>>() => Format::Second,
        _ => Format::This,
    }
}

/// A value of `old_flows_v*`.
#[derive(Clone, Copy)]
pub struct OldFlow<A>(*mut Flow<A>);

impl<A: Maps> OldFlow<A> {
    #[inline(always)]
    pub fn find(key: &Tuple<A>) -> Option<Self> {
        A::old_flows().pointer(key).map(Self)
    }

    #[inline(always)]
    pub fn state(self) -> &'static mut u32 {
        // SAFETY: the value has this format.
        unsafe {
            match format::<A>() {
                Format::First => &mut (*self.0.cast::<Format1<A>>()).flow.state.bits,
                Format::Second => &mut (*self.0.cast::<Format2<A>>()).flow.state.bits,
                Format::This => &mut (*self.0).state.bits,
            }
        }
    }

    /// Fields that its layout lacks are zero.
    #[inline(always)]
    pub fn copy_to(self, key: &Tuple<A>, new: &mut Flow<A>) {
        spill::clear(new);
        // SAFETY: the value has this format.
        unsafe {
            match format::<A>() {
                Format::First => from_first(key, &*self.0.cast(), new),
                Format::Second => from_second(key, &*self.0.cast(), new),
                Format::This => self.copy_words(new),
            }
        };
    }

    #[inline(always)]
    fn copy_words(self, new: &mut Flow<A>) -> bool {
        const WORD: usize = size_of::<u64>();
        let (from, to) = (self.0.cast::<u64>(), ptr::from_mut(new).cast::<u64>());
        for word in 0..size_of::<Flow<A>>() / WORD {
            if word * WORD < value_size::<A>() {
                // SAFETY: the word lies within both flows.
                unsafe { to.add(word).write(from.add(word).read_volatile()) };
            }
        }
        true
    }
}

/// The agent has given the SNAT of such a flow to conntrack, and no packet may leave without it. If conntrack had
/// done that from the start, the agent has only deleted the flow's own entry for it.
#[inline(never)]
fn from_first<A: Maps>(key: &Tuple<A>, old: &Format1<A>, new: &mut Flow<A>) -> bool {
    old.flow.upgrade(key, new);
    let has_snat = !old.flow.outside.is(&old.flow.inside)
        && (new.path != Path::Stack || A::old_legs().holds(&new.inside.on(Side::Egress)));
    if has_snat {
        new.path = Path::Netfilter;
        new.state.bits &= !State::SAME_BRIDGE;
    }
    if let Some(entry) = released_entry(key) {
        entry.upgrade(&mut new.requests);
    }
    (new.requests.is_rough, new.replies.is_rough) = (true, true);
    upgrade_replies(new)
}

#[inline(never)]
fn from_second<A: Maps>(key: &Tuple<A>, old: &Format2<A>, new: &mut Flow<A>) -> bool {
    old.upgrade(key, new);
    // The node's own had a link-local source, from which no key can be made. The agent is about to end them.
    spill::copy(&mut new.inside.source, &key.source);
    upgrade_replies(new)
}

#[inline(always)]
fn upgrade_replies<A: Maps>(new: &mut Flow<A>) -> bool {
    let entry = released_entry(&new.inside.reply(Side::Egress));
    entry.map(|entry| entry.upgrade(&mut new.replies)).is_some()
}

/// For a table in a released format.
#[inline(always)]
fn released_entry<A: Maps>(key: &Tuple<A>) -> Option<&'static released::NatEntry<A>> {
    // SAFETY: its values start so in both.
    A::old_legs()
        .pointer(key)
        .map(|entry| unsafe { &*entry.cast() })
}

/// Makes the tuple of a reply the key of its flow in the old table. Fails if it has none.
#[inline(never)]
pub fn turn_reply_into_key<A: Maps>(tuple: &mut Tuple<A>) -> bool {
    if format::<A>() != Format::This {
        return released_entry(tuple)
            .map(|entry| spill::copy(tuple, &entry.flow))
            .is_some();
    }
    tuple.side = Side::Egress;
    let leg = A::old_legs().find(tuple);
    leg.map(|leg| *tuple = leg.flow_key(tuple)).is_some()
}
