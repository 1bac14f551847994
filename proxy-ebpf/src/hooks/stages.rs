//! The stages that only some packets need, each as a global BPF function.
//!
//! The verifier follows every path through an ordinary function again for each way of reaching it,
//! and would run out of steps. A global one it checks once, for any arguments. Such a function
//! cannot be generic, so this file names one for each stage, hook and family.
//!
//! Linux 6.1 takes no map key from behind the arguments of a global function, so a stage copies such
//! a key first, as `&{ entry.flow }` does.

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use proxy_common::{NatEntry, V4, V6};

use crate::flow::{self, Opening};
use crate::nat::{fragment, translate};
use crate::packet::{Context, Frame, Headers, Ip, Packet, Skb};

pub trait Stages<C: Context>: Ip {
    fn track(packet: &Packet<C, Self>, entry: &mut NatEntry<Self>) -> bool;

    fn open_new(packet: &Packet<C, Self>) -> Opening;

    /// The entry that translates this packet. A flow that the packet shows to be over is ended.
    #[inline(always)]
    fn find(packet: &Packet<C, Self>) -> Option<&'static mut NatEntry<Self>> {
        let entry = flow::find_entry(&packet.tuple)?;
        (flow::track_in_entry(packet, entry) || Self::track(packet, entry)).then_some(entry)
    }

    #[inline(always)]
    fn open(packet: &Packet<C, Self>) -> Opening {
        if flow::may_open(packet) {
            Self::open_new(packet)
        } else {
            Opening::NotOurs
        }
    }
}

/// For the packets that TC cannot read or rewrite in place. XDP leaves those to TC.
pub trait TcStages: Stages<Skb> {
    /// Fails for a packet that is none of our business.
    fn read(skb: Skb, headers: &mut Headers<Self>) -> bool;

    /// Returns the verdict.
    fn translate(packet: &Packet<Skb, Self>, entry: &NatEntry<Self>) -> i32;
}

/// The verifier takes each pointer argument of a global function for one that may be null.
macro_rules! borrow {
    ($pointer:ident.$borrow:ident() else $otherwise:expr) => {
        // SAFETY: the only caller is the method around this function, which passes a reference.
        match unsafe { $pointer.$borrow() } {
            Some(reference) => reference,
            None => return $otherwise,
        }
    };
}

macro_rules! stages {
    ($name:literal, $context:ident($raw:ident), $family:ident) => {
        impl Stages<$context> for $family {
            #[inline(always)]
            fn track(packet: &Packet<$context, Self>, entry: &mut NatEntry<Self>) -> bool {
                #[unsafe(export_name = concat!($name, "_track"))]
                #[inline(never)]
                extern "C" fn track(raw: *mut $raw, headers: *const Headers<$family>, entry: *mut NatEntry<$family>) -> bool {
                    let packet = Packet { context: $context(raw), headers: borrow!(headers.as_ref() else false) };
                    flow::track(&packet, borrow!(entry.as_mut() else false))
                }
                track(packet.context.0, packet.headers, entry)
            }

            #[inline(always)]
            fn open_new(packet: &Packet<$context, Self>) -> Opening {
                #[unsafe(export_name = concat!($name, "_open"))]
                #[inline(never)]
                extern "C" fn open(raw: *mut $raw, headers: *const Headers<$family>) -> Opening {
                    let headers = borrow!(headers.as_ref() else Opening::NotOurs);
                    flow::open(&Packet { context: $context(raw), headers })
                }
                open(packet.context.0, packet.headers)
            }
        }
    };
}

macro_rules! tc_stages {
    ($name:literal, $family:ident) => {
        impl TcStages for $family {
            #[inline(always)]
            fn read(skb: Skb, headers: &mut Headers<Self>) -> bool {
                #[unsafe(export_name = concat!($name, "_read"))]
                #[inline(never)]
                extern "C" fn read(raw: *mut __sk_buff, headers: *mut Headers<$family>) -> bool {
                    fragment::read_headers(Skb(raw), borrow!(headers.as_mut() else false))
                }
                read(skb.0, headers)
            }

            #[inline(always)]
            fn translate(packet: &Packet<Skb, Self>, entry: &NatEntry<Self>) -> i32 {
                #[unsafe(export_name = concat!($name, "_translate"))]
                #[inline(never)]
                extern "C" fn translate(raw: *mut __sk_buff, headers: *const Headers<$family>, entry: *const NatEntry<$family>) -> i32 {
                    let packet = Packet { context: Skb(raw), headers: borrow!(headers.as_ref() else 0) };
                    translate::translate(&packet, borrow!(entry.as_ref() else 0))
                }
                translate(packet.context.0, packet.headers, entry)
            }
        }
    };
}

stages!("tc_v4", Skb(__sk_buff), V4);
stages!("tc_v6", Skb(__sk_buff), V6);
stages!("xdp_v4", Frame(xdp_md), V4);
stages!("xdp_v6", Frame(xdp_md), V6);
tc_stages!("tc_v4", V4);
tc_stages!("tc_v6", V6);
