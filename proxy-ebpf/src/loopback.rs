//! `--loopback-fallback`: a TCP connection to `::1` that nobody listens for goes to 127.0.0.1.

use aya_ebpf::programs::SockAddrContext;
use aya_ebpf::{EbpfContext, helpers};
use proxy_common::{Address, Counter, Protocol, Side, Tuple, V4, V6};

use crate::kernel::{self, OWN_NAMESPACE, Socket};
use crate::maps::FALLEN_BACK;
use crate::report;

const LOCALHOST_V4: u32 = 0x7f00_0001_u32.to_be();
const LOCALHOST_V6: [u32; 4] = [0, 0, 0, 1_u32.to_be()];
const LOCALHOST_MAPPED: [u32; 4] = [0, 0, 0xffff_u32.to_be(), LOCALHOST_V4];

#[inline(always)]
pub fn connect(context: &SockAddrContext) {
    let call = context.sock_addr;
    // SAFETY: the context is valid while the program runs. Its words are read one by one, as the
    // verifier requires.
    let (protocol, port, address) = unsafe {
        let word = |index: usize| (&raw const (*call).user_ip6[index]).read_volatile();
        (
            (*call).protocol,
            (&raw const (*call).user_port).read_volatile(),
            [word(0), word(1), word(2), word(3)],
        )
    };
    let port = u16::from_be(port as u16);
    let falls_back = protocol == Protocol::Tcp as u32
        && V6::from_words(address).is(&V6::from_words(LOCALHOST_V6))
        && !listens(context, V6::from_words(LOCALHOST_V6), port)
        && listens(context, V4::from_words([LOCALHOST_V4, 0, 0, 0]), port)
        && !is_ipv6_only(context);
    // SAFETY: the pointer is only compared.
    if falls_back && !unsafe { FALLEN_BACK.get_or_insert_ptr_mut(context, None) }.is_null() {
        set_address(context, LOCALHOST_MAPPED);
        report::count(Counter::LoopbackFallbacks);
    }
}

/// Shows the application the address that it asked for.
#[inline(always)]
pub fn peer_name(context: &SockAddrContext) {
    // SAFETY: the pointer is only compared.
    if !unsafe { FALLEN_BACK.get_ptr_mut(context) }.is_null() {
        set_address(context, LOCALHOST_V6);
    }
}

#[inline(always)]
fn listens<A: Address>(context: &SockAddrContext, address: A, port: u16) -> bool {
    let tuple = Tuple {
        source: address,
        destination: address,
        source_port: 0,
        destination_port: port,
        protocol: Protocol::Tcp,
        side: Side::Ingress,
        _pad: [0; 2],
    };
    kernel::find_socket(context.as_ptr(), &tuple, OWN_NAMESPACE) != Socket::None
}

/// Such a socket cannot use a mapped address, and would get another error than the one it is due.
#[inline(always)]
fn is_ipv6_only(context: &SockAddrContext) -> bool {
    const SOL_IPV6: i32 = 41;
    const IPV6_V6ONLY: i32 = 26;
    let mut only = 0_u32;
    // SAFETY: the helper writes at most the four bytes that it is given, and zeros if it fails.
    unsafe {
        helpers::bpf_getsockopt(
            context.as_ptr(),
            SOL_IPV6,
            IPV6_V6ONLY,
            (&raw mut only).cast(),
            4,
        )
    };
    only != 0
}

#[inline(always)]
fn set_address(context: &SockAddrContext, address: [u32; 4]) {
    for (index, word) in address.into_iter().enumerate() {
        // SAFETY: the context is valid while the program runs, and these hooks may write the field.
        unsafe { (&raw mut (*context.sock_addr).user_ip6[index]).write_volatile(word) };
    }
}
