//! Session affinity. A pick only proposes a session, so that its client's other connections go the same way
//! meanwhile. What starts or prolongs one is a request that gets past the node's firewall.

use proxy_common::{Affinity, AffinityKey, BackendKey, ServiceId, SetKind};

use super::Pick;
use crate::kernel;
use crate::maps::{self, Lookup, Maps, SERVICES};

impl<A: Maps> Pick<A> {
    /// The backend that this client had, if that is recent and the client may still use it.
    #[inline(never)]
    pub(super) fn recall(&mut self, may_overflow: bool) -> bool {
        let session = A::affinity().find(&self.session_key());
        let Some(session) =
            session.filter(|it| it.holds(self.service.affinity_seconds, kernel::now()))
        else {
            return false;
        };
        // The record may be from another port of the Service.
        let port = match self.service.session_group {
            0 => session.port,
            _ => self.slot(0).map_or(0, |slot| slot.port),
        };
        let Some(member) = A::members().find(&BackendKey::new(self.id, session.address, port))
        else {
            return false;
        };
        if may_overflow && member.in_overflow && self.service.local_max_connections != 0 {
            self.set = SetKind::Overflow;
        } else if !member.is_in(self.set) {
            return false;
        }
        (self.backend.address, self.backend.port) = (session.address, port);
        true
    }

    /// If it fails, the client is only picked for again.
    #[inline(never)]
    pub fn propose(&self) -> bool {
        let (key, backend) = (&self.session_key(), &self.backend);
        if self.is_recalled
            && A::affinity()
                .find(key)
                .is_some_and(|it| it.address.is(&backend.address))
        {
            return true;
        }
        let session = Affinity {
            address: backend.address,
            port: backend.port,
            is_tentative: true,
            _pad: 0,
            last_used: kernel::now(),
        };
        maps::put(A::affinity(), key, &session)
    }

    #[inline(always)]
    fn session_key(&self) -> AffinityKey<A> {
        AffinityKey {
            service: self.service.session_id(self.id),
            client: self.client,
        }
    }
}

/// For a request to a port's backend. A session that has begun goes on even if this one has gone elsewhere.
#[inline(never)]
pub fn confirm<A: Maps>(port: ServiceId, client: &A, backend: &A) -> bool {
    let session = SERVICES.find(&port).and_then(|service| {
        A::affinity().find(&AffinityKey {
            service: service.session_id(port),
            client: *client,
        })
    });
    let session = session.filter(|it| !it.is_tentative || it.address.is(backend));
    session
        .map(|it| (it.last_used, it.is_tentative) = (kernel::now(), false))
        .is_some()
}
