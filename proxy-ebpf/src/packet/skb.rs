//! A packet as TC holds it.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use aya_ebpf::bindings::{
    __sk_buff, BPF_F_INGRESS, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM,
    bpf_sock,
};
use aya_ebpf::programs::TcContext;
use aya_ebpf::{EbpfContext, helpers};
use proxy_common::checksum::Sum;
use proxy_common::metadata::{mark, tag, tc_index};
use proxy_common::{Macs, Protocol, Side, Stored};

use super::context::{Bytes, Change, Context, ETHERNET_LEN, field};
use super::window::{Plain, Window};
use crate::global::Reference;

#[inline(always)]
fn succeeded(result: i64) -> Option<()> {
    (result == 0).then_some(())
}

const PACKET_HOST: u32 = 0;

#[derive(Clone, Copy)]
pub struct Skb(pub *mut __sk_buff);

impl Reference for Skb {
    type Target = __sk_buff;

    #[inline(always)]
    fn into_raw(self) -> *mut __sk_buff {
        self.0
    }

    /// The verifier knows that a context is never null.
    #[inline(always)]
    unsafe fn from_raw(raw: *mut __sk_buff) -> Option<Self> {
        Some(Self(raw))
    }
}

/// What only the attached program knows.
#[derive(Clone, Copy)]
pub struct Attachment {
    pub side: Side,
    pub link_len: u32,
    pub device: u32,
    /// It has come in by this device and passed its other programs, and we have it back on its egress.
    pub is_bounced: bool,
    /// It is on the tunnel's device, and `device` is the one that leads to its client.
    pub is_from_tunnel: bool,
}

impl Attachment {
    #[inline(always)]
    pub fn new(skb: Skb, side: Side, link_len: u32) -> Self {
        Self {
            side,
            link_len,
            device: skb.device(),
            is_bounced: false,
            is_from_tunnel: false,
        }
    }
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

