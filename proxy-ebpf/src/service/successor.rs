//! Giving way to a kube-proxy that has come back, when no agent is left to tell us.
//!
//! A new connection is then left to netfilter. If kube-proxy's rules do not take it, as before its
//! first sync, it is still for a frontend afterwards, and gets the second pass.

use core::ffi::c_void;

use aya_ebpf::Global;
use aya_ebpf::bindings::bpf_sock;
use proxy_common::second_pass::OFFERED;
use proxy_common::{LEASE, LISTENER_PRIORITY, Protocol, Side, Tuple};

use super::loopback::LOCALHOST;
use crate::kernel::{self, LOOPBACK, OWN_NETNS, Sockets};
use crate::maps::{COUNTERS, Lookup};
use crate::packet::{Context, Skb};

/// For metrics and for health checks, by default.
const KUBE_PROXYS_PORTS: [u16; 2] = [10249, 10256];

/// Our own. If it was moved, that was by kube-proxy's flag or configuration.
#[unsafe(no_mangle)]
static HEALTH_PORT: Global<u16> = Global::new(0);

#[inline(always)]
pub fn agent_has_left() -> bool {
    COUNTERS
        .find(&LEASE)
        .is_some_and(|&mut until| until != 0 && until < kernel::now().into())
}

/// Whether netfilter has yet to see this request, and is to be asked first.
#[inline(always)]
pub fn goes_first(skb: Skb) -> bool {
    agent_has_left() && {
        let at = skb.attachment();
        at.side == Side::Ingress
            && at.device != LOOPBACK
            && !at.is_second_pass
            && !at.is_from_tunnel
            && listens(skb.raw())
    }
}

/// Lets the request get as far as IPVS, which comes after the rule for the second pass.
#[inline(always)]
pub fn offer(skb: Skb) {
    skb.set_priority(OFFERED);
}

/// `context` must be in the node's network namespace, so that no pod's listener counts.
#[inline(never)]
pub fn listens(context: *mut c_void) -> bool {
    let [metrics, health] = KUBE_PROXYS_PORTS;
    [metrics, health, HEALTH_PORT.load()].iter().any(|&port| {
        let tuple = Tuple::towards(LOCALHOST, port, Protocol::Tcp);
        // SAFETY: the socket is held.
        let priority = |socket: *mut bpf_sock| unsafe { (*socket).priority };
        kernel::with_socket(context, Sockets::FullTcp, &tuple, OWN_NETNS, priority)
            .is_some_and(|priority| priority != LISTENER_PRIORITY)
    })
}
