//! The kernel's counts of the drops that a probe's own thread does not see, or that it gives no reason for.

use std::collections::BTreeMap;

use anyhow::Result;
use rtnetlink::packet_core::Emitable;
use rtnetlink::packet_route::RouteNetlinkMessage::GetQueueDiscipline;
use rtnetlink::packet_route::tc::TcHeader;

use crate::host::netlink::Netlink;
use crate::host::proc_net;
use crate::host::tunables::rp_filter_drops;

#[derive(Default)]
pub struct Counters {
    pub rp_filter: u64,
    /// By their names in `/proc/net/xfrm_stat`.
    pub ipsec: BTreeMap<String, u64>,
    /// The packets that each qdisc has dropped or holds.
    pub qdiscs: BTreeMap<Qdisc, u64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Qdisc {
    pub device: u32,
    pub kind: String,
    parent: u32,
}

impl Counters {
    pub fn read() -> Result<Self> {
        let counter = |line: &str| {
            let (name, count) = line.split_once(char::is_whitespace)?;
            Some((name.to_owned(), count.trim().parse().ok()?))
        };
        Ok(Self {
            rp_filter: rp_filter_drops().unwrap_or(0),
            ipsec: proc_net::read("xfrm_stat")?
                .lines()
                .filter_map(counter)
                .collect(),
            qdiscs: qdiscs()?,
        })
    }

    /// Whether a device has a qdisc that could drop what it sends.
    pub fn queues_on(&self, device: u32) -> bool {
        let mut qdiscs = self.qdiscs.keys();
        qdiscs
            .any(|it| it.device == device && !matches!(&*it.kind, "noqueue" | "clsact" | "ingress"))
    }

    /// Those that have risen.
    pub fn since(mut self, before: &Self) -> Self {
        fn subtract<K: Ord>(counts: &mut BTreeMap<K, u64>, before: &BTreeMap<K, u64>) {
            counts.retain(|key, count| {
                *count = count.saturating_sub(before.get(key).copied().unwrap_or(0));
                *count != 0
            });
        }
        self.rp_filter = self.rp_filter.saturating_sub(before.rp_filter);
        subtract(&mut self.ipsec, &before.ipsec);
        subtract(&mut self.qdiscs, &before.qdiscs);
        self
    }
}

fn qdiscs() -> Result<BTreeMap<Qdisc, u64>> {
    const STATS_QUEUE: u16 = 3;
    let mut counts = BTreeMap::new();
    for qdisc in Netlink::route()?.list(GetQueueDiscipline(Default::default()))? {
        let header = TcHeader::parse(&qdisc.payload)?;
        let attributes = qdisc.attributes(header.buffer_len());
        let queue = attributes.nested(libc::TCA_STATS2).bytes(STATS_QUEUE);
        // `gnet_stats_queue`
        if let ([held, _bytes, dropped, ..], _) = queue.unwrap_or_default().as_chunks() {
            let qdisc = Qdisc {
                device: header.index as u32,
                kind: attributes.text(libc::TCA_KIND),
                parent: header.parent.into(),
            };
            let [held, dropped] = [held, dropped].map(|it| u64::from(u32::from_ne_bytes(*it)));
            counts.insert(qdisc, held + dropped);
        }
    }
    Ok(counts)
}