    /// That of the kernel's `sk_buff`, which no other packet has meanwhile.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0.addr() as u64
    }

    #[inline(always)]
    pub fn has_vlan_tag(self) -> bool {
        field!(self, vlan_present) != 0
    }

    /// A tag with VLAN 0 carries only a priority.
    #[inline(always)]
    pub fn is_in_vlan(self) -> bool {
        self.has_vlan_tag() && field!(self, vlan_tci) & 0xfff != 0
    }

    #[inline(always)]
    pub fn tc_index(self) -> u32 {
        field!(self, tc_index)
    }

    #[inline(always)]
    pub fn set_tc_index(self, value: u32) {
        // SAFETY: the context is valid while the program runs, and TC may write this field.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(value) }
    }

    /// The firewall mark.
    #[inline(always)]
    pub fn mark(self) -> u32 {
        field!(self, mark)
    }

    #[inline(always)]
    pub fn set_mark(self, mark: u32) {
        // SAFETY: the context is valid while the program runs, and TC may write this field.
        unsafe { (&raw mut (*self.0).mark).write_volatile(mark) }
    }

    #[inline(always)]
    pub fn is_sample(self) -> bool {
        self.tc_index() & !tc_index::CPU == tc_index::SAMPLE
    }

    #[inline(always)]
    pub fn is_translated(self) -> bool {
        matches!(self.priority() & tag::KIND, tag::TRANSLATED | tag::PICKED)
    }

    #[inline(always)]
    pub fn priority(self) -> u32 {
        field!(self, priority)
    }

    #[inline(always)]
    pub fn set_priority(self, priority: u32) {
        // SAFETY: the context is valid while the program runs, and TC may write this field.
        unsafe { (&raw mut (*self.0).priority).write_volatile(priority) }
    }

    #[inline(always)]
    pub fn arrival_device(self) -> u32 {
        field!(self, ingress_ifindex)
    }

    /// As [`Self::set_attachment`] left it before the tail call.
    #[inline(always)]
    pub fn attachment(self) -> Attachment {
        // SAFETY: the context is valid while the program runs.
        let (device, word) = unsafe {
            (
                (&raw const (*self.0).cb[3]).read_volatile(),
                (&raw const (*self.0).cb[4]).read_volatile(),
            )
        };
        Attachment {
            device,
            side: if word & 1 == 0 {
                Side::Ingress
            } else {
                Side::Egress
            },
            link_len: word >> 8 & 0xff,
            is_bounced: word & 2 != 0,
            is_from_tunnel: word & 4 != 0,
        }
    }

    #[inline(always)]
    pub fn set_attachment(self, at: Attachment) {
        let word = at.link_len << 8
            | u32::from(at.is_from_tunnel) << 2
            | u32::from(at.is_bounced) << 1
            | at.side as u32;
        // SAFETY: the context is valid while the program runs, and TC may write this field.
        unsafe {
            (&raw mut (*self.0).cb[3]).write_volatile(at.device);
            (&raw mut (*self.0).cb[4]).write_volatile(word);
        }
    }

    /// Sets a [`tag`] of any kind but [`tag::PICKED`].
    #[inline(always)]
    pub fn set_tag(self, tag: u32) {
        self.set_priority(tag | self.priority() & tag::OWN_PRIORITY);
    }

    /// Readies the packet for a redirect to an ingress, which would clear its priority. `proof` is a [`mark`].
    #[inline(always)]
    pub fn seal(self, proof: u32) {
        // SAFETY: the context is valid while the program runs, and TC may write this field.
        unsafe {
            (&raw mut (*self.0).cb[1]).write_volatile(self.mark());
            (&raw mut (*self.0).cb[2]).write_volatile(self.priority());
        }
        self.set_mark(proof);
    }

    /// Undoes [`Self::seal`].
    #[inline(always)]
    pub fn unseal(self) {
        // SAFETY: the context is valid while the program runs.
        unsafe {
            self.set_mark((&raw const (*self.0).cb[1]).read_volatile());
            self.set_priority((&raw const (*self.0).cb[2]).read_volatile());
        }
    }

    /// For a verdict that ends the chain, after which the kernel takes `tc_index` from the class.
    #[inline(always)]
    pub fn keep_tc_index(self) {
        // SAFETY: the context is valid while the program runs, and TC may write this field.
        unsafe { (&raw mut (*self.0).tc_classid).write_volatile(self.tc_index()) }
    }

    /// For a clone with [`tc_index::REPLAY`].
    #[inline(always)]
    pub fn held_position(self) -> u32 {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*self.0).cb[0]).read_volatile() }
    }

    #[inline(always)]
    pub fn set_held_position(self, position: u32) {
        // SAFETY: the context is valid while the program runs, and TC may write this field.
        unsafe { (&raw mut (*self.0).cb[0]).write_volatile(position) }
    }

    /// Sends a copy out by a device, with this [`tc_index`].
    #[inline(always)]
    pub fn send_clone(self, device: u32, index: u32) -> Option<()> {
        self.clone_to(device, index, 0)
    }

    /// Sends a copy in by a device, with this [`tc_index`].
    #[inline(always)]
    pub fn inject_clone(self, device: u32, index: u32) -> Option<()> {
        self.seal(mark::INJECTED);
        let sent = self.clone_to(device, index, BPF_F_INGRESS);
        self.unseal();
        sent
    }

    /// For a packet that our `netdev` chain has brought to its device's egress: sends a copy the same way.
    #[inline(always)]
    pub fn bounce_clone(self, index: u32) -> Option<()> {
        let priority = self.priority();
        self.set_tag(tag::BOUNCE);
        let sent = self.send_clone(self.device(), index);
        self.set_priority(priority);
        sent
    }

    /// Whether a frame has this Ethernet address at `offset`.
    #[inline(always)]
    pub fn has_mac(self, offset: u32, mac: [u8; 6]) -> bool {
        let word = |[a, b, c, d, e, f]: [u8; 6]| u64::from_ne_bytes([a, b, c, d, e, f, 0, 0]);
        self.read(offset).map(word) == Some(word(mac))
    }

    /// Whether the device has taken the frame for the node's own.
    #[inline(always)]
    pub fn is_for_host(self) -> bool {
        field!(self, pkt_type) == PACKET_HOST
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
        // SAFETY: no pointer into the packet is held.
        succeeded(unsafe { helpers::bpf_skb_change_tail(self.0, len, 0) })
    }

    /// Takes out the bytes with which the IP header starts.
    #[inline(always)]
    pub fn cut_after_link_header(self, len: u32) -> Option<()> {
        const AFTER_LINK_HEADER: u32 = 1;
        // SAFETY: no pointer into the packet is held.
        succeeded(unsafe {
            helpers::bpf_skb_adjust_room(self.0, -(len as i32), AFTER_LINK_HEADER, 0)
        })
    }

    /// Inserts zeros after the fixed part of the IP header.
    #[inline(always)]
    pub fn insert_after_ip_header(self, len: u32) -> Option<()> {
        const AFTER_IP_HEADER: u32 = 0;
        // SAFETY: no pointer into the packet is held.
        succeeded(unsafe { helpers::bpf_skb_adjust_room(self.0, len as i32, AFTER_IP_HEADER, 0) })
    }

    /// Gives a packet from a device with no link header the one that a redirect expects.
    #[inline(always)]
    pub fn add_ethernet(self) -> Option<()> {
        let ether_type = self.ether_type().to_be();
        // SAFETY: no pointer into the packet is held.
        succeeded(unsafe { helpers::bpf_skb_change_head(self.0, ETHERNET_LEN, 0) })?;
        self.store(size_of::<Macs>() as u32, ether_type.as_bytes(), 0)
    }

    #[inline(always)]
    pub fn socket(self) -> Option<*mut bpf_sock> {
        // SAFETY: the context is valid while the program runs, and the union has one pointer.
        let socket = unsafe { (&raw const (*self.0).__bindgen_anon_2.sk).read_volatile() };
        (!socket.is_null()).then_some(socket)
    }

    #[inline(always)]
    fn clone_to(self, device: u32, index: u32, flags: u32) -> Option<()> {
        let own = self.tc_index();
        self.set_tc_index(index);
        // SAFETY: no pointer into the packet is held.
        let result = unsafe { helpers::bpf_clone_redirect(self.0, device, flags.into()) };
        self.set_tc_index(own);
        (result >= 0).then_some(())
    }

    /// The payload of each segment, if the packet is to be cut into several; otherwise zero.
    #[inline(always)]
    pub fn gso_size(self) -> u32 {
        field!(self, gso_size)
    }

    /// # Safety
    ///
    /// `to` must be valid for `len` bytes.
    #[inline(always)]
    pub unsafe fn copy_out(self, offset: u32, to: *mut u8, len: u32) -> Option<()> {
        // SAFETY: the caller answers for `to`, and the helper checks the packet's bounds.
        succeeded(unsafe { helpers::bpf_skb_load_bytes(self.raw(), offset, to.cast(), len) })
    }

    /// Keeps the sum that a NIC may have taken of the whole packet in step.
    #[inline(always)]
    pub fn write_bytes(self, offset: u32, bytes: &[u8]) -> Option<()> {
        self.store(offset, bytes, BPF_F_RECOMPUTE_CSUM)
    }

    #[inline(always)]
    pub fn set_macs(self, macs: &Macs) -> Option<()> {
        self.store(0, macs.as_bytes(), 0)
    }

    #[inline(always)]
    fn add_to_checksum(
        self,
        offset: u32,
        change: Sum,
        protocol: Protocol,
        flags: u32,
    ) -> Option<()> {
        let flags = flags
            | if protocol == Protocol::Udp {
                BPF_F_MARK_MANGLED_0
            } else {
                0
            };
        // SAFETY: the helper checks the offset, and no pointer into the packet is held.
        succeeded(unsafe {
            helpers::bpf_l4_csum_replace(self.0, offset, 0, change.to_u32().into(), flags.into())
        })
    }

    #[inline(always)]
    pub fn take_from_packet_sum(self, change: Sum) {
        // SAFETY: the helper only adds to a field, and only if the packet has such a sum.
        unsafe { helpers::bpf_csum_update(self.0, !change.to_u32()) };
    }

    #[inline(always)]
    fn store(self, offset: u32, bytes: &[u8], flags: u32) -> Option<()> {
        let (from, len) = (bytes.as_ptr().cast(), bytes.len() as u32);
        // SAFETY: the pointer and the length are a slice's.
        succeeded(unsafe { helpers::bpf_skb_store_bytes(self.0, offset, from, len, flags.into()) })
    }
}

