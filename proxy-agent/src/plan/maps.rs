//! The maps that the agent writes, as keys and values in bytes.

use std::{fmt, io};

use proxy_common::Family;

/// Ordered so that an entry refers only to maps that come after its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Map {
    Frontends(Family),
    FrontendPorts,
    RangeAddresses,
    Services,
    Maglev,
    Slots(Family),
    Members(Family),
    LocalBackends(Family),
    Draining(Family),
    SourceRanges(Family),
    Names,
}

impl Map {
    /// The arrays that spare most traffic the lookup of a frontend.
    pub const FILTERS: [Self; 2] = [Self::FrontendPorts, Self::RangeAddresses];

    /// The flag that sets this map's size.
    pub fn flag(self) -> &'static str {
        match self {
            Self::Maglev
            | Self::Slots(_)
            | Self::Members(_)
            | Self::LocalBackends(_)
            | Self::Draining(_) => "--max-endpoints",
            _ => "--max-services",
        }
    }
}

/// The name of the map's pin.
impl fmt::Display for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Frontends(family) => write!(f, "frontends_v{}", family as u8),
            Self::FrontendPorts => f.write_str("frontend_ports"),
            Self::RangeAddresses => f.write_str("range_addresses"),
            Self::Services => f.write_str("services"),
            Self::Maglev => f.write_str("maglev"),
            Self::Slots(family) => write!(f, "slots_v{}", family as u8),
            Self::Members(family) => write!(f, "members_v{}", family as u8),
            Self::LocalBackends(family) => write!(f, "local_backends_v{}", family as u8),
            Self::Draining(family) => write!(f, "draining_v{}", family as u8),
            Self::SourceRanges(family) => write!(f, "source_ranges_v{}", family as u8),
            Self::Names => f.write_str("names"),
        }
    }
}

/// Where the plan's writes go. A write that fails must leave the map as it was.
pub trait Maps {
    /// A map with no room fails with [`io::ErrorKind::StorageFull`].
    fn put(&self, map: Map, key: &[u8], value: &[u8]) -> io::Result<()>;

    /// An entry that is already gone is no error.
    fn delete(&self, map: Map, key: &[u8]) -> io::Result<()>;

    /// For slots and Maglev tables. Writes the first few of these entries at once, or with no `values`
    /// deletes them, and returns how many. The rest are left to [`Self::put`] and [`Self::delete`],
    /// which can name a failure's cause.
    fn batch(&self, map: Map, keys: &[u8], values: Option<&[u8]>) -> usize;

    fn look_up(&self, map: Map, key: &[u8]) -> io::Result<Option<Box<[u8]>>>;

    /// Visits every key and value. A value that cannot be read is given as empty.
    fn scan(&self, map: Map, visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()>;

    /// The time by which the maps' readers go, in [`proxy_common::ticks`].
    fn now(&self) -> io::Result<u32>;
}

#[derive(Debug)]
pub struct WriteError {
    pub map: Map,
    pub cause: io::Error,
}

impl WriteError {
    /// The flag to raise, if the map is full.
    pub fn flag(&self) -> Option<&'static str> {
        (self.cause.kind() == io::ErrorKind::StorageFull).then(|| self.map.flag())
    }
}

impl fmt::Display for WriteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.flag() {
            Some(flag) => write!(f, "the map {} is full: raise {flag}", self.map),
            None => write!(f, "cannot write the map {}: {}", self.map, self.cause),
        }
    }
}

impl std::error::Error for WriteError {}
