//! What can be foretold of the choice among a set's backends.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use proxy_common::{
    Affinity, AffinityKey, BackendKey, MAGLEV_CHUNK, MAGLEV_SIZE, MaglevChunk, Rule, Scheduler,
    Service, ServiceId, SetKind, Slot, SlotKey, hash_address,
};

use super::explanation::{Candidate, Explanation};
use crate::bpf::clock;
use crate::bpf::table::{StoredAddress, Table};
use crate::cli::ejections::Ejection;
use crate::cli::latencies::Latencies;
use crate::cli::output::word;
use crate::failover::ejections::Ejections;

pub struct Picker<A> {
    id: ServiceId,
    service: Service,
    client: A,
    /// The frontend's.
    port: u16,
    latencies: Option<Latencies>,
    slots: Table<SlotKey, Slot<A>>,
    maglev: Table<SlotKey, MaglevChunk>,
    connections: Table<BackendKey<A>, u64>,
    affinity: Table<AffinityKey<A>, Affinity<A>>,
    ejections: Ejections,
}

impl<A: StoredAddress> Picker<A> {
    pub fn open(
        pin_path: &Path,
        id: ServiceId,
        service: Service,
        client: A,
        port: u16,
    ) -> Result<Self> {
        Ok(Self {
            port,
            latencies: (service.scheduler == Scheduler::Latency)
                .then(|| Latencies::open(pin_path))
                .transpose()?,
            id,
            service,
            client,
            slots: Table::open_family(pin_path, "slots", A::FAMILY)?,
            maglev: Table::open(pin_path, "maglev")?,
            connections: Table::open_family(pin_path, "connections", A::FAMILY)?,
            affinity: Table::open_family(pin_path, "affinity", A::FAMILY)?,
            ejections: Ejections::read(pin_path)?,
        })
    }

    /// Fills in the backends, and returns the set that is drawn from in the end.
    pub fn pick(&self, mut set: SetKind, rule: Rule, story: &mut Explanation) -> Result<SetKind> {
        let remembered = self.remembered()?;
        let is_remembered = |at: &SocketAddr| {
            remembered.is_some_and(|it| {
                it == *at || (self.service.session_group != 0 && it.ip() == at.ip())
            })
        };
        let recall = |set: &[Candidate]| set.iter().map(|it| it.address).find(is_remembered);
        let mut backends = self.members(set)?;
        let is_limited = rule == Rule::PreferLocal && self.service.local_max_connections != 0;
        if is_limited && self.service.overflow.count != 0 && recall(&backends).is_none() {
            let limit = u64::from(self.service.local_max_connections);
            let all_full = backends.iter().all(|it| it.connections >= Some(limit));
            let others = self.members(SetKind::Overflow)?;
            if all_full {
                story.notes.push(format!(
                    "every local backend has local-max-connections ({limit}) open"
                ));
            }
            if all_full || recall(&others).is_some() {
                (set, backends) = (SetKind::Overflow, others);
            }
        }
        story.backend = match recall(&backends) {
            Some(backend) => {
                story
                    .notes
                    .push("session affinity keeps this client on its backend".to_owned());
                Some(backend)
            }
            None => self
                .fixed_index(set)?
                .and_then(|index| Some(backends.get(index)?.address)),
        };
        let is_ejected = |it: &Candidate| it.ejected.is_some();
        if backends
            .iter()
            .any(|it| is_ejected(it) && story.backend == Some(it.address))
        {
            story.backend = None;
        }
        let spills = !matches!(rule, Rule::InternalPolicyLocal | Rule::ExternalPolicyLocal);
        let is_unfit = |it: &Candidate| is_ejected(it) || self.is_full(it);
        if spills && backends.iter().all(is_unfit) {
            let beyond = [SetKind::Cluster, SetKind::Overflow, SetKind::Backup];
            for other in beyond
                .into_iter()
                .filter(|&it| it != SetKind::Backup || !backends.iter().any(|it| self.is_full(it)))
                .collect::<Vec<_>>()
            {
                let others = self.members(other)?;
                if !others.iter().all(is_unfit) {
                    story.notes.push(format!(
                        "every backend of the {} set is ejected or full",
                        word(set)
                    ));
                    (set, backends, story.backend) = (other, others, None);
                    break;
                }
            }
        }
        if backends
            .iter()
            .any(|it| self.is_full(it) && story.backend == Some(it.address))
        {
            story.backend = None;
        }
        if !backends.is_empty() && backends.iter().all(is_ejected) {
            let note =
                "all of these are ejected, and there are no others to use, so these are tried";
            story.notes.push(note.to_owned());
        }
        backends.sort_by_key(|backend| backend.address);
        story.backends = backends;
        story.set = Some(word(set));
        story.scheduler = Some(self.service.scheduler.name());
        Ok(set)
    }

    pub fn is_full(&self, backend: &Candidate) -> bool {
        let most = self.service.limits.max_connections;
        most != 0 && backend.connections >= Some(most.into())
    }

    /// In the order of their slots.
    fn members(&self, set: SetKind) -> Result<Vec<Candidate>> {
        let mut members = Vec::new();
        for index in 0..self.service.set(set).count {
            let Some(slot) = self.slots.get(&self.key(set, index))? else {
                break;
            };
            let open = self
                .connections
                .get(&BackendKey::new(self.id, slot.address, slot.port))?;
            let open = open.map_or(0, |count| count.cast_signed().max(0).cast_unsigned());
            let in_slot = SocketAddr::new(slot.address.to_ip(), slot.port);
            let address = SocketAddr::new(
                in_slot.ip(),
                if slot.port == 0 { self.port } else { slot.port },
            );
            let ejection = self.ejections.of(self.id, address).map(Ejection::from);
            members.push(Candidate {
                address,
                ejected: ejection.filter(|it| it.is_for(self.client.to_ip())),
                latency: self
                    .latencies
                    .as_ref()
                    .map(|it| it.microseconds(self.id, in_slot)),
                weight: slot.weight,
                connections: self.service.counts_connections().then_some(open),
            });
        }
        Ok(members)
    }

    /// The slot that this client always gets, if there is one.
    fn fixed_index(&self, set: SetKind) -> Result<Option<usize>> {
        let hash = hash_address(&self.client);
        Ok(
            match (self.service.set(set).count, self.service.scheduler) {
                (0 | 1, _) => Some(0),
                (count, Scheduler::SourceHash) => Some((hash % count) as usize),
                (_, Scheduler::Maglev) => {
                    let entry = hash % MAGLEV_SIZE;
                    let chunk = self.maglev.get(&self.key(set, entry / MAGLEV_CHUNK))?;
                    chunk.map(|chunk| chunk.slots[(entry % MAGLEV_CHUNK) as usize].into())
                }
                _ => None,
            },
        )
    }

    /// The client's backend by session affinity, unless that has expired.
    fn remembered(&self) -> Result<Option<SocketAddr>> {
        let seconds = self.service.affinity_seconds;
        let now = clock::now()?;
        let key = AffinityKey {
            service: self.service.session_id(self.id),
            client: self.client,
        };
        let is_fresh = |entry: &Affinity<A>| seconds != 0 && entry.holds(seconds, now);
        let entry = self.affinity.get(&key)?.filter(is_fresh);
        Ok(entry.map(|entry| SocketAddr::new(entry.address.to_ip(), entry.port)))
    }

    fn key(&self, set: SetKind, index: u32) -> SlotKey {
        SlotKey::new(self.id, set, self.service.set(set).generation, index)
    }
}