impl Bytes for Skb {
    const IS_DIRECT: bool = false;

    #[inline(always)]
    fn reaches(self, end: u32) -> bool {
        end <= field!(self, len)
    }

    #[inline(always)]
    fn oversize(self, ip_start: u32) -> Option<u32> {
        let len = field!(self, len);
        (len - ip_start > u32::from(u16::MAX) && self.gso_size() != 0).then_some(len)
    }

    #[inline(always)]
    fn window(self) -> Window {
        Window(field!(self, data) as usize, field!(self, data_end) as usize)
    }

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

    /// Only the kernel knows whether the field is final or left for a NIC to finish.
    #[inline(always)]
    fn patch_checksum(self, offset: u32, _old: u16, change: &Change) -> Option<()> {
        self.add_to_checksum(
            offset,
            change.pseudo_header,
            change.protocol,
            BPF_F_PSEUDO_HDR,
        )?;
        self.add_to_checksum(offset, change.ports, change.protocol, 0)?;
        // That leaves the whole packet's sum alone, but `write_bytes` did not.
        self.take_from_packet_sum(change.ports);
        Some(())
    }
}

impl Context for Skb {
    #[inline(always)]
    fn raw(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn device(self) -> u32 {
        field!(self, ifindex)
    }
}

/// The quick way to an [`Skb`]'s headers. A rewrite through it must end in one of the two calls for checksums.
#[derive(Clone, Copy)]
pub struct InPlace(pub Skb);

impl Bytes for InPlace {
    const IS_DIRECT: bool = true;

