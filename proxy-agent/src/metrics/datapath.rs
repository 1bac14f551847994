//! The counters that the eBPF programs keep.

use std::fmt;
use std::path::PathBuf;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use proxy_common::{Counter, Family};
use tracing::warn;

use super::{labelled, single};
use crate::bpf::state::read_counters;

const PLAIN: [(Counter, &str, &str); 7] = [
    (
        Counter::Retries,
        "ebpf_proxy_retries",
        "Connections whose SYN went on to another backend",
    ),
    (
        Counter::Ejections,
        "ebpf_proxy_ejections",
        "Times that a backend was ejected, for one client or for all",
    ),
    (
        Counter::TunnelPackets,
        "ebpf_proxy_tunnel_packets",
        "Packets sent into the tunnel between nodes",
    ),
    (
        Counter::TunnelFallbacks,
        "ebpf_proxy_tunnel_fallbacks",
        "Flows that use nat, though their Service asks for tunnel or direct",
    ),
    (Counter::FlowsOpened, "ebpf_proxy_flows_opened", "New flows"),
    (
        Counter::FlowsEvicted,
        "ebpf_proxy_flows_evicted",
        "Flows that gave way to new ones in a full table",
    ),
    (
        Counter::LoopbackFallbacks,
        "ebpf_proxy_loopback_fallbacks",
        "Connections for ::1 that went to 127.0.0.1",
    ),
];

#[derive(Debug)]
pub struct Datapath {
    pub pin_path: PathBuf,
    pub max_flows: u32,
}

impl Collector for Datapath {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let counters = match read_counters(&self.pin_path) {
            Ok(counters) => counters,
            // The agent's own metrics matter most when this happens.
            Err(error) => {
                warn!("a scrape lacks the datapath's counters: {error:#}");
                return Ok(());
            }
        };
        let encoder = &mut encoder;
        let count = |counter| ConstCounter::new(counters.get(counter));
        let hooks = Counter::HOOKS.map(|(counter, hook)| (hook, count(counter)));
        labelled(
            encoder,
            "ebpf_proxy_packets",
            "Packets translated; for the socket hook, connections",
            "hook",
            hooks,
        )?;
        let drops = counters
            .drops()
            .map(|(reason, total)| (reason, ConstCounter::new(total)));
        labelled(
            encoder,
            "ebpf_proxy_drops",
            "Packets dropped or refused",
            "reason",
            drops,
        )?;
        let fallbacks = Counter::FALLBACKS.map(|(counter, reason)| (reason, count(counter)));
        labelled(
            encoder,
            "ebpf_proxy_flow_fallbacks",
            "Packets that netfilter has translated, though no rule has moved their frontend",
            "reason",
            fallbacks,
        )?;
        let flows = [("IPv4", Family::V4), ("IPv6", Family::V6)]
            .map(|(name, family)| (name, ConstGauge::new(counters.flows(family))));
        labelled(
            encoder,
            "ebpf_proxy_flows",
            "Flows in the table",
            "family",
            flows,
        )?;
        single(
            encoder,
            "ebpf_proxy_flows_capacity",
            "Room for flows in each family",
            ConstGauge::new(self.max_flows),
        )?;
        let fast = ConstCounter::new(counters.fast_path_packets());
        single(
            encoder,
            "ebpf_proxy_fast_path_packets",
            "Packets that skipped the node's stack, in TC or XDP",
            fast,
        )?;
        PLAIN
            .into_iter()
            .try_for_each(|(counter, name, help)| single(encoder, name, help, count(counter)))
    }
}
