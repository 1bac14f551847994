//! One kernel timer for each family sweeps the index, so flows expire with no agent running.

use core::ffi::c_void;
use core::ops::ControlFlow::Continue;
use core::ptr;

use aya_ebpf::helpers;
use proxy_common::flow_table::Sweeper;

use super::{index, table};
use crate::kernel;
use crate::maps::{Lookup, Maps};

/// How long the sweeper takes to come round.
const ROUND_NANOSECONDS: u64 = 2_000_000_000;
/// The places of one turn, which packets on its CPU wait for.
const FLOWS_PER_TURN: u32 = 2048;

/// A sweeper that runs already goes on with this program's code.
#[inline(always)]
pub fn start_sweeper<A: Maps>() -> bool {
    const CLOCK_MONOTONIC: u64 = 1;
    let Some(sweeper) = A::sweeper().find(&0) else {
        return false;
    };
    let (timer, map) = (
        (&raw mut sweeper.timer).cast(),
        ptr::from_ref(A::sweeper()).cast_mut().cast(),
    );
    // SAFETY: the timer is in a value of this map, whose key and value `sweep` takes.
    let is_ready = unsafe {
        // This fails for a timer that runs already, and the next call for one that could not be made.
        helpers::bpf_timer_init(timer, map, CLOCK_MONOTONIC);
        helpers::bpf_timer_set_callback(timer, sweep::<A> as *mut c_void) == 0
    };
    is_ready && schedule::<A>(sweeper)
}

#[inline(always)]
fn schedule<A: Maps>(sweeper: &mut Sweeper) -> bool {
    let turns = index::room::<A>().div_ceil(FLOWS_PER_TURN).max(1);
    let pause = ROUND_NANOSECONDS / u64::from(turns);
    // SAFETY: the verifier checks that the timer is in a map's value.
    unsafe { helpers::bpf_timer_start((&raw mut sweeper.timer).cast(), pause, 0) == 0 }
}

extern "C" fn sweep<A: Maps>(_map: *mut c_void, _key: &u32, sweeper: &mut Sweeper) -> u64 {
    let (first, now) = (sweeper.next_position, kernel::now());
    let left = index::room::<A>().saturating_sub(first);
    kernel::repeat(left.min(FLOWS_PER_TURN), |step| {
        expire::<A>(first.wrapping_add(step), now);
        Continue(())
    });
    sweeper.next_position = if left > FLOWS_PER_TURN {
        first + FLOWS_PER_TURN
    } else {
        0
    };
    schedule::<A>(sweeper);
    0
}

#[inline(always)]
fn expire<A: Maps>(position: u32, now: u32) {
    let Some(listed) = A::flow_index().find(&position) else {
        return;
    };
    let due = kernel::load(&listed.due);
    if due == 0 || due > now {
        return;
    }
    match A::flows()
        .find(&listed.key)
        .filter(|flow| flow.position == position)
    {
        Some(flow) if index::update(flow) => drop(table::end(flow)),
        // Somebody has deleted the flow by hand.
        None if kernel::replace(&mut listed.due, due, u32::MAX) => index::release::<A>(position),
        _ => {}
    }
}
