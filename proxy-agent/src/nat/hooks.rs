//! Where among the node's `nat` chains our DNAT is done.
//!
//! It comes just ahead of iptables' `nat`, as kube-proxy's rule is at its top. It comes just behind while others have
//! rules above [that place](crate::rules::services). It does so too with no agent, since a kube-proxy may be back,
//! unless TC, which looks out for one, has picked.

use libc::{NF_ACCEPT, NF_IP_PRI_NAT_DST};
use netlink_packet_netfilter::nftables::InetHookNumber::{self, LocalOut, PreRouting};
use proxy_common::Family;
use proxy_common::metadata::tag;

use super::layout::{Chain, Layout};
use super::lease;
use super::settings::Settings;
use crate::host::kernel::families;
use crate::netfilter::expression::*;
use crate::netfilter::nftables::Base;

/// A hook, and the names of its chains.
pub struct Hook {
    pub number: InetHookNumber,
    name: &'static str,
    /// Looks for the packet's frontend, and translates. With this empty, no connection is translated.
    pub search: &'static str,
    /// Looks for it too, but only marks the connection.
    pub search_ahead: &'static str,
}

pub const PREROUTING: Hook = Hook {
    number: PreRouting,
    name: "prerouting",
    search: "arriving",
    search_ahead: "arriving-ahead",
};
pub const OUTPUT: Hook = Hook {
    number: LocalOut,
    name: "output",
    search: "sent",
    search_ahead: "sent-ahead",
};
pub const BOTH: [Hook; 2] = [PREROUTING, OUTPUT];

impl Hook {
    /// Whether iptables has rules that come ahead of the DNAT.
    pub fn waits(&self, family: Family, settings: Settings) -> bool {
        (settings.rules_ahead.iter()).any(|it| (it.hook, it.family) == (self.number, family))
    }

    /// `is_cluster_ip` is a test of the packet's frontend.
    pub fn add_to(
        &self,
        layout: &mut Layout,
        settings: Settings,
        is_cluster_ip: impl Fn(Family) -> Steps,
    ) {
        let waiting = Vec::from_iter(families().filter(|&family| self.waits(family, settings)));
        let mark = settings.options.masquerade_mark;
        let [early, late, after] =
            ["early", "late", "after"].map(|when| format!("{}-{when}", self.name));

        let early = layout.base_chain(&early, Base::nat(self.number, NF_IP_PRI_NAT_DST - 1));
        for &family in &waiting {
            early.rule(
                "iptables has rules ahead",
                [is_family(family), go_to(self.search_ahead)],
            );
        }
        self.take_own(early, Steps::new());

        let accept = || vec![decide(NF_ACCEPT)];
        let late = layout.base_chain(&late, Base::nat(self.number, NF_IP_PRI_NAT_DST + 1));
        for &family in &waiting {
            late.rule(
                "a rule ahead has ended the walk",
                [is_family(family), has_connection_mark(mark), accept()],
            );
            self.take_own(late, is_family(family));
        }
        // IPVS comes after all of `nat`. Its kube-proxy binds ClusterIPs, and marks the other frontends.
        late.rule("an agent runs", [lease::is_held(), accept()])
            .rule("marked for IPVS", [has_mark(mark), accept()]);
        // An address that is left from a takeover may have no service behind it.
        for family in families().filter(|_| !settings.has_ipvs_device) {
            late.rule(
                "bound for IPVS",
                [is_cluster_ip(family), is_local(), accept()],
            );
        }
        late.rule("nobody else has taken it", [go_to(self.search)]);

        // No `nat` chain follows another's DNAT.
        for &family in &waiting {
            layout
                .base_chain(&after, Base::filter(self.number, NF_IP_PRI_NAT_DST + 1))
                .rule(
                    "leave no trace",
                    [
                        is_family(family),
                        is_first_packet(),
                        has_connection_mark(mark),
                        set_connection_mark(mark, false),
                    ],
                );
        }
        if waiting.is_empty() {
            layout.unwanted.extend([after, self.search_ahead.into()]);
        }
    }

    /// What is ours to translate, whether a kube-proxy is back or not.
    fn take_own(&self, chain: &mut Chain, only: Steps) {
        if self.number == PreRouting {
            chain.rule(
                "picked",
                [
                    only.clone(),
                    has_tag(tag::KIND, tag::PICKED),
                    go_to(self.search),
                ],
            );
        }
        chain.rule(
            "an agent runs",
            [only, lease::is_held(), go_to(self.search)],
        );
    }
}
