//! Letting balancers reach each `healthCheckNodePort` where `INPUT` drops by default. Packets for
//! these ports get the masquerade mark, by which our chain in iptables accepts them.

use std::collections::BTreeSet;
use std::convert::Infallible;

use anyhow::{Context, Result};
use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use netlink_packet_netfilter::nftables::{
    DataAttribute, InetHookNumber, ListAttribute, NfTablesMessage, Register, SetAttribute,
    SetElementAttribute, SetElementList, SetElementMessage, SetMessage,
};
use rtnetlink::packet_core::NLM_F_CREATE;
use tokio::sync::watch;

use super::reconciler::{Cause, Outcome, Reconciler, Resource, changes_of};
use super::rules::{TABLE, before_filter, comment, own_chain};
use crate::datapath::host::netfilter::expression::*;
use crate::datapath::host::netfilter::nftables::{self, Rule};
use crate::health::HealthCheckPorts;

const SET: &str = "health-check-ports";

pub async fn follow(
    ports: watch::Receiver<HealthCheckPorts>,
    mark: u32,
    reconciler: &Reconciler,
) -> Result<Infallible> {
    let changes = changes_of(ports.clone());
    reconciler
        .start(HealthPorts { ports, mark })?
        .wake_on(changes)
        .await
}

struct HealthPorts {
    ports: watch::Receiver<HealthCheckPorts>,
    mark: u32,
}

impl Resource for HealthPorts {
    const NAME: &str = "the rule for each healthCheckNodePort";
    type Desired = BTreeSet<Vec<u8>>;

    fn reconcile(&mut self, _: Cause) -> Result<Outcome<Self::Desired>> {
        let desired: BTreeSet<_> = self
            .ports
            .borrow()
            .services
            .keys()
            .map(|port| port.to_be_bytes().to_vec())
            .collect();
        let found = nftables::elements(Inet, TABLE, SET)?
            .into_iter()
            .map(|element| element.key)
            .collect();
        let mut writes = 0;
        if desired != found {
            fill(&desired).with_context(|| {
                format!("cannot write the set {SET} in nftables table inet {TABLE}")
            })?;
            writes += 1;
        }
        if !desired.is_empty() {
            let mut expressions = Vec::from(is_tcp());
            expressions.extend([
                load(TRANSPORT_HEADER, DESTINATION_PORT, 2, Register::Reg1),
                is_in(SET),
            ]);
            expressions.extend(set_mark(self.mark, true));
            let rule = Rule {
                expressions,
                comment: comment("healthCheckNodePort", self.mark),
            };
            writes += u64::from(own_chain(
                "health-checks",
                before_filter(InetHookNumber::LocalIn, 1),
                &[rule],
            )?);
        }
        Ok(Outcome::InSync { desired, writes })
    }
}

/// Makes the set hold just these ports, in one step.
fn fill(ports: &BTreeSet<Vec<u8>>) -> std::io::Result<()> {
    /// nft's number for the type, by which it prints the set.
    const PORT_TYPE: u32 = 13;
    let set = vec![
        SetAttribute::Table(TABLE.into()),
        SetAttribute::Name(SET.into()),
        SetAttribute::KeyType(PORT_TYPE),
        SetAttribute::KeyLen(2),
        SetAttribute::Id(1),
    ];
    let elements = |list: Option<SetElementList>| {
        let place = [
            SetElementList::Table(TABLE.into()),
            SetElementList::Set(SET.into()),
        ];
        SetElementMessage {
            attributes: place.into_iter().chain(list).collect(),
        }
    };
    let key = |port: &Vec<u8>| {
        ListAttribute::Element(vec![SetElementAttribute::Key(DataAttribute::Value(
            port.clone(),
        ))])
    };
    let mut messages = vec![
        NfTablesMessage::NewTable(nftables::table(TABLE)),
        NfTablesMessage::NewSet(SetMessage { attributes: set }),
        NfTablesMessage::DeleteSetElement(elements(None)),
    ];
    let keys: Vec<_> = ports.iter().map(key).collect();
    // An attribute holds less than 64 KiB.
    let lists = keys
        .chunks(1000)
        .map(|keys| SetElementList::Elements(keys.to_vec()));
    messages.extend(lists.map(|list| NfTablesMessage::NewSetElement(elements(Some(list)))));
    nftables::commit(Inet, messages, NLM_F_CREATE)
}
