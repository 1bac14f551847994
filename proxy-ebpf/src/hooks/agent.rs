//! Programs that are never attached: the agent runs them, for what only a program can do.

use core::mem::{MaybeUninit, offset_of};

use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use proxy_common::{Adoption, Family, Tuple, V4, V6};

use crate::flow;
use crate::maps::Maps;
use crate::packet::{Bytes, Skb};

#[classifier]
fn start_sweepers(_: TcContext) -> i32 {
    (flow::start_sweeper::<V4>() && flow::start_sweeper::<V6>()).into()
}

/// Its input is an [`Adoption`].
#[classifier]
fn adopt_flow(context: TcContext) -> i32 {
    let input = Skb::new(&context);
    let adopted = match input.read::<u8>(offset_of!(Adoption<V4>, family) as u32) {
        Some(family) if family == Family::V4 as u8 => adopt::<V4>(input),
        Some(_) => adopt::<V6>(input),
        None => None,
    };
    adopted.is_some().into()
}

#[inline(always)]
fn adopt<A: Maps>(input: Skb) -> Option<()> {
    let mut key = MaybeUninit::<Tuple<A>>::uninit();
    let (offset, len) = (offset_of!(Adoption<A>, key), size_of::<Tuple<A>>());
    // SAFETY: the copy fills the key, which the agent wrote from a valid one.
    let key = unsafe {
        input.copy_out(offset as u32, key.as_mut_ptr().cast(), len as u32)?;
        key.assume_init_ref()
    };
    flow::adopt(key)
}
