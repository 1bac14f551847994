//! The stages that only some packets need, each as a [global function](crate::global) of the packet.

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{NatEntry, Tuple, V4, V6};

use crate::flow::{self, Opening, Tracking};
use crate::nat::{NEXT, fast_path, fragment, probe, retry, translate};
use crate::packet::{Headers, Ip, Packet, Skb};

pub trait Stages: Ip {
    /// For a packet that cannot be read in place. Fails for one that is none of our business.
    fn read(skb: Skb, headers: &mut Headers<Self>) -> bool;

    fn inherit(key: &Tuple<Self>) -> bool;

    /// Returns [`NEXT`] for a packet that is to take the stack.
    fn take_fast_path(packet: &Packet<Skb, Self>, entry: &mut NatEntry<Self>) -> i32;

    fn learn(probe: &Packet<Skb, Self>) -> bool;

    fn track(packet: &Packet<Skb, Self>, entry: &mut NatEntry<Self>) -> Tracking;

    /// Returns [`NEXT`] unless the packet has become a SYN.
    fn handle_failure(packet: &Packet<Skb, Self>) -> i32;

    fn open(packet: &Packet<Skb, Self>) -> Opening;

    /// For a packet that needs more than a rewrite in place. Returns the verdict.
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
    ($name:literal, $family:ident) => {
        impl Stages for $family {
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
            fn inherit(key: &Tuple<Self>) -> bool {
                #[unsafe(export_name = concat!($name, "_inherit"))]
                #[inline(never)]
                extern "C" fn inherit(key: *const Tuple<$family>) -> bool {
                    flow::inherit_by_entry(&{ *borrow!(key.as_ref() else false) })
                }
                inherit(key)
            }

            #[inline(always)]
            fn take_fast_path(packet: &Packet<Skb, Self>, entry: &mut NatEntry<Self>) -> i32 {
                #[unsafe(export_name = concat!($name, "_fast_path"))]
                #[inline(never)]
                extern "C" fn take(raw: *mut __sk_buff, headers: *const Headers<$family>, entry: *mut NatEntry<$family>) -> i32 {
                    let packet = Packet { context: Skb(raw), headers: borrow!(headers.as_ref() else NEXT) };
                    fast_path::in_tc(&packet, borrow!(entry.as_mut() else NEXT))
                }
                take(packet.context.0, packet.headers, entry)
            }

            #[inline(always)]
            fn learn(packet: &Packet<Skb, Self>) -> bool {
                #[unsafe(export_name = concat!($name, "_learn"))]
                #[inline(never)]
                extern "C" fn learn(raw: *mut __sk_buff, headers: *const Headers<$family>) -> bool {
                    let headers = borrow!(headers.as_ref() else false);
                    probe::learn(&Packet { context: Skb(raw), headers }).is_some()
                }
                learn(packet.context.0, packet.headers)
            }

            #[inline(always)]
            fn track(packet: &Packet<Skb, Self>, entry: &mut NatEntry<Self>) -> Tracking {
                #[unsafe(export_name = concat!($name, "_track"))]
                #[inline(never)]
                extern "C" fn track(raw: *mut __sk_buff, headers: *const Headers<$family>, entry: *mut NatEntry<$family>) -> Tracking {
                    let packet = Packet { context: Skb(raw), headers: borrow!(headers.as_ref() else Tracking::Over) };
                    flow::track(&packet, borrow!(entry.as_mut() else Tracking::Over))
                }
                track(packet.context.0, packet.headers, entry)
            }

            #[inline(always)]
            fn handle_failure(packet: &Packet<Skb, Self>) -> i32 {
                #[unsafe(export_name = concat!($name, "_handle_failure"))]
                #[inline(never)]
                extern "C" fn handle(raw: *mut __sk_buff, headers: *const Headers<$family>) -> i32 {
                    retry::handle(&Packet { context: Skb(raw), headers: borrow!(headers.as_ref() else NEXT) })
                }
                handle(packet.context.0, packet.headers)
            }

            #[inline(always)]
            fn open(packet: &Packet<Skb, Self>) -> Opening {
                #[unsafe(export_name = concat!($name, "_open"))]
                #[inline(never)]
                extern "C" fn open(raw: *mut __sk_buff, headers: *const Headers<$family>) -> Opening {
                    let headers = borrow!(headers.as_ref() else Opening::NotOurs);
                    flow::open(&Packet { context: Skb(raw), headers })
                }
                open(packet.context.0, packet.headers)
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

stages!("tc_v4", V4);
stages!("tc_v6", V6);
