//! The entry points. `docs/architecture.md` follows a packet through them.

#![no_std]
#![no_main]
#![expect(
    internal_features,
    reason = "the BPF target has atomics only as intrinsics"
)]
#![feature(asm_experimental_arch, core_intrinsics)]

mod flow;
mod kernel;
mod maps;
mod open;
mod packet;
mod report;
mod route;
mod select;
mod socket;
mod stages;
mod tc;
mod xdp;

use aya_ebpf::macros::{cgroup_sock_addr, classifier, xdp};
use aya_ebpf::programs::{SockAddrContext, TcContext, XdpContext};
use proxy_common::{Side, V4, V6};

use crate::packet::{ETHERNET_LEN, Frame, Skb};
use crate::socket::Call;

#[classifier]
fn tc_ingress(context: TcContext) -> i32 {
    tc::enter(&context, Side::Ingress, ETHERNET_LEN)
}

#[classifier]
fn tc_egress(context: TcContext) -> i32 {
    tc::enter(&context, Side::Egress, ETHERNET_LEN)
}

/// For devices with no link header, such as WireGuard's.
#[classifier]
fn tc_ingress_raw(context: TcContext) -> i32 {
    tc::enter(&context, Side::Ingress, 0)
}

#[classifier]
fn tc_egress_raw(context: TcContext) -> i32 {
    tc::enter(&context, Side::Egress, 0)
}

/// Where the four above lead. So it is verified once, and replaced on every device at once.
#[classifier]
fn tc_serve(context: TcContext) -> i32 {
    tc::run(Skb::new(&context))
}

#[xdp(frags)]
fn xdp_uplink(context: XdpContext) -> u32 {
    xdp::run(Frame::new(&context))
}

/// Never attached: the agent runs it once per flow, for what only a program can do to one.
#[classifier]
fn adopt_flow(context: TcContext) -> i32 {
    flow::adopt(Skb::new(&context)).is_some().into()
}

#[cgroup_sock_addr(connect4)]
fn socket_connect4(context: SockAddrContext) -> i32 {
    socket::connect(Call::<V4>::new(context))
}

#[cgroup_sock_addr(connect6)]
fn socket_connect6(context: SockAddrContext) -> i32 {
    socket::connect(Call::<V6>::new(context))
}

#[cgroup_sock_addr(getpeername4)]
fn socket_peer4(context: SockAddrContext) -> i32 {
    socket::peer_name(Call::<V4>::new(context))
}

#[cgroup_sock_addr(getpeername6)]
fn socket_peer6(context: SockAddrContext) -> i32 {
    socket::peer_name(Call::<V6>::new(context))
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Unreachable: the verifier refuses any program that could get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
