//! The node's own TCP. A backend is picked at `connect`, and named to netfilter by the socket's priority
//! for as long as the handshake lasts.

use aya_ebpf::bindings::{
    BPF_SOCK_OPS_RTO_CB_FLAG, BPF_SOCK_OPS_STATE_CB_FLAG, BPF_TCP_CLOSE, BPF_TCP_ESTABLISHED,
    BPF_TCP_SYN_SENT,
};
use proxy_common::failover::{Cause, Evidence, Failure};
use proxy_common::metadata::tag;
use proxy_common::tunnel::Forwarding;
use proxy_common::{
    Address, BackendKey, Client, Counter, Path, PickedSocket, Protocol, Scheduler, Tuple,
};

use super::timing;
use crate::choice::{Choice, Verdict};
use crate::failover::earlier::Tried;
use crate::failover::health::{self, Symptom};
use crate::global::global_fn;
use crate::maps::{self, Lookup, SETTINGS, SOCKET_SCRATCH, SOCKETS, stored_with};
use crate::packet::{Ip, SocketEvent};
use crate::report::{self, Decision};
use crate::service::{frontend_at, may_be_frontend, session};
use crate::{kernel, spill};

/// A value of `socket_scratch`.
#[repr(C)]
struct Scratch<A> {
    is_taken: u32,
    /// From the socket to the frontend, and to the backend.
    request: Tuple<A>,
    onward: Tuple<A>,
    backend: BackendKey<A>,
    choice: Choice<A>,
    tried: Tried,
}

#[inline(always)]
fn scratch<A: Ip>(index: u32) -> Option<&'static mut Scratch<A>> {
    const { assert!(size_of::<Scratch<A>>() <= 8 * maps::SOCKET_SCRATCH_WORDS) };
    // SAFETY: the value is large and aligned enough, and each step writes the fields that later ones read.
    SOCKET_SCRATCH
        .pointer(&index)
        .map(|words| unsafe { &mut *words.cast() })
}

/// Lends `work` a value of its own, by its index. With none free, netfilter draws the backend.
#[inline(always)]
fn with_scratch<A: Ip>(work: impl FnOnce(u32)) {
    let take = |index: &u32| {
        scratch::<A>(*index).is_some_and(|it| kernel::replace(&mut it.is_taken, 0, 1))
    };
    if let Some(index) = (0..maps::SOCKET_SCRATCHES).find(take) {
        work(index);
        scratch::<A>(index).map(|it| kernel::clear_bits(&mut it.is_taken, 1));
    }
}

#[inline(always)]
pub fn connect<A: Ip>(event: SocketEvent) {
    if !may_be_frontend(&event.remote_address::<A>(), event.remote_port()) {
        return;
    }
    with_scratch::<A>(|index| {
        let index = &index;
        // Each is verified by itself, and looks the value up anew: see `global`.
        let is_served = global_fn!(choose_for_socket, A, fn(event: SocketEvent, index: &u32) -> bool {
            scratch::<A>(*index).is_some_and(|scratch| scratch.choose(event))
        });
        if is_served {
            global_fn!(settle_for_socket, A, fn(event: SocketEvent, index: &u32) -> bool {
                scratch::<A>(*index).and_then(|scratch| scratch.settle(event)).is_some()
            });
        }
    });
}

impl<A: Ip> Scratch<A> {
    /// What is not to be served, netfilter refuses or drops by the same rules.
    #[inline(always)]
    fn choose(&mut self, event: SocketEvent) -> bool {
        let Self {
            request, choice, ..
        } = self;
        event.read_tuple(request);
        let frontend = frontend_at(
            &request.destination,
            request.destination_port,
            Protocol::Tcp,
        );
        let (Some(frontend), Some(settings)) = (frontend, SETTINGS.find(&0)) else {
            return false;
        };
        // Only netfilter can keep the node on one pod for both TCP and UDP.
        if settings.draining
            || frontend.untagged
            || !choice.begin(frontend)
            || choice.pick.service.session_group != 0
        {
            return false;
        }
        let is_served = choice.choose(request, frontend, Client::Node, settings) == Verdict::Serve;
        if !is_served {
            report::dropped(request, frontend.service, choice.failure);
        }
        is_served
    }

