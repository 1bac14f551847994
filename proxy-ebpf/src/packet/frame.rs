//! A packet as XDP holds it. Headers that lie too far in are left to TC.

use core::ffi::c_void;

use aya_ebpf::bindings::xdp_md;
use aya_ebpf::programs::XdpContext;
use aya_ebpf::{EbpfContext, helpers};

use super::context::{Bytes, Change, Context, field, patched};
use super::window::Window;

#[derive(Clone, Copy)]
pub struct Frame(pub *mut xdp_md);

impl Frame {
    #[inline(always)]
    pub fn new(context: &XdpContext) -> Self {
        Self(context.as_ptr().cast())
    }
}

impl Bytes for Frame {
    const IS_DIRECT: bool = true;

    #[inline(always)]
    fn window(self) -> Window {
        Window(field!(self, data) as usize, field!(self, data_end) as usize)
    }

    /// Only a jumbo frame lies in several buffers.
    #[inline(always)]
    fn reaches(self, end: u32) -> bool {
        // SAFETY: the helper only reads the context.
        end <= self.window().len()
            || u64::from(end) <= unsafe { helpers::bpf_xdp_get_buff_len(self.0) }
    }

    #[inline(always)]
    fn patch_checksum(self, offset: u32, old: u16, change: &Change) -> Option<()> {
        self.write(
            offset,
            &patched(old, change.pseudo_header.and(change.ports), change.protocol),
        )
    }
}

impl Context for Frame {
    #[inline(always)]
    fn raw(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn device(self) -> u32 {
        field!(self, ingress_ifindex)
    }
}
