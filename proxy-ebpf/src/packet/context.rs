//! A packet's bytes, as TC and XDP hold them.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr;

use aya_ebpf::bindings::{
    __sk_buff, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM, xdp_md,
};
use aya_ebpf::programs::{TcContext, XdpContext};
use aya_ebpf::{EbpfContext, helpers};
use proxy_common::checksum::Sum;
use proxy_common::{Macs, Protocol, Stored, V4, V6};

/// Types for which any bytes are a value.
pub trait Plain: Copy {}

impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for Macs {}
impl Plain for V4 {}
impl Plain for V6 {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

/// How a rewrite changed what a TCP or UDP checksum covers.
pub struct Change {
    pub pseudo_header: Sum,
    pub ports: Sum,
}

pub trait Context: Copy {
    const IS_XDP: bool;

    fn raw(self) -> *mut c_void;

    fn device(self) -> u32;

    fn len(self) -> u32;

    /// The payload of each segment, if the packet is to be cut into several; otherwise zero.
    fn segment_size(self) -> u32;

    /// Whether the device has taken the frame for the node's own. XDP runs before it has.
    fn is_for_host(self) -> bool;

    /// # Safety
    ///
    /// `to` must be valid for `len` bytes.
    unsafe fn copy_out(self, offset: u32, to: *mut u8, len: u32) -> Option<()>;

    fn write_bytes(self, offset: u32, bytes: &[u8]) -> Option<()>;

    fn set_macs(self, macs: &Macs) -> Option<()>;

    /// Brings the checksum at `offset`, now `old`, up to date.
    fn patch_checksum(
        self,
        offset: u32,
        old: u16,
        change: &Change,
        protocol: Protocol,
    ) -> Option<()>;

    #[inline(always)]
    fn read<T: Plain>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the copy fills all of `value`, and any bytes make a `Plain` type.
        unsafe {
            self.copy_out(offset, value.as_mut_ptr().cast(), size_of::<T>() as u32)?;
            Some(value.assume_init())
        }
    }

    #[inline(always)]
    fn write<T: Stored>(self, offset: u32, value: &T) -> Option<()> {
        self.write_bytes(offset, value.as_bytes())
    }
}

#[inline(always)]
fn succeeded(result: i64) -> Option<()> {
    (result == 0).then_some(())
}

const PACKET_HOST: u32 = 0;

#[derive(Clone, Copy)]
pub struct Skb(pub *mut __sk_buff);

/// What one of our programs tells the next that sees the same packet. It travels in `tc_index`,
/// which unlike the firewall mark has no other user on a node.
pub struct Mark;

impl Mark {
    pub const NONE: u32 = 0;
    /// Translated, and on its way out: no further egress hook may take it for new.
    pub const SENT: u32 = 0xeaf1;
    /// Translated, and handed to the stack through an ingress hook.
    pub const INJECTED: u32 = 0xeaf2;
    /// Translated, and on its first of two turns through loopback.
    pub const LOOPING: u32 = 0xeaf3;
    /// A clone that is to become the held fragment whose index is in the low byte.
    pub const REPLAY: u32 = 0xeb00;
}

/// Reads a field of a context. The verifier rewrites each such access, so it must stay one load.
macro_rules! field {
    ($context:expr, $field:ident) => {
        // SAFETY: the kernel's context is valid while the program runs.
        unsafe { (&raw const (*$context.0).$field).read_volatile() }
    };
}

impl Skb {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(context.as_ptr().cast())
    }

    #[inline(always)]
    pub fn ether_type(self) -> u16 {
        u16::from_be(field!(self, protocol) as u16)
    }

    /// A tag with VLAN 0 carries only a priority.
    #[inline(always)]
    pub fn is_in_vlan(self) -> bool {
        field!(self, vlan_present) != 0 && field!(self, vlan_tci) & 0xfff != 0
    }

    #[inline(always)]
    pub fn mark(self) -> u32 {
        field!(self, tc_index)
    }

    #[inline(always)]
    pub fn set_mark(self, mark: u32) {
        // SAFETY: the context is valid while the program runs, and TC may write this field.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(mark) }
    }

    /// A word that lasts across a tail call.
    #[inline(always)]
    pub fn argument(self) -> u32 {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*self.0).cb[4]).read_volatile() }
    }

    #[inline(always)]
    pub fn set_argument(self, word: u32) {
        // SAFETY: the context is valid while the program runs, and TC may write this field.
        unsafe { (&raw mut (*self.0).cb[4]).write_volatile(word) }
    }

    /// A bridge's port takes a frame to the bridge for another host's, and loopback leaves it so.
    #[inline(always)]
    pub fn set_for_host(self) {
        // SAFETY: the helper only sets a field.
        unsafe { helpers::bpf_skb_change_type(self.0, PACKET_HOST) };
    }

    /// Cuts the packet, or fills it up with zeros.
    #[inline(always)]
    pub fn resize(self, len: u32) -> Option<()> {
        // SAFETY: no pointer into the packet is ever held.
        succeeded(unsafe { helpers::bpf_skb_change_tail(self.0, len, 0) })
    }

    /// Makes room before the IP header, which then starts that much earlier.
    #[inline(always)]
    pub fn grow_network_header(self, len: u32) -> Option<()> {
        const AFTER_LINK_HEADER: u32 = 1;
        // SAFETY: no pointer into the packet is ever held.
        succeeded(unsafe { helpers::bpf_skb_adjust_room(self.0, len as i32, AFTER_LINK_HEADER, 0) })
    }

    /// Gives a packet from a device with no link header the one that a redirect expects.
    #[inline(always)]
    pub fn add_ethernet(self) -> Option<()> {
        let ether_type = self.ether_type().to_be();
        // SAFETY: no pointer into the packet is ever held.
        succeeded(unsafe { helpers::bpf_skb_change_head(self.0, super::ETHERNET_LEN, 0) })?;
        self.store(size_of::<Macs>() as u32, ether_type.as_bytes(), 0)
    }

    /// Sends a copy through a hook of the same device.
    #[inline(always)]
    pub fn clone_to(self, flags: u64) -> Option<()> {
        // SAFETY: no pointer into the packet is ever held.
        let result = unsafe { helpers::bpf_clone_redirect(self.0, self.device(), flags) };
        (result >= 0).then_some(())
    }

    #[inline(always)]
    fn store(self, offset: u32, bytes: &[u8], flags: u32) -> Option<()> {
        let (from, len) = (bytes.as_ptr().cast(), bytes.len() as u32);
        // SAFETY: the pointer and the length are a slice's.
        succeeded(unsafe { helpers::bpf_skb_store_bytes(self.0, offset, from, len, flags.into()) })
    }
}

