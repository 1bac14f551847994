//! The socket hooks.

use aya_ebpf::bindings::{
    BPF_SOCK_OPS_HDR_OPT_LEN_CB, BPF_SOCK_OPS_RTO_CB, BPF_SOCK_OPS_STATE_CB,
    BPF_SOCK_OPS_TCP_CONNECT_CB,
};
use aya_ebpf::macros::{cgroup_sock_addr, sock_ops};
use aya_ebpf::programs::{SockAddrContext, SockOpsContext};
use proxy_common::{Family, V4, V6};

use crate::constants;
use crate::maps::{SOCKETS, stored_with};
use crate::packet::{Call, SocketEvent};
use crate::socket::{loopback, tcp, timing};

const PROCEED: i32 = 1;

#[sock_ops]
fn socket_events(context: SockOpsContext) -> u32 {
    let event = SocketEvent(context.ops);
    match event.kind() {
        BPF_SOCK_OPS_TCP_CONNECT_CB if event.netns_cookie() == constants::node_netns() => {
            match event.family() {
                Family::V4 => tcp::connect::<V4>(event),
                Family::V6 => tcp::connect::<V6>(event),
            }
        }
        kind @ (BPF_SOCK_OPS_STATE_CB | BPF_SOCK_OPS_RTO_CB | BPF_SOCK_OPS_HDR_OPT_LEN_CB) => {
            if let Some(socket) = event
                .socket()
                .and_then(|socket| stored_with(&SOCKETS, socket, false))
            {
                match (kind, socket.family) {
                    (BPF_SOCK_OPS_STATE_CB, Family::V4) => tcp::change_state::<V4>(event, socket),
                    (BPF_SOCK_OPS_STATE_CB, Family::V6) => tcp::change_state::<V6>(event, socket),
                    (BPF_SOCK_OPS_HDR_OPT_LEN_CB, Family::V4) => {
                        timing::follow::<V4>(event, socket)
                    }
                    (BPF_SOCK_OPS_HDR_OPT_LEN_CB, Family::V6) => {
                        timing::follow::<V6>(event, socket)
                    }
                    (_, Family::V4) => tcp::time_out::<V4>(event, socket),
                    (_, Family::V6) => tcp::time_out::<V6>(event, socket),
                }
            }
        }
        _ => {}
    }
    PROCEED as u32
}

#[cgroup_sock_addr(connect6)]
fn socket_connect6(context: SockAddrContext) -> i32 {
    loopback::connect(&Call(context));
    PROCEED
}

#[cgroup_sock_addr(getpeername6)]
fn socket_peer6(context: SockAddrContext) -> i32 {
    loopback::peer_name(&Call(context));
    PROCEED
}
