//! Programs that are never attached: the agent runs them, for what only a program can do.

use core::mem::{MaybeUninit, offset_of};

use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use proxy_common::{Family, FlowInput, Tuple, V4, V6};

use crate::failover::drain;
use crate::flow;
use crate::flow::{inherit, table};
use crate::packet::{Bytes, Ip, Skb};

#[classifier]
fn start_sweepers(_: TcContext) -> i32 {
    (flow::start_sweeper::<V4>() && flow::start_sweeper::<V6>()).into()
}

/// Declares a program whose input is a [`FlowInput`] with its family's EtherType, and that returns whether
/// the flow was there.
macro_rules! on_one_flow {
    ($(fn $name:ident($input:pat, $key:ident) $body:block)*) => {$(
        #[classifier]
        fn $name(context: TcContext) -> i32 {
            #[inline(always)]
            fn run<A: Ip>(input: Skb) -> Option<()> {
                let ($input, $key) = (input, &key_in::<A>(input)?);
                $body
            }
            let input = Skb::new(&context);
            let done = if is_v4(input) { run::<V4>(input) } else { run::<V6>(input) };
            done.is_some().into()
        }
    )*};
}

on_one_flow! {
    fn adopt_flow(_, key) {
        flow::adopt(key)
    }
    fn end_flow(_, key) {
        flow::end(inherit::find(key)?).then_some(())
    }
    fn hand_over_flow(_, key) {
        inherit::find(key).map(table::leave_to_netfilter)
    }
    fn reset_flow(input, key) {
        drain::reset_both_ends(input, key)
    }
}

#[inline(always)]
fn is_v4(input: Skb) -> bool {
    input.read(offset_of!(FlowInput<V4>, family) as u32) == Some(Family::V4 as u8)
}

#[inline(always)]
fn key_in<A: Ip>(input: Skb) -> Option<Tuple<A>> {
    let mut key = MaybeUninit::<Tuple<A>>::uninit();
    let (offset, len) = (offset_of!(FlowInput<A>, key), size_of::<Tuple<A>>());
    // SAFETY: the copy fills the key, which the agent wrote from a valid one.
    unsafe {
        input.copy_out(offset as u32, key.as_mut_ptr().cast(), len as u32)?;
        Some(key.assume_init())
    }
}
