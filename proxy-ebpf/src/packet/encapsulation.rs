//! A tunnel's outer headers: those that its device adds and removes, and room for our own.

use core::mem::MaybeUninit;
use core::ptr;

use aya_ebpf::bindings::{BPF_F_TUNINFO_IPV6, bpf_tunnel_key};
use aya_ebpf::helpers;
use proxy_common::Family;
use proxy_common::tunnel::{Vni, overhead};

use super::context::{Bytes, ETHERNET_LEN};
use super::family::Ip;
use super::frame::Frame;
use super::ip::HOP_LIMIT;
use super::skb::Skb;

/// What the outer headers of a packet from the tunnel have said.
#[repr(C)]
pub struct Label<A> {
    pub sender: A,
    pub vni: Vni,
}

/// The kernel's `bpf_tunnel_key`, without its unions.
#[repr(C)]
struct Key {
    vni: u32,
    remote: [u32; 4],
    class: u8,
    hop_limit: u8,
    _extension: u16,
    _flow_label: u32,
    local: [u32; 4],
}

const _: () = assert!(size_of::<Key>() == size_of::<bpf_tunnel_key>());

/// To or from a [`Key`], which holds IPv4 in host order.
#[inline(always)]
fn reordered<A: Ip>(words: [u32; 4]) -> [u32; 4] {
    match A::FAMILY {
        Family::V4 => [words[0].to_be(), 0, 0, 0],
        Family::V6 => words,
    }
}

#[inline(always)]
fn key_flags<A: Ip>() -> u64 {
    match A::FAMILY {
        Family::V4 => 0,
        Family::V6 => BPF_F_TUNINFO_IPV6.into(),
    }
}

impl Skb {
    /// Fails if the outer packet was of the other family.
    #[inline(never)]
    pub fn read_label<A: Ip>(self, label: &mut Label<A>) -> bool {
        let (mut key, size) = (MaybeUninit::<Key>::uninit(), size_of::<Key>() as u32);
        // SAFETY: `Key` has the kernel's layout, and the helper fills all of it, with zeros if it fails.
        let (result, key) = unsafe {
            let result = helpers::bpf_skb_get_tunnel_key(
                self.0,
                key.as_mut_ptr().cast(),
                size,
                key_flags::<A>(),
            );
            (result, key.assume_init_ref())
        };
        (label.sender, label.vni) = (A::from_words(reordered::<A>(key.remote)), Vni(key.vni));
        result == 0
    }

    /// Takes out the outer headers, after the Ethernet header. A failure changes nothing.
    #[inline(always)]
    pub fn remove_outer<A: Ip>(self) -> Option<()> {
        self.cut_after_link_header(overhead(A::FAMILY))
    }

    /// Tells the tunnel's device where to send the packet.
    #[inline(never)]
    pub fn set_tunnel_key<A: Ip>(self, local: &A, remote: &A, vni: Vni) -> bool {
        let mut key = Key {
            vni: vni.0,
            remote: reordered::<A>(remote.words()),
            class: 0,
            hop_limit: HOP_LIMIT,
            _extension: 0,
            _flow_label: 0,
            local: reordered::<A>(local.words()),
        };
        let (key, size) = (ptr::from_mut(&mut key).cast(), size_of::<Key>() as u32);
        // SAFETY: `Key` has the kernel's layout.
        unsafe { helpers::bpf_skb_set_tunnel_key(self.0, key, size, key_flags::<A>()) == 0 }
    }
}

pub trait Encapsulate: Bytes {
    /// Makes room for the outer headers, after the Ethernet header. A failure changes nothing.
    fn make_room<A: Ip>(self) -> Option<()>;
}

impl Encapsulate for Skb {
    #[inline(always)]
    fn make_room<A: Ip>(self) -> Option<()> {
        const AFTER_LINK_HEADER: u32 = 1;
        const KEEP_GSO_SIZE: u64 = 1;
        const IN_UDP: u64 = 1 << 4;
        let in_ip = 2 << A::FAMILY.index();
        let (len, flags) = (overhead(A::FAMILY) as i32, KEEP_GSO_SIZE | in_ip | IN_UDP);
        // SAFETY: no pointer into the packet is held.
        let result = unsafe { helpers::bpf_skb_adjust_room(self.0, len, AFTER_LINK_HEADER, flags) };
        (result == 0).then_some(())
    }
}

impl Encapsulate for Frame {
    #[inline(always)]
    fn make_room<A: Ip>(self) -> Option<()> {
        // SAFETY: no pointer into the packet is held.
        let result = unsafe { helpers::bpf_xdp_adjust_head(self.0, -(overhead(A::FAMILY) as i32)) };
        (result == 0).then_some(())?;
        self.write(ETHERNET_LEN - 2, &A::ETHER_TYPE.to_be())
    }
}
