//! The socket hooks, which change where a TCP `connect` goes so that no packet needs translating.
//! They are a short cut: whatever they leave alone, TC serves.

use aya_ebpf::macros::cgroup_sock_addr;
use aya_ebpf::programs::SockAddrContext;
use aya_ebpf::{Global, helpers};
use proxy_common::{Address, Redirection, SocketHooks, V4, V6};

use crate::maps::REDIRECTIONS;
use crate::packet::{Call, Target};
use crate::service::{self, Connection, loopback};

#[unsafe(no_mangle)]
static SOCKET_HOOKS: Global<SocketHooks> = Global::new(SocketHooks::NONE);

const PROCEED: i32 = 1;

#[cgroup_sock_addr(connect4)]
fn socket_connect4(context: SockAddrContext) -> i32 {
    connect(Call::<V4>::new(context))
}

#[cgroup_sock_addr(connect6)]
fn socket_connect6(context: SockAddrContext) -> i32 {
    connect(Call::<V6>::new(context))
}

#[cgroup_sock_addr(getpeername4)]
fn socket_peer4(context: SockAddrContext) -> i32 {
    peer_name(Call::<V4>::new(context))
}

#[cgroup_sock_addr(getpeername6)]
fn socket_peer6(context: SockAddrContext) -> i32 {
    peer_name(Call::<V6>::new(context))
}

#[inline(always)]
fn connect<A: Address>(call: Call<A>) -> i32 {
    const ECONNREFUSED: i32 = 111;
    if !call.is_tcp() {
        return PROCEED;
    }
    let (hooks, asked) = (SOCKET_HOOKS.load(), call.target());
    let mut target = asked;
    let connection = match asked.v4() {
        Some(address) => service::connect(&call, address, &hooks, &mut target),
        None if hooks.loopback_fallback && loopback::falls_back(&call, &mut target) => {
            Connection::Redirected
        }
        None => service::connect(&call, asked.address, &hooks, &mut target),
    };
    match connection {
        Connection::Unchanged => {}
        Connection::Redirected => {
            // The kernel frees it with the socket.
            // SAFETY: a pointer that is not null is valid while the program runs.
            if let Some(redirection) = unsafe {
                REDIRECTIONS
                    .get_or_insert_ptr_mut(call.context(), None)
                    .as_mut()
            } {
                *redirection = Redirection {
                    asked: asked.address,
                    given: target.address,
                    asked_port: asked.port,
                    given_port: target.port,
                };
                call.set_target(&target);
            }
        }
        Connection::Refused => {
            // SAFETY: the helper has no precondition.
            unsafe { helpers::bpf_set_retval(-ECONNREFUSED) };
            return 0;
        }
    }
    PROCEED
}

/// Shows `getpeername` the address that the application asked for.
#[inline(always)]
fn peer_name<A: Address>(call: Call<A>) -> i32 {
    // SAFETY: a pointer that is not null is valid while the program runs.
    if let Some(redirection) = unsafe { REDIRECTIONS.get_ptr_mut(call.context()).as_ref() } {
        // A socket can be disconnected, and connected elsewhere.
        let peer = call.target();
        if peer.address.is(&redirection.given) && peer.port == redirection.given_port {
            call.set_target(&Target {
                address: redirection.asked,
                port: redirection.asked_port,
            });
        }
    }
    PROCEED
}
