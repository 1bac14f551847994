//! `--socket-lb`: a connection to a Service goes straight to a backend.

use proxy_common::*;

use super::frontend::frontend_at;
use super::pick::Pick;
use crate::maps::{Lookup, SERVICES, SETTINGS};
use crate::packet::{Call, Ip, Target};
use crate::report::{self, Decision};

pub enum Connection {
    Unchanged,
    Redirected,
    Refused,
}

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
    let port = target.port;
    let Some(frontend) = frontend_at(&address, port, Protocol::Tcp) else {
        return Connection::Unchanged;
    };
    let client = match call.netns_cookie() == hooks.node_namespace {
        true => Client::Node,
        // A pod's loopback addresses are its own, not the node's.
        false if hooks.serve_pods && !address.is_loopback() => Client::Pod,
        false => return Connection::Unchanged,
    };
    // A source that the application chose may need SNAT, or clash at the backend.
    if call.is_bound() {
        return Connection::Unchanged;
    }
    let mut decision = Decision {
        service: frontend.service,
        outcome: Counter::FlowsOpened,
        rule: Rule::ClusterPolicy,
        path: Path::Socket,
    };
    let connection = choose::<A>(frontend, client, target, &mut decision.rule);
    match connection {
        Connection::Unchanged => {}
        Connection::Refused => report_refusal(&address, port, decision.service),
        Connection::Redirected => report_redirect(&address, port, target, &decision),
    }
    connection
}

/// This and the next have frames of their own, so that their tuples are not on the stack of a pick.
#[inline(never)]
fn report_refusal<A: Ip>(&address: &A, port: u16, service: ServiceId) {
    report::dropped(
        &Tuple::towards(address, port, Protocol::Tcp),
        service,
        Counter::NoEndpoints,
    );
}

#[inline(never)]
fn report_redirect<A: Ip>(&address: &A, port: u16, backend: &Target, decision: &Decision) {
    let onward = Tuple::towards(backend.address_in(), backend.port, Protocol::Tcp);
    report::count(Counter::Socket);
    report::announce(
        &Tuple::towards(address, port, Protocol::Tcp),
        &onward,
        decision,
    );
}

/// Turns `target` from the frontend to a backend, and says by which `rule`.
#[inline(never)]
fn choose<A: Ip>(
    frontend: &Frontend,
    client: Client,
    target: &mut Target,
    rule: &mut Rule,
) -> Connection {
    let (Some(service), Some(settings)) = (SERVICES.find(&frontend.service), SETTINGS.find(&0))
    else {
        return Connection::Unchanged;
    };
    let mut pick = Pick::<A>::empty();
    pick.begin(frontend.service, service);
    let may_have_listener =
        frontend.kind == FrontendKind::ClusterIp && A::addresses().holds(&target.address_in());
    if settings.draining || frontend.restricted || may_have_listener || pick.service.needs_packets()
    {
        return Connection::Unchanged;
    }
    let outcome;
    (outcome, *rule) = decide(
        frontend,
        &pick.service,
        client,
        settings.masquerade(A::FAMILY),
    );
    pick.set = match outcome {
        // The node's own socket takes the address that SNAT would give it.
        Outcome::Serve { set, source_nat } if client == Client::Node || !source_nat => set,
        Outcome::Serve { .. } | Outcome::Drop => return Connection::Unchanged,
        Outcome::Refuse => return Connection::Refused,
    };
    if !pick.choose_blindly() {
        return Connection::Unchanged;
    }
    *target = Target::new(pick.backend.address, pick.backend.port);
    Connection::Redirected
}
