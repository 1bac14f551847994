//! Safe forms of the kernel's helpers that have nothing to do with a packet.

use core::ffi::c_void;
use core::intrinsics::AtomicOrdering::SeqCst;
use core::intrinsics::{self};
use core::ops::ControlFlow;
use core::ptr;

use aya_ebpf::bindings::{
    BPF_F_CURRENT_NETNS, BPF_TCP_CLOSE, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT, bpf_sock,
};
use aya_ebpf::helpers;
use proxy_common::{Address, Protocol, Tuple, ticks};

pub const LOOPBACK: u32 = 1;

#[inline(always)]
pub fn now() -> u32 {
    // SAFETY: the helper has no precondition.
    ticks(unsafe { helpers::bpf_ktime_get_coarse_ns() })
}

#[inline(always)]
pub fn microseconds() -> u64 {
    // SAFETY: the helper has no precondition.
    unsafe { helpers::bpf_ktime_get_ns() / 1000 }
}

/// Since `clock`, which is the low half of [`microseconds`]. Never zero.
#[inline(always)]
pub fn elapsed(clock: u32) -> u32 {
    (microseconds() as u32).wrapping_sub(clock).max(1)
}

/// A clock that costs no call, as the verifier turns it into a load. See [`Pace`].
#[inline(always)]
pub fn jiffies() -> u32 {
    // SAFETY: the helper has no precondition.
    unsafe { helpers::bpf_jiffies64() as u32 }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper has no precondition.
    unsafe { helpers::bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper has no precondition.
    unsafe { helpers::bpf_get_prandom_u32() }
}

/// Returns the old value, as do [`set_bits`] and [`clear_bits`].
#[inline(always)]
pub fn add(counter: &mut u64, amount: i64) -> u64 {
    // SAFETY: a reference is valid and aligned.
    unsafe { intrinsics::atomic_xadd::<u64, u64, { SeqCst }>(counter, amount as u64) }
}

#[inline(always)]
pub fn add_to_word(word: &mut u32, amount: u32) {
    // SAFETY: a reference is valid and aligned.
    unsafe { intrinsics::atomic_xadd::<u32, u32, { SeqCst }>(word, amount) };
}

/// Reads a word just once, since another CPU may change it between two looks.
#[inline(always)]
pub fn load(word: &u32) -> u32 {
    // SAFETY: a reference is valid and aligned.
    unsafe { ptr::read_volatile(word) }
}

/// Writes a word before anything that follows.
#[inline(always)]
pub fn store(word: &mut u32, value: u32) {
    // SAFETY: a reference is valid and aligned.
    unsafe { intrinsics::atomic_xchg::<u32, { SeqCst }>(word, value) };
}

#[inline(always)]
pub fn set_bits(word: &mut u32, bits: u32) -> u32 {
    // SAFETY: a reference is valid and aligned.
    unsafe { intrinsics::atomic_or::<u32, u32, { SeqCst }>(word, bits) }
}

#[inline(always)]
pub fn clear_bits(word: &mut u32, bits: u32) -> u32 {
    // SAFETY: a reference is valid and aligned.
    unsafe { intrinsics::atomic_and::<u32, u32, { SeqCst }>(word, !bits) }
}

/// Fails if the word is no longer `old`.
#[inline(always)]
pub fn replace(word: &mut u32, old: u32, new: u32) -> bool {
    // SAFETY: a reference is valid and aligned.
    unsafe { intrinsics::atomic_cxchg::<u32, { SeqCst }, { SeqCst }>(word, old, new).0 == old }
}

/// A loop whose body the verifier does not have to follow `times` times.
///
/// What one round leaves for the next must be in a map. Older verifiers check only the first round,
/// and would remove a branch that depends on the stack and that this round does not take.
#[inline(always)]
pub fn repeat<F: FnMut(u32) -> ControlFlow<()>>(times: u32, mut body: F) {
    extern "C" fn round<F: FnMut(u32) -> ControlFlow<()>>(index: u32, body: &mut F) -> u64 {
        match body(index) {
            ControlFlow::Continue(()) => 0,
            ControlFlow::Break(()) => 1,
        }
    }
    // SAFETY: the kernel passes `body` back to `round`, which takes that very type.
    unsafe {
        helpers::bpf_loop(
            times,
            round::<F> as *mut c_void,
            ptr::from_mut(&mut body).cast(),
            0,
        )
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Socket {
    None,
    /// A TCP listener, or a UDP socket that is not connected.
    Listening,
    Connected,
    /// What a closed connection leaves. A new one may open on its tuple.
    TimeWait,
}

pub const OWN_NETNS: u64 = BPF_F_CURRENT_NETNS as u64;

/// The socket that would receive a packet with this tuple in a netns.
#[inline(always)]
pub fn find_socket<A: Address>(context: *mut c_void, tuple: &Tuple<A>, netns: u64) -> Socket {
    match tuple.protocol {
        Protocol::Tcp => look_up_socket::<A, true>(context, tuple, netns),
        Protocol::Udp => look_up_socket::<A, false>(context, tuple, netns),
        Protocol::Sctp => Socket::None,
    }
}

/// A function for each protocol, since the verifier lets no instruction read both kinds of socket.
#[inline(never)]
fn look_up_socket<A: Address, const TCP: bool>(
    context: *mut c_void,
    tuple: &Tuple<A>,
    netns: u64,
) -> Socket {
    let among = if TCP { Sockets::Tcp } else { Sockets::Udp };
    // SAFETY: the socket is held.
    let state = |socket: *mut bpf_sock| unsafe { (*socket).state };
    match with_socket(context, among, tuple, netns, state) {
        None => Socket::None,
        Some(BPF_TCP_LISTEN | BPF_TCP_CLOSE) => Socket::Listening,
        Some(BPF_TCP_TIME_WAIT) => Socket::TimeWait,
        Some(_) => Socket::Connected,
    }
}

#[derive(Clone, Copy)]
pub enum Sockets {
    Udp,
    Tcp,
    /// Without those in TIME-WAIT or SYN-RECV, so that every field may be read.
    FullTcp,
}

/// Holds the socket that would receive a packet, if there is one, while `read` runs.
#[inline(always)]
pub fn with_socket<A: Address, T>(
    context: *mut c_void,
    among: Sockets,
    tuple: &Tuple<A>,
    netns: u64,
    read: impl FnOnce(*mut bpf_sock) -> T,
) -> Option<T> {
    #[repr(C)]
    struct Query<A>([A; 2], [u16; 2]);

    let ports = [tuple.source_port.to_be(), tuple.destination_port.to_be()];
    let mut query = Query(*tuple.addresses(), ports);
    let (query, size) = (
        ptr::from_mut(&mut query).cast(),
        size_of::<Query<A>>() as u32,
    );
    let look_up = match among {
        Sockets::Udp => helpers::bpf_sk_lookup_udp,
        Sockets::Tcp => helpers::bpf_skc_lookup_tcp,
        Sockets::FullTcp => helpers::bpf_sk_lookup_tcp,
    };
    // SAFETY: `Query` has the layout of `bpf_sock_tuple` for its family.
    let socket = unsafe { look_up(context, query, size, netns, 0) };
    if socket.is_null() {
        return None;
    }
    let value = read(socket);
    // SAFETY: the lookup took this reference.
    unsafe { helpers::bpf_sk_release(socket.cast()) };
    Some(value)
}
