//! Each flow has a kernel timer, so flows expire with no agent running.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::helpers;
use proxy_common::{Flow, TICK_SHIFT, Tuple, seconds_to_ticks};

use super::table;
use crate::kernel;
use crate::maps::{Lookup, Maps, SETTINGS};

/// `flow` must be in `flows_v*`.
#[inline(never)]
pub fn start<A: Maps>(flow: &mut Flow<A>) -> bool {
    const CLOCK_MONOTONIC: u64 = 1;
    let timer = (&raw mut flow.timer).cast();
    // SAFETY: the timer is in a value of this map, whose key and value `on_timer` takes.
    let ready = unsafe {
        // This fails for a timer that runs already, and the next call for one that could not be made.
        helpers::bpf_timer_init(
            timer,
            ptr::from_ref(A::flows()).cast_mut().cast(),
            CLOCK_MONOTONIC,
        );
        helpers::bpf_timer_set_callback(timer, on_timer::<A> as *mut c_void) == 0
    };
    ready && wake_at(flow, deadline(flow))
}

/// To be called when a flow's phase has changed. A later deadline is left for the timer to find.
#[inline(always)]
pub fn reconsider<A: Maps>(flow: &mut Flow<A>) {
    let deadline = deadline(flow);
    if deadline < flow.due {
        wake_at(flow, deadline);
    }
}

extern "C" fn on_timer<A: Maps>(_map: *mut c_void, key: &Tuple<A>, flow: &mut Flow<A>) -> u64 {
    let deadline = deadline(flow);
    if deadline > kernel::now() {
        wake_at(flow, deadline);
    } else {
        table::end(key, flow);
    }
    0
}

#[inline(never)]
fn deadline<A: Maps>(flow: &Flow<A>) -> u32 {
    let seconds = SETTINGS.find(&0).map_or(0, |settings| {
        let idle = settings
            .timeouts
            .idle_seconds(flow.inside.protocol, flow.state);
        // The entries may have seen packets that they have not reported.
        idle.saturating_add(settings.timeouts.report_interval())
    });
    flow.last_seen.saturating_add(seconds_to_ticks(seconds))
}

#[inline(always)]
fn wake_at<A>(flow: &mut Flow<A>, deadline: u32) -> bool {
    flow.due = deadline;
    let nanoseconds = (u64::from(deadline.saturating_sub(kernel::now())) + 1) << TICK_SHIFT;
    // SAFETY: the verifier checks that the timer is in a map's value.
    unsafe { helpers::bpf_timer_start((&raw mut flow.timer).cast(), nanoseconds, 0) == 0 }
}
