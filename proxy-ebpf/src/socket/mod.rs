//! The socket hooks, which change where a TCP `connect` goes so that no packet needs translating.
//! They are a short cut: whatever they leave alone, TC serves.

mod call;
mod loopback;
mod service;

use aya_ebpf::{Global, helpers};
use proxy_common::{Address, Redirection, SocketHooks, V4, V6};

pub use self::call::Call;
use crate::maps::REDIRECTIONS;

#[unsafe(no_mangle)]
static SOCKET_HOOKS: Global<SocketHooks> = Global::new(SocketHooks::NONE);

const PROCEED: i32 = 1;

/// An address and port, with IPv4 as a mapped address whichever the socket's family.
#[derive(Clone, Copy)]
pub struct Target {
    address: V6,
    port: u16,
}

enum Connection {
    Unchanged,
    Redirected,
    Refused,
}

const MAPPED: u32 = 0xffff_u32.to_be();

impl Target {
    #[inline(always)]
    fn new<A: Address>(address: A, port: u16) -> Self {
        let words = if A::WORDS == 1 {
            [0, 0, MAPPED, address.word(0)]
        } else {
            address.words()
        };
        Self {
            address: V6::from_words(words),
            port,
        }
    }

    #[inline(always)]
    fn v4(&self) -> Option<V4> {
        let [first, second, third, last] = self.address.words();
        (first | second == 0 && third == MAPPED).then(|| V4::from_words([last, 0, 0, 0]))
    }
}

#[inline(always)]
pub fn connect<A: Address>(call: Call<A>) -> i32 {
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
pub fn peer_name<A: Address>(call: Call<A>) -> i32 {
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
