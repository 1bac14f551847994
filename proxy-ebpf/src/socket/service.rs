//! `--socket-lb`: a connection to a Service goes straight to a backend.

use proxy_common::*;

use super::{Call, Connection, Target};
use crate::maps::{Lookup, SERVICES, SETTINGS};
use crate::open::find_frontend;
use crate::packet::Ip;
use crate::report::{self, Decision};
use crate::select::Pick;

/// Changes `target`, whose address is `address`, if the connection is redirected.
#[inline(always)]
pub fn connect<S: Address, A: Ip>(
    call: &Call<S>,
    address: A,
    hooks: &SocketHooks,
    target: &mut Target,
) -> Connection {
    if !hooks.serve_node {
        return Connection::Unchanged;
    }
    let tuple = Tuple::towards(address, target.port, Protocol::Tcp);
    let Some(frontend) = find_frontend(&tuple) else {
        return Connection::Unchanged;
    };
    let client = match call.namespace() == hooks.node_namespace {
        true => Client::Node,
        // A pod's loopback addresses are its own, not the node's.
        false if hooks.serve_pods && !address.is_loopback() => Client::Pod,
        false => return Connection::Unchanged,
    };
    // A source that the application chose may need source NAT, or collide at the backend.
    if call.is_bound() {
        Connection::Unchanged
    } else {
        choose(&tuple, &frontend, client, target)
    }
}

#[inline(never)]
fn choose<A: Ip>(
    tuple: &Tuple<A>,
    frontend: &Frontend,
    client: Client,
    target: &mut Target,
) -> Connection {
    let (Some(service), Some(settings)) = (SERVICES.find(&frontend.service), SETTINGS.find(&0))
    else {
        return Connection::Unchanged;
    };
    let mut pick = Pick::<A>::new(frontend.service, service);
    let may_have_listener =
        frontend.kind == FrontendKind::ClusterIp && A::addresses().holds(&tuple.destination);
    if settings.draining || frontend.restricted || may_have_listener || pick.service.needs_packets()
    {
        return Connection::Unchanged;
    }
    let (outcome, rule) = decide(
        frontend,
        &pick.service,
        client,
        settings.masquerade(A::FAMILY),
    );
    pick.set = match outcome {
        // The node's own socket takes the address that source NAT would give it.
        Outcome::Serve { set, source_nat } if client == Client::Node || !source_nat => set,
        Outcome::Serve { .. } | Outcome::Drop => return Connection::Unchanged,
        Outcome::Refuse => {
            report::dropped(tuple, frontend.service, Counter::NoEndpoints);
            return Connection::Refused;
        }
    };
    if !pick.choose_blindly() {
        return Connection::Unchanged;
    }
    let Slot { address, port, .. } = pick.backend;
    *target = Target::new(address, port);
    let decision = Decision {
        service: frontend.service,
        outcome: Counter::FlowsOpened,
        rule,
        path: Path::Socket,
    };
    report::count(Counter::Socket);
    report::announce(
        tuple,
        &Tuple::towards(address, port, Protocol::Tcp),
        &decision,
    );
    Connection::Redirected
}
