//! Our jump in iptables' `nat`, where kube-proxy has the one to `KUBE-SERVICES`.
//!
//! Netfilter's DNAT is done in nftables, ahead of that whole table. While a rule stands above the jump, it is done
//! behind the table instead, and a bit of the connection's mark says that the packet is on its way there. The chain
//! here clears the bit, and takes the packet past the rules below. If the bit is still set afterwards, a rule above has
//! ended the walk, and kube-proxy would not have translated the packet.

use netlink_packet_netfilter::nftables::InetHookNumber::{LocalOut, PreRouting};

use crate::netfilter::iptables::{Backend, Chain};
use crate::netfilter::xt::{Extension, Rule, Target};

pub const SERVICES: Chain = Chain {
    table: "nat",
    name: "EBPF-PROXY-SERVICES",
    from: &[PreRouting, LocalOut],
};

/// A packet passes both back ends, and neither must answer for the other.
pub fn bit_for(backend: Backend) -> u32 {
    if backend.is_legacy { 1 << 30 } else { 1 << 31 }
}

pub(super) fn rules(backend: Backend) -> Vec<Rule> {
    let bit = bit_for(backend);
    let clear = Target::Extension(Extension::clear_connection_mark(bit));
    vec![
        Rule::new(
            "for no Service",
            Some(Extension::lacks_connection_mark(bit)),
            Target::Return,
        ),
        Rule::new("it has got this far", None, clear),
        Rule::new("on to our DNAT", None, Target::Accept),
    ]
}