impl Context for Skb {
    const IS_XDP: bool = false;

    #[inline(always)]
    fn raw(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn device(self) -> u32 {
        field!(self, ifindex)
    }

    #[inline(always)]
    fn len(self) -> u32 {
        field!(self, len)
    }

    #[inline(always)]
    fn segment_size(self) -> u32 {
        field!(self, gso_size)
    }

    #[inline(always)]
    fn is_for_host(self) -> bool {
        field!(self, pkt_type) == PACKET_HOST
    }

    #[inline(always)]
    unsafe fn copy_out(self, offset: u32, to: *mut u8, len: u32) -> Option<()> {
        // SAFETY: the caller answers for `to`, and the helper checks the packet's bounds.
        succeeded(unsafe { helpers::bpf_skb_load_bytes(self.raw(), offset, to.cast(), len) })
    }

    /// Keeps the sum that a network card may have taken of the whole packet in step.
    #[inline(always)]
    fn write_bytes(self, offset: u32, bytes: &[u8]) -> Option<()> {
        self.store(offset, bytes, BPF_F_RECOMPUTE_CSUM)
    }

    #[inline(always)]
    fn set_macs(self, macs: &Macs) -> Option<()> {
        self.store(0, macs.as_bytes(), 0)
    }

    /// Only the kernel knows whether the field is final or left for a network card to finish.
    #[inline(always)]
    fn patch_checksum(
        self,
        offset: u32,
        _old: u16,
        change: &Change,
        protocol: Protocol,
    ) -> Option<()> {
        let flags = u64::from(if protocol == Protocol::Udp {
            BPF_F_MARK_MANGLED_0
        } else {
            0
        });
        let (pseudo_header, ports) = (change.pseudo_header.to_u32(), change.ports.to_u32());
        // SAFETY: the helpers check the offset, and no pointer into the packet is ever held.
        unsafe {
            let pseudo_flags = flags | u64::from(BPF_F_PSEUDO_HDR);
            succeeded(helpers::bpf_l4_csum_replace(
                self.0,
                offset,
                0,
                pseudo_header.into(),
                pseudo_flags,
            ))?;
            succeeded(helpers::bpf_l4_csum_replace(
                self.0,
                offset,
                0,
                ports.into(),
                flags,
            ))?;
            // The second call leaves the whole packet's sum alone, but `write_bytes` did not.
            helpers::bpf_csum_update(self.0, !ports);
        }
        Some(())
    }
}

#[derive(Clone, Copy)]
pub struct Frame(pub *mut xdp_md);

impl Frame {
    #[inline(always)]
    pub fn new(context: &XdpContext) -> Self {
        Self(context.as_ptr().cast())
    }
}

impl Context for Frame {
    const IS_XDP: bool = true;

    #[inline(always)]
    fn raw(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn device(self) -> u32 {
        field!(self, ingress_ifindex)
    }

    #[inline(always)]
    fn len(self) -> u32 {
        // SAFETY: the helper only reads the context.
        unsafe { helpers::bpf_xdp_get_buff_len(self.0) as u32 }
    }

    #[inline(always)]
    fn segment_size(self) -> u32 {
        0
    }

    #[inline(always)]
    fn is_for_host(self) -> bool {
        false
    }

    #[inline(always)]
    unsafe fn copy_out(self, offset: u32, to: *mut u8, len: u32) -> Option<()> {
        // SAFETY: the caller answers for `to`, and the helper checks the packet's bounds.
        succeeded(unsafe { helpers::bpf_xdp_load_bytes(self.0, offset, to.cast(), len) })
    }

    #[inline(always)]
    fn write_bytes(self, offset: u32, bytes: &[u8]) -> Option<()> {
        let from = ptr::from_ref(bytes).cast_mut().cast();
        // SAFETY: the helper only reads the slice, and checks the packet's bounds.
        succeeded(unsafe { helpers::bpf_xdp_store_bytes(self.0, offset, from, bytes.len() as u32) })
    }

    #[inline(always)]
    fn set_macs(self, macs: &Macs) -> Option<()> {
        self.write(0, macs)
    }

    #[inline(always)]
    fn patch_checksum(
        self,
        offset: u32,
        old: u16,
        change: &Change,
        protocol: Protocol,
    ) -> Option<()> {
        self.write(
            offset,
            &super::rewrite::patched(old, change.pseudo_header.and(change.ports), protocol),
        )
    }
}
