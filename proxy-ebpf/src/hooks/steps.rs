//! The steps that only some packets need, each as a [global function](crate::global).

use proxy_common::Tuple;
use proxy_common::flow_table::Flow;

use super::track::{self, Tracking};
use crate::choice::Verdict;
use crate::failover::retry;
use crate::global::global_fn;
use crate::nat::fragment;
use crate::packet::{Headers, Ip, Packet, Skb};
use crate::{flow, nat, open, tunnel};

/// For a packet that cannot be read in place. Fails for one that is none of our business.
#[inline(always)]
pub fn read<A: Ip>(context: Skb, headers: &mut Headers<A>) -> bool {
    global_fn!(read, A, fn(context: Skb, headers: &mut Headers<A>) -> bool {
        fragment::read_headers(context, headers)
    })
}

#[inline(always)]
pub fn inherit<A: Ip>(key: &Tuple<A>) -> bool {
    global_fn!(inherit, A, fn(key: &Tuple<A>) -> bool {
        flow::inherit_by_packet(key)
    })
}

/// Returns [`nat::NEXT`] if the client is to get the packet.
#[inline(always)]
pub fn handle_failure<A: Ip>(&Packet { context, headers }: &Packet<Skb, A>) -> i32 {
    global_fn!(handle_failure, A, fn(context: Skb, headers: &Headers<A>) -> i32 {
        retry::handle(&Packet { context, headers })
    })
}

#[inline(always)]
pub fn track<A: Ip>(&Packet { context, headers }: &Packet<Skb, A>, flow: &mut Flow<A>) -> Tracking {
    global_fn!(track, A, fn(context: Skb, headers: &Headers<A>, flow: &mut Flow<A>) -> Tracking {
        track::track(&Packet { context, headers }, flow)
    })
}

#[inline(always)]
pub fn open<A: Ip>(&Packet { context, headers }: &Packet<Skb, A>) -> Verdict {
    global_fn!(open, A, fn(context: Skb, headers: &Headers<A>) -> Verdict {
        let verdict = open::open(&Packet { context, headers });
        if verdict == Verdict::NotOurs && !context.attachment().is_from_tunnel {
            open::datagrams::note(headers);
        }
        verdict
    })
}

/// Returns [`nat::NEXT`] unless the packet goes to the tunnel's device.
#[inline(always)]
pub fn divert<A: Ip>(&Packet { context, headers }: &Packet<Skb, A>, flow: &Flow<A>) -> i32 {
    global_fn!(divert, A, fn(context: Skb, headers: &Headers<A>, flow: &Flow<A>) -> i32 {
        tunnel::divert::divert(&Packet { context, headers }, flow)
    })
}

/// For a packet that needs more than a rewrite in place. Returns the verdict.
#[inline(always)]
pub fn translate<A: Ip>(&Packet { context, headers }: &Packet<Skb, A>, flow: &Flow<A>) -> i32 {
    global_fn!(translate, A, fn(context: Skb, headers: &Headers<A>, flow: &Flow<A>) -> i32 {
        nat::translate::translate(&Packet { context, headers }, flow)
    })
}