    #[inline(always)]
    fn settle(&mut self, event: SocketEvent) -> Option<()> {
        let Self {
            request,
            onward,
            choice,
            tried,
            ..
        } = self;
        *tried = Tried::default();
        let has_room = choice.settle(tried, Protocol::Tcp);
        let (pick, backend) = (&choice.pick, &choice.pick.backend);
        let socket = stored_with(&SOCKETS, event.socket()?, true)?;
        (socket.address, socket.port, socket.family) =
            (backend.address.words(), backend.port, A::FAMILY);
        (socket.service, socket.priority) = (pick.id, event.priority());
        socket.has_session = pick.service.affinity_seconds != 0;
        (socket.opened, socket.clock) = (kernel::now(), kernel::microseconds() as u32);
        (socket.has_timed_out, socket.has_left, socket.has_asked) = (false, false, false);
        (socket.is_watched, socket.is_timed) = (false, false);
        (socket.is_counted, socket.is_counted_later) = (false, false);
        event.subscribe(BPF_SOCK_OPS_STATE_CB_FLAG | BPF_SOCK_OPS_RTO_CB_FLAG);
        let mut open = 0;
        if has_room && pick.service.counts_connections() {
            open = count::<A>(socket, 1);
            socket.is_counted = open != 0;
        }
        // Another CPU may have taken the backend's last connection meanwhile.
        if !has_room || (1..open).contains(&pick.service.limits.max_connections.into()) {
            event.set_priority(tag::FULL);
            report::dropped(request, pick.id, Counter::BackendsFull);
            return None;
        }
        (socket.is_watched, socket.is_timed) = (
            choice.attempt_limit() != 0,
            pick.service.scheduler == Scheduler::Latency,
        );
        event.set_priority(tag::picked(&backend.address, backend.port));

        spill::copy(onward, request);
        (onward.destination, onward.destination_port) = (backend.address, pick.port_of(backend));
        report::count(Counter::Socket);
        if let Some(totals) = report::backend_totals(pick.id, &backend.address, backend.port) {
            kernel::add(&mut totals.connections, 1);
        }
        if let Some(totals) = report::totals(pick.id) {
            totals.connections += 1;
        }
        let decision = Decision {
            service: pick.id,
            outcome: Counter::FlowsOpened,
            rule: choice.rule,
            path: Path::Socket,
            forwarding: Forwarding::Nat,
        };
        report::announce(request, onward, &decision);
        Some(())
    }
}

/// Returns the new count, or zero if there is none.
#[inline(never)]
fn count<A: Ip>(socket: &PickedSocket, change: i64) -> i64 {
    let backend = &socket.backend::<A>();
    let count = if change > 0 {
        maps::counter(A::connections(), backend)
    } else {
        A::connections().find(backend)
    };
    count.map_or(0, |count| {
        (kernel::add(count, change) as i64 + change).max(1)
    })
}

#[inline(always)]
pub fn change_state<A: Ip>(event: SocketEvent, socket: &mut PickedSocket) {
    let next = event.next_state();
    if event.state() == BPF_TCP_SYN_SENT {
        // The application may have set another meanwhile.
        if event.priority() & tag::KIND == tag::PICKED {
            event.set_priority(socket.priority);
        }
        if next == BPF_TCP_ESTABLISHED || socket.has_left {
            keep_session::<A>(event, socket);
        }
        if next == BPF_TCP_ESTABLISHED {
            if core::mem::take(&mut socket.is_counted_later) {
                socket.is_counted = count::<A>(socket, 1) != 0;
            }
            note_success::<A>(event, socket);
            if socket.is_timed {
                timing::start(event, socket);
            }
        } else if next == BPF_TCP_CLOSE && !socket.has_timed_out && has_passed_firewall::<A>(socket)
        {
            // An ICMP error cannot be told from an application that gives up. Neither got an answer.
            let cause = if event.has_received() {
                Cause::Reset
            } else {
                Cause::Unreachable
            };
            fail::<A>(event, socket, cause);
        }
    } else if socket.is_timed && event.state() != BPF_TCP_CLOSE {
        timing::note_closing::<A>(event, socket);
    }
    if next != BPF_TCP_ESTABLISHED && socket.is_counted {
        socket.is_counted = false;
        count::<A>(socket, -1);
    }
    // It may connect again, to an address that is no Service's.
    if next == BPF_TCP_CLOSE {
        (socket.service, socket.is_watched, socket.is_timed) = (0, false, false);
        socket.is_counted_later = false;
    }
}