    #[inline(always)]
    fn reaches(self, end: u32) -> bool {
        self.0.reaches(end)
    }

    #[inline(always)]
    fn oversize(self, ip_start: u32) -> Option<u32> {
        self.0.oversize(ip_start)
    }

    #[inline(always)]
    fn window(self) -> Window {
        self.0.window()
    }

    /// With no checksum to make up for the change, the sum that a NIC has taken must follow it.
    #[inline(always)]
    fn go_without_checksum(self, change: &Change) {
        let addresses = if change.has_ip_checksum {
            Sum::default()
        } else {
            change.pseudo_header
        };
        // SAFETY: the helper only adds to a field, and only if the packet has such a sum.
        unsafe { helpers::bpf_csum_update(self.0.0, addresses.and(change.ports).to_u32()) };
    }

    /// Writes what an unfinished checksum needs. The kernel then corrects a final one, and leaves
    /// an unfinished one alone: one call, where [`Skb`] makes two.
    #[inline(always)]
    fn patch_checksum(self, offset: u32, old: u16, change: &Change) -> Option<()> {
        let pseudo_header = change.pseudo_header;
        self.write(offset, &pseudo_header.plus(old.into()).to_u16())?;
        self.0.add_to_checksum(
            offset,
            pseudo_header.and(pseudo_header).and(change.ports),
            change.protocol,
            0,
        )?;
        // In IPv4 two checksums make up for the addresses, which is one too many.
        if change.has_ip_checksum {
            self.0.take_from_packet_sum(pseudo_header);
        }
        Some(())
    }
}
