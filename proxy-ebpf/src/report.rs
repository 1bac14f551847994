//! Telling the agent what happened: counters, `proxy-agent trace`, and debug messages.

use aya_log_ebpf::debug;
use proxy_common::flow_table::Flow;
use proxy_common::{Address, Counter, Family, Path, Rule, ServiceId, TraceEvent, Tuple, V4, V6};

use crate::kernel;
use crate::maps::{COUNTERS, Lookup, TRACE_EVENTS, TRACE_FILTER};
use crate::spill::copy;

#[inline(always)]
pub fn count(counter: Counter) {
    count_at(counter as u32);
}

#[inline(always)]
pub fn count_at(index: u32) {
    if let Some(count) = COUNTERS.find(&index) {
        *count += 1;
    }
}

pub struct Decision {
    pub service: ServiceId,
    pub outcome: Counter,
    pub rule: Rule,
    pub path: Path,
}

/// A packet was dropped or refused.
#[inline(always)]
pub fn dropped<A: Address>(tuple: &Tuple<A>, service: ServiceId, reason: Counter) {
    count(reason);
    announce(
        tuple,
        tuple,
        &Decision {
            service,
            outcome: reason,
            rule: Rule::ClusterPolicy,
            path: Path::Stack,
        },
    );
}

#[inline(always)]
pub fn opened<A: Address>(key: &Tuple<A>, onward: &Tuple<A>, flow: &Flow<A>, rule: Rule) {
    count(Counter::FlowsOpened);
    announce(
        key,
        onward,
        &Decision {
            service: flow.service,
            outcome: Counter::FlowsOpened,
            rule,
            path: flow.path,
        },
    );
}

/// `onward` is what `tuple` becomes.
#[inline(always)]
pub fn announce<A: Address>(tuple: &Tuple<A>, onward: &Tuple<A>, decision: &Decision) {
    if aya_log_ebpf::macro_support::level_enabled(aya_log_ebpf::macro_support::Level::Debug) {
        log(tuple, onward, decision.outcome);
    }
    trace(tuple, onward, decision);
}

/// Returns whether anyone is tracing it.
#[inline(never)]
fn trace<A: Address>(tuple: &Tuple<A>, onward: &Tuple<A>, decision: &Decision) -> bool {
    let &Decision {
        service,
        outcome,
        rule,
        path,
    } = decision;
    let Some(tracing) = TRACE_FILTER.find(&0) else {
        return false;
    };
    if tracing.until == 0
        || tracing.until < kernel::now()
        || !tracing.filter.matches(tuple, service, outcome)
    {
        return false;
    }
    let Some(mut event) = TRACE_EVENTS.reserve(0) else {
        return false;
    };
    let room = event.write(TraceEvent {
        client: [0; 4],
        frontend: [0; 4],
        backend: [0; 4],
        seen_as: [0; 4],
        service,
        client_port: tuple.source_port,
        frontend_port: tuple.destination_port,
        backend_port: onward.destination_port,
        family: A::FAMILY,
        protocol: tuple.protocol,
        outcome,
        rule,
        path,
        _pad: 0,
    });
    // One by one, which keeps them off the stack.
    copy(&mut room.client, &tuple.source.words());
    copy(&mut room.frontend, &tuple.destination.words());
    copy(&mut room.backend, &onward.destination.words());
    copy(&mut room.seen_as, &onward.source.words());
    event.submit(0);
    true
}

/// The log level is a constant to the verifier, which removes all this when it is off.
#[inline(never)]
fn log<A: Address>(tuple: &Tuple<A>, onward: &Tuple<A>, outcome: Counter) {
    macro_rules! log_as {
        ($family:ty, $show:expr) => {{
            let show = |address: &A| $show(<$family>::from_words(address.words()).octets);
            let (from, to) = (tuple.source_port, tuple.destination_port);
            if outcome == Counter::FlowsOpened {
                debug!(
                    (),
                    "new flow from {:i} port {} to {:i} port {}, served by {:i} port {}",
                    show(&tuple.source), from, show(&tuple.destination), to, show(&onward.destination), onward.destination_port
                );
            } else {
                debug!(
                    (),
                    "packet from {:i} port {} to {:i} port {} not served; `proxy-agent trace` says why",
                    show(&tuple.source), from, show(&tuple.destination), to
                );
            }
        }};
    }
    match A::FAMILY {
        Family::V4 => log_as!(V4, u32::from_be_bytes),
        Family::V6 => log_as!(V6, core::convert::identity),
    }
}
