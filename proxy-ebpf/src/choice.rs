//! Whether a Service takes a new connection, and with which backend. TC and the socket hook both ask here.

use proxy_common::{
    Client, Counter, Frontend, Outcome, Protocol, Rule, SetKind, Settings, Tuple, WaitingKey,
    decide, hash_of,
};

use crate::failover::earlier::Tried;
use crate::failover::repick::Repick;
use crate::kernel;
use crate::maps::{self, Lookup, SERVICES, WAITING};
use crate::packet::Ip;
use crate::service::{Pick, is_in_source_ranges};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Verdict {
    Serve,
    /// It is left to the stack.
    #[default]
    NotOurs,
    Refuse,
    Drop,
}

/// It must be in a map: see [`crate::kernel::repeat`].
pub struct Choice<A> {
    pub pick: Pick<A>,
    repick: Repick<A>,
    pub rule: Rule,
    pub snat: bool,
    /// Why the connection is not served, if that is the outcome.
    pub failure: Counter,
}

impl<A: Ip> Choice<A> {
    /// Fails if the Service has just gone.
    #[inline(always)]
    pub fn begin(&mut self, frontend: &Frontend) -> bool {
        let service = SERVICES.find(&frontend.service);
        service
            .map(|service| self.pick.begin(frontend.service, service))
            .is_some()
    }

    /// Applies the Service's policies, and then its scheduler.
    #[inline(always)]
    pub fn choose(
        &mut self,
        request: &Tuple<A>,
        frontend: &Frontend,
        client: Client,
        settings: &Settings,
    ) -> Verdict {
        if frontend.restricted && !is_in_source_ranges(frontend.service, &request.source) {
            self.failure = Counter::SourceNotAllowed;
            return Verdict::Drop;
        }
        let verdict = self.apply_policy(client, frontend, settings);
        if verdict != Verdict::Serve {
            if self.rule == Rule::Waiting {
                note_waiting(frontend.service, request);
            }
            return verdict;
        }
        (self.pick.client, self.pick.port) = (request.source, request.destination_port);
        self.pick.client_port =
            request.source_port * u16::from(self.pick.service.scheduler.hashes_port());
        if !self.pick.choose(self.rule == Rule::PreferLocal) {
            self.failure = Counter::NoEndpoints;
            return Verdict::Drop;
        }
        Verdict::Serve
    }

    /// Settles on the scheduler's pick, or on a better one. Fails if all backends are full.
    #[inline(always)]
    pub fn settle(&mut self, tried: &Tried, protocol: Protocol) -> bool {
        if !self.repick.begin(&self.pick, tried, self.rule, protocol) {
            self.repick.take(&mut self.pick, tried);
        }
        if self.repick.is_full() {
            self.failure = Counter::BackendsFull;
            return false;
        }
        if self.pick.service.affinity_seconds != 0 && !self.repick.keeps_session {
            self.pick.propose();
        }
        if self.rule == Rule::PreferLocal && self.pick.set == SetKind::Local {
            self.snat = false;
        }
        true
    }

    /// How many backends the connection may try.
    #[inline(always)]
    pub fn attempt_limit(&self) -> u8 {
        self.repick.limit
    }

    #[inline(never)]
    fn apply_policy(
        &mut self,
        client: Client,
        frontend: &Frontend,
        settings: &Settings,
    ) -> Verdict {
        let (outcome, rule) = decide(
            frontend,
            &self.pick.service,
            client,
            settings.masquerade(A::FAMILY),
        );
        self.rule = rule;
        self.failure = match rule {
            Rule::NotAnEntryNode => Counter::NotAnEntryNode,
            Rule::NoLocalEndpoints => Counter::NoLocalEndpoints,
            Rule::Waiting => Counter::Waiting,
            _ => Counter::NoEndpoints,
        };
        match outcome {
            Outcome::Serve { set, source_nat } => {
                (self.pick.set, self.snat) = (set, source_nat);
                Verdict::Serve
            }
            Outcome::Refuse => Verdict::Refuse,
            Outcome::Drop => Verdict::Drop,
        }
    }
}

#[inline(never)]
fn note_waiting<A: Ip>(service: u32, request: &Tuple<A>) -> bool {
    let connection = hash_of(request);
    maps::put(
        &WAITING,
        &WaitingKey {
            service,
            connection,
        },
        &kernel::now(),
    )
}
