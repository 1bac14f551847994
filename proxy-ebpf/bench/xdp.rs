//! The benchmark's own XDP programs. The agent does not embed them.

#![no_std]
#![no_main]

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::{btf_map, xdp};
use aya_ebpf::programs::XdpContext;

/// Where the benchmark's backends would listen.
const SINK_PORT: u16 = 9000;
const TUNNEL_PORT: u16 = 4790;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const UDP: u8 = 17;

#[btf_map(name = "received")]
static RECEIVED: PerCpuArray<u64, 1> = PerCpuArray::new();

/// Ethernet and the longer of the two IP headers, and UDP's ports.
#[repr(C)]
struct Headers {
    macs: [[u16; 3]; 2],
    ether_type: u16,
    rest: [[u8; 2]; 22],
}

/// Counts and drops what has reached a backend's port, or is on its way there in the tunnel.
#[xdp]
fn sink(context: XdpContext) -> u32 {
    if for_backend(&context).is_none() {
        return XDP_PASS;
    }
    if let Some(count) = RECEIVED.get_ptr_mut(0) {
        // SAFETY: the value is this CPU's own.
        unsafe { *count += 1 };
    }
    XDP_DROP
}

/// The least that a forwarder can do.
#[xdp]
fn reflector(context: XdpContext) -> u32 {
    let Some(headers) = for_backend(&context) else {
        return XDP_PASS;
    };
    // SAFETY: the headers lie within the frame.
    unsafe { (*headers).macs = [(*headers).macs[1], (*headers).macs[0]] };
    XDP_TX
}

#[inline(always)]
fn for_backend(context: &XdpContext) -> Option<*mut Headers> {
    if context.data() + size_of::<Headers>() > context.data_end() {
        return None;
    }
    let pointer = context.data() as *mut Headers;
    // SAFETY: the frame is long enough, and starts on an even address.
    let headers = unsafe { &*pointer };
    let (protocol, port) = match u16::from_be(headers.ether_type) {
        IPV4 => (headers.rest[4][1], headers.rest[11]),
        IPV6 => (headers.rest[3][0], headers.rest[21]),
        _ => return None,
    };
    (protocol == UDP && matches!(u16::from_be_bytes(port), SINK_PORT | TUNNEL_PORT))
        .then_some(pointer)
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Unreachable: the verifier refuses any program that could get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
