//! Making an entry from a sample on egress, before any rewrite there.

use core::mem::MaybeUninit;
use core::ops::ControlFlow::{Break, Continue};

use aya_ebpf::bindings::bpf_xfrm_state;
use aya_ebpf::helpers;
use proxy_common::fast_path::device::{PEER, TC, TCP, XDP};
use proxy_common::fast_path::{Entry, Owner, Sample, Traffic};
use proxy_common::flow_table::Flow;
use proxy_common::{Counter, Family, Hop, Path, Protocol, State, Tuple, ticks};

use super::{cache, key, sample};
use crate::flow::{self, cell, legs};
use crate::maps::{DEVICES, FAST_PATH_CELLS, FAST_PATH_GATE, FAST_PATH_RULES, Lookup};
use crate::packet::{Bytes, Context, InPlace, Ip, Packet, Signal, Skb};
use crate::spill::copy;
use crate::{constants, kernel, report};

/// What an entry needs besides how its sample came out.
#[derive(Clone, Copy)]
struct Terms {
    /// [`Traffic::bit`]s.
    traffic: u32,
    /// In jiffies.
    lifetime: u32,
}

#[inline(never)]
pub fn learn<A: Ip>(packet: &Packet<Skb, A>) -> bool {
    let may_be_request = packet.context.is_sample();
    let Some(sample) = sample::claim(packet) else {
        return false;
    };
    let request = may_be_request.then(|| A::flows().find(&sample.entry.key.tuple));
    match (request.flatten(), legs::rare_flow_of(&packet.tuple)) {
        (Some(flow), None) => {
            let is_cached = from_request(packet, sample, flow).is_some();
            let state = &mut flow.state;
            match (state.has(State::CACHED), is_cached) {
                (false, true) => kernel::set_bits(&mut state.bits, State::CACHED),
                (true, false) => kernel::clear_bits(&mut state.bits, State::CACHED),
                _ => 0,
            };
            is_cached
        }
        (None, Some(flow)) => from_reply(packet, sample, flow).is_some(),
        // A flow may be yet to move over from an older table.
        (None, None) if constants::caches_all() && !flow::is_inheriting::<A>() => {
            from_other(packet, sample).is_some()
        }
        _ => false,
    }
}

#[inline(always)]
fn from_request<A: Ip>(
    packet: &Packet<Skb, A>,
    sample: &mut Sample<A>,
    flow: &Flow<A>,
) -> Option<()> {
    let (tuple, entry) = (&packet.tuple, &mut sample.entry);
    begin(packet, entry, cell::of(flow))?;
    let mut terms = of_flow(flow, entry, false)?;
    let is_tunnelled = constants::has_tunnel() && flow.state.has(State::TUNNELLED);
    if is_tunnelled || entry.key.is_in_tunnel {
        terms.traffic |= Traffic::Tunnel.bit(A::FAMILY);
    } else if flow.inside.protocol == Protocol::Udp {
        entry.owner = if flow.service == 0 {
            Owner::None
        } else {
            Owner::Backend
        };
    }
    let is_as_planned = if is_tunnelled {
        entry.encapsulates = true;
        entry.fits = A::nodes().find(&flow.peer)?.mtu;
        tuple.protocol == Protocol::Udp
            && tuple.destination.is(&flow.peer)
            && tuple.destination_port == constants::tunnel_port()
    } else {
        tuple.destination.is(&flow.inside.destination)
            && tuple.destination_port == flow.inside.destination_port
    };
    (is_as_planned && store(packet, sample, &terms)).then_some(())
}

#[inline(always)]
fn from_reply<A: Ip>(
    packet: &Packet<Skb, A>,
    sample: &mut Sample<A>,
    flow: &Flow<A>,
) -> Option<()> {
    let (tuple, entry) = (&packet.tuple, &mut sample.entry);
    let arrived = &entry.key.tuple;
    let is_from_backend =
        tuple.source.is(&arrived.source) && tuple.source_port == arrived.source_port;
    let leaves_here =
        constants::replies_follow_routes() || flow.client.device == packet.context.device();
    const GOES_STRAIGHT: u32 = State::DIRECT | State::TOLD;
    let skips_tunnel =
        !flow.state.has(State::FROM_TUNNEL) || flow.state.bits & GOES_STRAIGHT == GOES_STRAIGHT;
    (is_from_backend && leaves_here && skips_tunnel && flow.place == 0).then_some(())?;
    begin(packet, entry, cell::of(flow))?;
    let terms = of_flow(flow, entry, true)?;
    entry.to = flow.answer();
    entry.owner = if tuple.protocol == Protocol::Tcp {
        Owner::Reply
    } else {
        Owner::None
    };
    store(packet, sample, &terms).then_some(())
}