/// No program of ours sees a SYN to the node itself.
#[inline(always)]
fn has_passed_firewall<A: Ip>(socket: &PickedSocket) -> bool {
    socket.has_left || A::addresses().holds(&A::from_words(socket.address))
}

#[inline(always)]
fn note_success<A: Ip>(event: SocketEvent, socket: &PickedSocket) {
    global_fn!(succeed_for_socket, A, fn(event: SocketEvent, socket: &PickedSocket) -> bool {
        report::backend_totals(socket.service, &A::from_words(socket.address), socket.port)
            .map(|totals| report::count_handshake(totals, kernel::elapsed(socket.clock)));
        if socket.is_watched {
            health::note_success(&mut endpoint::<A>(event, socket));
        }
        true
    });
}

/// As [`crate::failover::attempts::endpoint`].
#[inline(always)]
fn endpoint<A: Ip>(event: SocketEvent, socket: &PickedSocket) -> BackendKey<A> {
    let port = if socket.port == 0 {
        event.remote_port()
    } else {
        socket.port
    };
    BackendKey {
        port,
        ..socket.backend()
    }
}

/// The retransmission timer has fired.
#[inline(always)]
pub fn time_out<A: Ip>(event: SocketEvent, socket: &mut PickedSocket) {
    if event.state() == BPF_TCP_SYN_SENT && !core::mem::replace(&mut socket.has_timed_out, true) {
        if socket.has_left {
            keep_session::<A>(event, socket);
        } else if core::mem::take(&mut socket.is_counted) {
            count::<A>(socket, -1);
            socket.is_counted_later = true;
        }
        fail::<A>(event, socket, Cause::Silence);
    }
}

#[inline(always)]
fn keep_session<A: Ip>(event: SocketEvent, socket: &PickedSocket) {
    if socket.has_session {
        session::confirm(
            socket.service,
            &event.local_address(),
            &A::from_words(socket.address),
        );
    }
}

#[inline(always)]
fn fail<A: Ip>(event: SocketEvent, socket: &PickedSocket, mut cause: Cause) {
    let cause = &mut cause;
    if socket.is_watched {
        global_fn!(fail_for_socket, A, fn(event: SocketEvent, socket: &PickedSocket, cause: &mut Cause) -> bool {
            with_scratch::<A>(|index| {
                let Some(Scratch { request, onward, backend, .. }) = scratch::<A>(index) else {
                    return;
                };
                event.read_tuple(request);
                report::count_failure(socket.service, &A::from_words(socket.address), socket.port);
                *backend = endpoint(event, socket);
                spill::copy(onward, request);
                (onward.destination, onward.destination_port) = (backend.address, backend.port);
                let mut failure = Failure { cause: *cause, ..Failure::NONE };
                let symptom = Symptom {
                    evidence: Evidence { failures: 1, is_paced: socket.has_session && *cause == Cause::Silence, ..Evidence::default() },
                    cause: *cause,
                    is_udp: false,
                    is_of_address: *cause == Cause::Silence,
                };
                health::note_failure(backend, &request.source, &symptom, &mut failure);
                report::failed(request, onward, socket.service, failure);
            });
            true
        });
    }
}
