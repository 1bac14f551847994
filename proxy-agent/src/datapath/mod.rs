//! Everything that talks to the kernel. Imports run one way: `reconcile`, `bpf`, `host`.

pub(crate) mod bpf;
pub(crate) mod host;
mod options;
pub(crate) mod reconcile;

pub use self::bpf::flows::{count_connections, live_flows};
pub use self::bpf::object::Program;
pub use self::bpf::pins::{Pins as Claim, has_links};
pub use self::bpf::service_maps::PinnedMaps;
pub use self::bpf::state::{Counters, classify, read_counters, set_draining};
pub use self::bpf::table::{Entry, Prefix, StoredAddress, Table};
pub use self::host::netlink::unless_gone;
pub use self::options::*;
pub use self::reconcile::attachments::Datapath;
pub use self::reconcile::cleanup::cleanup;
pub use self::reconcile::preflight::{Check, Severity, preflight};
pub use self::reconcile::programmer::{DriftCheck, Programmer, Reading};
pub use crate::released::{on_link, sys};