/// Traffic of a pod's that is for no Service.
#[inline(always)]
fn from_other<A: Ip>(packet: &Packet<Skb, A>, sample: &mut Sample<A>) -> Option<()> {
    let entry = &mut sample.entry;
    let is_pods = |device| DEVICES.find(&device).is_some_and(|it| it.is_pod_veth);
    (is_pods(entry.key.device) || is_pods(packet.context.device())).then_some(())?;
    begin(packet, entry, cell::of_tuple(&entry.key.tuple))?;
    entry.direction = (entry.key.tuple.source_port < entry.key.tuple.destination_port).into();
    let terms = match packet.tuple.protocol {
        Protocol::Tcp => Terms {
            traffic: Traffic::Tcp.bit(A::FAMILY),
            lifetime: constants::pace().report,
        },
        // Nothing tells how far its exchange has got. The first may have met rules that no other does.
        _ => Terms {
            traffic: Traffic::Udp.bit(A::FAMILY) | Traffic::UnansweredUdp.bit(A::FAMILY),
            lifetime: cache::find_older(&entry.key).map_or(0, |_| constants::pace().moment),
        },
    };
    store(packet, sample, &terms).then_some(())
}

/// The generation is read before the flow's state, so a change to that cannot be missed.
#[inline(always)]
fn begin<A: Ip>(packet: &Packet<Skb, A>, entry: &mut Entry<A>, cell: u32) -> Option<()> {
    (entry.cell, entry.generation) = (cell as u16, cell::generation(cell)?);
    copy(&mut entry.to, &packet.tuple);
    (entry.owner, entry.service, entry.encapsulates) = (Owner::None, 0, false);
    // No route is narrower than this.
    let surely_fits = if A::FAMILY == Family::V4 { 552 } else { 1280 };
    entry.fits = packet.wire_len().max(surely_fits).try_into().ok()?;
    Some(())
}

#[inline(always)]
fn of_flow<A: Ip>(flow: &Flow<A>, entry: &mut Entry<A>, is_reply: bool) -> Option<Terms> {
    /// Conntrack takes UDP for a stream at the first datagram after two seconds.
    const YOUTH: u32 = ticks(2_000_000_000) + 2;
    let (state, pace) = (flow.state, constants::pace());
    let is_leaving = state.has(State::ENDING | State::ENDED | State::RETRY | State::DRAINED);
    (flow.path == Path::Stack && !is_leaving && !state.has(State::TIMED)).then_some(())?;
    entry.slot_port = flow.slot_port();
    (entry.service, entry.owner, entry.direction) = (flow.service, Owner::Request, is_reply.into());
    let is_answered = state.has(State::REPLIED);
    let (traffic, is_settled) = match flow.inside.protocol {
        Protocol::Udp if is_reply && !is_answered => return None,
        Protocol::Udp => (
            if is_answered {
                Traffic::Udp
            } else {
                Traffic::UnansweredUdp
            },
            kernel::now().wrapping_sub(flow.opened) > YOUTH && !flow.is_dns(),
        ),
        _ => (Traffic::Tcp, true),
    };
    Some(Terms {
        traffic: traffic.bit(A::FAMILY),
        lifetime: if is_settled { pace.report } else { pace.moment },
    })
}

