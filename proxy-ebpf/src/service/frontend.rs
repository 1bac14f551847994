//! Whether an address and port are a Service's, and whom it admits.

use proxy_common::{
    Frontend, FrontendKey, FrontendKind, Protocol, ServiceId, SourceRangeKey, Tuple,
};

use crate::maps::{self, FRONTEND_PORTS, Lookup};
use crate::packet::Ip;

#[inline(always)]
pub fn find_frontend<A: Ip>(tuple: &Tuple<A>) -> Option<Frontend> {
    frontend_at(&tuple.destination, tuple.destination_port, tuple.protocol).copied()
}

#[inline(always)]
pub fn frontend_at<A: Ip>(address: &A, port: u16, protocol: Protocol) -> Option<&'static Frontend> {
    if is_frontend_port(port) {
        look_up_frontend(address, port, protocol)
    } else {
        None
    }
}

#[inline(always)]
pub fn is_frontend_port(port: u16) -> bool {
    FRONTEND_PORTS
        .find(&port.into())
        .is_some_and(|&mut mark| mark != 0)
}

#[inline(never)]
fn look_up_frontend<A: Ip>(
    address: &A,
    port: u16,
    protocol: Protocol,
) -> Option<&'static Frontend> {
    let mut key = FrontendKey::new(*address, port, protocol);
    if let Some(frontend) = A::frontends().find(&key) {
        return (frontend.kind != FrontendKind::NodePort).then_some(frontend);
    }
    if !A::addresses().find(&key.address)?.serves_node_ports {
        return None;
    }
    key.address = A::UNSPECIFIED;
    A::frontends().find(&key).map(|frontend| &*frontend)
}

#[inline(never)]
pub fn is_in_source_ranges<A: Ip>(service: ServiceId, &address: &A) -> bool {
    maps::covers(A::source_ranges(), SourceRangeKey { service, address })
}
