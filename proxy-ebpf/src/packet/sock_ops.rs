//! An event in a TCP socket's life, as `sockops` sees it.

use aya_ebpf::bindings::{bpf_sock, bpf_sock_ops};
use aya_ebpf::helpers;
use proxy_common::{Address, Family, Protocol, Tuple, V4};

use super::family::{Ip, MAPPED};
use super::sock_addr::field;
use crate::global::Reference;

#[derive(Clone, Copy)]
pub struct SocketEvent(pub *mut bpf_sock_ops);

impl Reference for SocketEvent {
    type Target = bpf_sock_ops;

    #[inline(always)]
    fn into_raw(self) -> *mut bpf_sock_ops {
        self.0
    }

    /// The verifier knows that a context is never null.
    #[inline(always)]
    unsafe fn from_raw(raw: *mut bpf_sock_ops) -> Option<Self> {
        Some(Self(raw))
    }
}

macro_rules! address {
    ($event:ident, $v4:ident, $v6:ident) => {
        A::from_words(match A::FAMILY {
            Family::V4 => [field!($event.0, $v4), 0, 0, 0],
            Family::V6 => [
                field!($event.0, $v6[0]),
                field!($event.0, $v6[1]),
                field!($event.0, $v6[2]),
                field!($event.0, $v6[3]),
            ],
        })
    };
}

impl SocketEvent {
    /// One of `BPF_SOCK_OPS_*`.
    #[inline(always)]
    pub fn kind(self) -> u32 {
        field!(self.0, op)
    }

    /// One of `BPF_TCP_*`. While it changes, the old one.
    #[inline(always)]
    pub fn state(self) -> u32 {
        field!(self.0, state)
    }

    #[inline(always)]
    pub fn next_state(self) -> u32 {
        field!(self.0, __bindgen_anon_1.args[1])
    }

    #[inline(always)]
    pub fn has_received(self) -> bool {
        field!(self.0, segs_in) != 0
    }

    #[inline(always)]
    pub fn has_received_data(self) -> bool {
        field!(self.0, data_segs_in) != 0
    }

    /// For `BPF_SOCK_OPS_HDR_OPT_LEN_CB`: TCP is sizing segments for what the application has written.
    #[inline(always)]
    pub fn is_sending(self) -> bool {
        const BPF_WRITE_HDR_TCP_CURRENT_MSS: u32 = 1;
        field!(self.0, __bindgen_anon_1.args[0]) == BPF_WRITE_HDR_TCP_CURRENT_MSS
    }

    #[inline(always)]
    pub fn socket(self) -> Option<*mut bpf_sock> {
        let socket = field!(self.0, __bindgen_anon_2.sk);
        (!socket.is_null()).then_some(socket)
    }

    /// That of its packets: an IPv6 socket may connect to a mapped address.
    #[inline(always)]
    pub fn family(self) -> Family {
        let is_v4 = field!(self.0, family) == V4::SOCKET_FAMILY.into()
            || (field!(self.0, remote_ip6[0]) | field!(self.0, remote_ip6[1]) == 0
                && field!(self.0, remote_ip6[2]) == MAPPED);
        if is_v4 { Family::V4 } else { Family::V6 }
    }

    #[inline(always)]
    pub fn remote_port(self) -> u16 {
        u32::from_be(field!(self.0, remote_port)) as u16
    }

    #[inline(always)]
    pub fn remote_address<A: Address>(self) -> A {
        address!(self, remote_ip4, remote_ip6)
    }

    #[inline(always)]
    pub fn local_address<A: Address>(self) -> A {
        address!(self, local_ip4, local_ip6)
    }

    /// Fills in that of the packets which the socket sends.
    #[inline(always)]
    pub fn read_tuple<A: Address>(self, tuple: &mut Tuple<A>) {
        *tuple = Tuple::towards(self.remote_address(), self.remote_port(), Protocol::Tcp);
        tuple.source = self.local_address();
        tuple.source_port = field!(self.0, local_port) as u16;
    }

    #[inline(always)]
    pub fn netns_cookie(self) -> u64 {
        // SAFETY: the helper only reads the context.
        unsafe { helpers::bpf_get_netns_cookie(self.0.cast()) }
    }

    #[inline(always)]
    pub fn priority(self) -> u32 {
        self.socket().map_or(0, |socket| field!(socket, priority))
    }

    #[inline(always)]
    pub fn set_priority(self, mut priority: u32) {
        const SOL_SOCKET: i32 = 1;
        const SO_PRIORITY: i32 = 12;
        // SAFETY: the helper reads the four bytes that it is given.
        unsafe {
            helpers::bpf_setsockopt(
                self.0.cast(),
                SOL_SOCKET,
                SO_PRIORITY,
                (&raw mut priority).cast(),
                4,
            )
        };
    }

    /// Asks for more kinds of event, beside those that other programs have asked for.
    #[inline(always)]
    pub fn subscribe(self, flags: u32) {
        self.set_subscriptions(flags | self.subscriptions());
    }

    #[inline(always)]
    pub fn subscriptions(self) -> u32 {
        field!(self.0, bpf_sock_ops_cb_flags)
    }

    #[inline(always)]
    pub fn set_subscriptions(self, flags: u32) {
        // SAFETY: the helper only sets a field.
        unsafe { helpers::bpf_sock_ops_cb_flags_set(self.0, flags as i32) };
    }
}