/// Completes the sample's entry and puts it in the cache, if any packet like it may do the same.
#[inline(never)]
fn store<A: Ip>(packet: &Packet<Skb, A>, sample: &mut Sample<A>, terms: &Terms) -> bool {
    let skb = packet.context;
    let mut store = || {
        let gate = FAST_PATH_GATE.find(&0)?;
        let is_open =
            gate.epoch == sample.entry.epoch && gate.epoch != 0 && kernel::now() < gate.until;
        (is_open && !is_excluded(sample, gate.exclusions, terms.traffic)).then_some(())?;
        (sample.entry.encapsulates || is_only_forwarded(packet, sample)).then_some(())?;
        (!skb.has_vlan_tag() && !has_ipsec(skb)).then_some(())?;

        let entry = &mut sample.entry;
        entry.hooks = hooks_between(entry.key.device, skb.device(), entry.key.tuple.protocol)?;
        entry.hops = (entry.key.hop_limit as u8).wrapping_sub(packet.ip.hop_limit);
        entry.next_hop = Hop {
            device: skb.device(),
            macs: InPlace(skb).read(0)?,
        };
        (entry.mark, entry.priority) = (skb.mark(), skb.priority());
        entry.expires = kernel::jiffies().wrapping_add(terms.lifetime);
        entry.checked = kernel::jiffies().wrapping_sub(1) as u16;
        entry.queued_to = packet
            .data_end()
            .wrapping_add((packet.signal == Signal::Accept).into());
        entry.is_queued = packet.data_end() != packet.sequence;

        let place = match cache::find_older(&entry.key) {
            Some(old) => {
                entry.is_queued |= old.is_queued;
                if cache::is_current(old, entry.epoch) && old.key.class == entry.key.class {
                    // It ends no later, so that a long packet meets the route again in time.
                    (entry.fits, entry.expires) = (entry.fits.max(old.fits), old.expires);
                }
                Some(old)
            }
            None => cache::take_place(&entry.key, entry.epoch),
        };
        let Some(place) = place else {
            report::count(match A::FAMILY {
                Family::V4 => Counter::FastPathFullV4,
                Family::V6 => Counter::FastPathFullV6,
            });
            return None;
        };
        if entry.is_queued && entry.hooks & PEER != 0 {
            let cell = FAST_PATH_CELLS.find(&entry.cell.into())?;
            cell.awaited[usize::from(entry.direction & 1)] = entry.queued_to;
        }
        copy(place, entry);
        Some(())
    };
    store().is_some()
}

/// Whether the stack has changed no more than the fast path can. A header of IPsec or of another's tunnel
/// makes it another packet.
#[inline(always)]
fn is_only_forwarded<A: Ip>(packet: &Packet<Skb, A>, sample: &Sample<A>) -> bool {
    let arrived = &sample.entry.key;
    packet.tuple.protocol == arrived.tuple.protocol
        && (packet.ip.len(), packet.sequence) == (sample.len, sample.sequence)
        && arrived.hop_limit.wrapping_sub(packet.ip.hop_limit.into()) <= 1
        && key::class(InPlace(packet.context), packet) == Some(arrived.class)
}

#[inline(always)]
fn is_excluded<A: Ip>(sample: &mut Sample<A>, exclusions: u32, traffic: u32) -> bool {
    if exclusions == 0 {
        return false;
    }
    sample.is_excluded = false;
    kernel::repeat(exclusions, |index| {
        let (before, after): (&Tuple<A>, _) = (&sample.entry.key.tuple, &sample.entry.to);
        sample.is_excluded =
            (FAST_PATH_RULES.find(&index)).is_none_or(|it| it.covers(traffic, before, after));
        if sample.is_excluded {
            Break(())
        } else {
            Continue(())
        }
    });
    sample.is_excluded
}

/// If it came in encrypted, a packet like it must not get in unencrypted.
#[inline(always)]
fn has_ipsec(skb: Skb) -> bool {
    let mut state = MaybeUninit::<bpf_xfrm_state>::uninit();
    let size = size_of_val(&state) as u32;
    // SAFETY: the helper writes at most `size` bytes.
    constants::has_xfrm()
        && unsafe { helpers::bpf_skb_get_xfrm_state(skb.0, 0, state.as_mut_ptr(), size, 0) } == 0
}

#[inline(always)]
fn hooks_between(first: u32, last: u32, protocol: Protocol) -> Option<u8> {
    let (first, last) = (
        DEVICES.find(&first)?.fast_path,
        DEVICES.find(&last)?.fast_path,
    );
    let hooks = Some(first & last & (XDP | TC)).filter(|&hooks| hooks != 0)?;
    match protocol {
        Protocol::Tcp => (first & TCP != 0).then_some(hooks | last & PEER),
        // Only an acknowledgement can tell that nothing waits in the backlog.
        _ => Some(hooks),
    }
}
