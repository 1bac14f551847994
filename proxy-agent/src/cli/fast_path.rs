//! Why a flow is not on the fast path, as far as the maps, the routes and the agent tell.

use std::borrow::Cow;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::Result;
use proxy_common::fast_path::device::{IS_SHARED, TC, TCP, XDP};
use proxy_common::{Device, Protocol};

use crate::agent::query;
use crate::bpf::table::Table;
use crate::fast_path::Gate;
use crate::fast_path::exclusions::Excluded;
use crate::host::lookup::Question;

pub type Reason = Cow<'static, str>;

pub const FROM_THE_NODE: Reason = Cow::Borrowed("the client is the node");
pub const BY_NETFILTER: Reason = Cow::Borrowed("netfilter translates it");

pub struct Obstacles {
    devices: HashMap<u32, u8>,
    is_off: bool,
    has_agent: bool,
    excluded: Vec<Excluded>,
    exits: HashMap<IpAddr, Option<u32>>,
}

impl Obstacles {
    pub fn read(pin_path: &Path) -> Result<Self> {
        // Until this release's agent has run, the map has another layout.
        let devices = match Table::<u32, Device>::open(pin_path, "devices") {
            Ok(table) => table.entries()?,
            Err(_) => Vec::new(),
        };
        let devices: HashMap<_, _> = (devices.into_iter())
            .map(|(index, device)| (index, device.fast_path))
            .filter(|&(_, bits)| bits != 0)
            .collect();
        Ok(Self {
            is_off: devices.is_empty(),
            has_agent: Gate::new(pin_path)
                .and_then(|gate| gate.is_open())
                .unwrap_or(false),
            // An agent that does not answer stops renewing the gate.
            excluded: query::fast_path::ask(pin_path).unwrap_or_default(),
            devices,
            exits: HashMap::new(),
        })
    }

    pub fn device_towards(&mut self, address: IpAddr) -> Option<u32> {
        *self
            .exits
            .entry(address)
            .or_insert_with(|| Some(Question::to(address).ask().ok()?.device))
    }

    /// `ends` are the client, the frontend and the backend.
    pub fn between(
        &mut self,
        first: Option<u32>,
        next_hop: IpAddr,
        protocol: Protocol,
        ends: [SocketAddr; 3],
    ) -> Option<Reason> {
        const LOOPBACK: u32 = 1;
        let last = self.device_towards(next_hop);
        let bits = [first, last].map(|device| self.devices.get(&device?).copied());
        let reason = match bits {
            _ if self.is_off => "it is off",
            _ if !self.has_agent => "no agent runs",
            _ if protocol == Protocol::Sctp => "it takes no SCTP",
            _ if last == Some(LOOPBACK) => "the backend is the node",
            [None, _] | [_, None] => "a device is not Ethernet, or is new",
            [Some(first), Some(last)] if (first | last) & IS_SHARED != 0 => {
                "others use TC on a device"
            }
            [Some(first), Some(last)] if first & last & (TC | XDP) == 0 => {
                "it is off in TC, and XDP cannot take it"
            }
            [Some(first), _] if protocol == Protocol::Tcp && first & TCP == 0 => {
                "conntrack is not liberal"
            }
            _ => {
                let excluded = self.excluded.iter().find(|it| it.covers(protocol, ends))?;
                return Some(format!("{} needs every packet", excluded.by).into());
            }
        };
        Some(reason.into())
    }
}
