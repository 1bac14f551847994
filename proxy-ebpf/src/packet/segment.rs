//! Keeping a SYN's header, clamping its MSS, and writing a TCP segment with no data in a packet's place.

use proxy_common::checksum::Sum;
use proxy_common::failover::Syn;
use proxy_common::{Protocol, Tuple};

use super::context::{Bytes, Change};
use super::family::Ip;
use super::headers::Packet;
use super::ip::{HOP_LIMIT, write_ip_header_like};
use super::skb::{InPlace, Skb};
use crate::kernel;
use crate::spill::{self, add_up};

/// The ports and both numbers, which come before [`Syn::tcp`].
const FIRST_WORDS_LEN: u32 = 12;
const LONGEST_HEADER: u32 = 60;

impl<A: Ip> Packet<'_, Skb, A> {
    #[inline(never)]
    pub fn save_syn(&self, syn: &mut Syn) -> bool {
        kernel::store(&mut syn.sequence, self.sequence);
        spill::clear(&mut syn.tcp);
        (syn.hop_limit, syn.mark) = (self.ip.hop_limit.into(), self.context.mark());
        syn.ip = InPlace(self.context).read(self.ip.start).unwrap_or(0);

        // One unsigned comparison, on the register that is used, is all that Linux 6.1's verifier follows.
        let last = core::hint::black_box(
            (self.transport_len as usize).wrapping_sub(FIRST_WORDS_LEN as usize + 1),
        );
        let (offset, to) = (
            self.ip.transport + FIRST_WORDS_LEN,
            syn.tcp.as_mut_ptr().cast(),
        );
        // SAFETY: no more is copied than `tcp` holds.
        last < size_of_val(&syn.tcp)
            && unsafe { self.context.copy_out(offset, to, last as u32 + 1) }.is_some()
    }
}

impl<A: Ip> Packet<'_, Skb, A> {
    /// Lowers the MSS of a SYN so that the other end's segments fit `mtu`. Returns whether it had to.
    #[inline(never)]
    pub fn clamp_mss(&self, mtu: u16) -> bool {
        const END: u8 = 0;
        const NOTHING: u8 = 1;
        const MSS: u8 = 2;
        /// Every stack puts it first, or nearly.
        const OPTIONS_LOOKED_AT: u32 = 8;
        let (skb, tcp) = (self.context, self.ip.transport);
        let most = mtu.saturating_sub(A::HEADER_LEN as u16 + 20);
        let mut offset = 20;
        let mut clamp = || {
            for _ in 0..OPTIONS_LOOKED_AT {
                (offset + 4 <= self.transport_len).then_some(())?;
                let [kind, len, old @ ..] = skb.read::<[u8; 4]>(tcp + offset)?;
                match kind {
                    END => return None,
                    MSS => return (u16::from_be_bytes(old) > most).then_some(old),
                    NOTHING => offset += 1,
                    _ => offset += u32::from(len),
                }
            }
            None
        };
        let Some(old) = clamp() else { return false };
        // At an odd offset, the bytes count in the other halves of the sum.
        let term = |bytes| u32::from(u16::from_ne_bytes(bytes)) << (8 * (offset & 1));
        let change = Change {
            pseudo_header: Sum::default(),
            ports: Sum::default().replacing(term(old), term(most.to_be_bytes())),
            has_ip_checksum: false,
            protocol: Protocol::Tcp,
        };
        skb.write(tcp + offset + 2, &most.to_be()).is_some()
            && skb.patch_checksum(tcp + 16, 0, &change).is_some()
    }
}

impl Skb {
    /// Makes the packet, whose IP header is at `start`, a segment like `model`. Any checksum that
    /// was left for a device to finish starts before `transport` + 8.
    #[inline(always)]
    pub fn become_segment<A: Ip>(
        self,
        [start, transport]: [u32; 2],
        tuple: &Tuple<A>,
        model: &Syn,
    ) -> Option<()> {
        let (cut, tcp) = (transport + 8, start + A::HEADER_LEN);
        // The kernel forgets such a checksum only when the place of its start is cut off.
        self.resize(cut + tcp + LONGEST_HEADER)?;
        self.cut_after_link_header(cut)?;
        let len = (u32::from_be(model.tcp[0]) >> 28) * 4;
        let like = (model.ip, model.hop_limit as u8);
        write_ip_header_like(
            self,
            start,
            tuple.addresses(),
            Protocol::Tcp as u8,
            len,
            like,
        )?;
        let ports = u32::from(tuple.source_port) << 16 | u32::from(tuple.destination_port);
        let first = [ports.to_be(), model.sequence.to_be(), 0];
        self.write(tcp, &first)?;
        self.write(tcp + FIRST_WORDS_LEN, &model.tcp)?;
        let mut sum = Sum::of(&first).replacing(model.tcp[1], 0);
        for &word in &model.tcp {
            sum = add_up(sum.plus(word));
        }
        let sum = sum.and(Sum::pseudo_header(
            &tuple.source,
            &tuple.destination,
            Protocol::Tcp as u8,
            len,
        ));
        self.write(tcp + 16, &[!sum.to_u16(), 0])?;
        self.resize(tcp + len)
    }
}

#[derive(Clone, Copy)]
pub enum Flag {
    Reset = 0x04,
    Ack = 0x10,
}

/// Makes `model` that of a segment with this flag alone, and no options.
#[inline(always)]
pub fn model_bare(model: &mut Syn, flag: Flag, sequence: u32) {
    spill::clear(model);
    let word = 5 << 28 | (flag as u32) << 16;
    model.tcp[0] = word.to_be();
    (model.sequence, model.hop_limit) = (sequence, HOP_LIMIT.into());
}
