//! What the agent does to the flow table, which is otherwise the programs' own.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use aya::maps::{Map, MapData, MapInfo, MapType, PerCpuArray};
use proxy_common::flow_table::{Flow, FlowCursor};
use proxy_common::released::{self, Format1, Format2};
use proxy_common::{
    Family, FlowInput, Protocol, ServiceId, Settings, State, Stored, Tuple, V4, V6,
};
use zerocopy::TryFromBytes;

use super::pins::{ADOPT_PROGRAM, END_PROGRAM, RESET_PROGRAM, check_format, retired_in};
use super::sys;
use super::sys::RawMap;
use super::table::{StoredAddress, Table};

/// Visits each flow once, with its requests as they leave the node, which only the released formats have noted
/// apart. While flows move to a new table, that takes in those that have yet to.
pub fn scan<A: StoredAddress>(
    pin_path: &Path,
    mut visit: impl FnMut(Tuple<A>, &Flow<A>, &Tuple<A>),
) -> Result<()> {
    let mut visited = HashSet::new();
    scan_unmoved(pin_path, |key, flow, outside| {
        visited.insert(key);
        visit(key, flow, outside);
    })?;
    scan_table(pin_path, |key, flow, outside| {
        if !visited.contains(&key) {
            visit(key, flow, outside);
        }
    })
}

fn scan_unmoved<A: StoredAddress>(
    pin_path: &Path,
    mut visit: impl FnMut(Tuple<A>, &Flow<A>, &Tuple<A>),
) -> Result<()> {
    let scanned = scan_table(&retired_in(pin_path), |key, flow, outside| {
        if !flow.state.has(State::ENDED) {
            visit(key, flow, outside);
        }
    });
    // Asked afterwards, since the move may end at any time.
    scanned.or_else(|error| {
        if is_moving(pin_path, A::FAMILY) {
            Err(error)
        } else {
            Ok(())
        }
    })
}

pub fn is_moving(pin_path: &Path, family: Family) -> bool {
    retired_in(pin_path)
        .join(format!("flows_v{}", family as u8))
        .exists()
}

/// How many flows have yet to leave a retired table.
pub fn unmoved(pin_path: &Path) -> Result<usize> {
    let mut count = 0;
    scan_unmoved::<V4>(pin_path, |_, _, _| count += 1)?;
    scan_unmoved::<V6>(pin_path, |_, _, _| count += 1).map(|()| count)
}

fn scan_table<A: StoredAddress>(
    pin_path: &Path,
    mut visit: impl FnMut(Tuple<A>, &Flow<A>, &Tuple<A>),
) -> Result<()> {
    // The tools also work before the agent that they came with has run.
    check_format(pin_path)?;
    let name = &format!("flows_v{}", A::FAMILY as u8);
    let mut upgraded = |key, old: &released::Flow<A>, upgrade: &dyn Fn(&mut Flow<A>)| {
        let mut flow = Flow::of(key);
        upgrade(&mut flow);
        visit(key, &flow, &old.outside);
    };
    if let Ok(first) = Table::<_, Format1<A>>::open(pin_path, name) {
        first.scan(|key, old| upgraded(key, &old.flow, &|new| old.flow.upgrade(&key, new)))?;
    } else if let Ok(second) = Table::<_, Format2<A>>::open(pin_path, name) {
        second.scan(|key, old| upgraded(key, &old.flow, &|new| old.upgrade(&key, new)))?;
    } else {
        scan_padded(&pin_path.join(name), |key, flow: Flow<A>| {
            visit(key, &flow, &flow.inside)
        })
        .with_context(|| format!("cannot read the map {name}"))?;
    }
    Ok(())
}

/// A value may have grown at its end since the table was made, and the new bytes are zeros.
fn scan_padded<A: StoredAddress>(
    path: &Path,
    mut visit: impl FnMut(Tuple<A>, Flow<A>),
) -> Result<()> {
    let (map, mut padded) = (MapData::from_pin(path)?, vec![0; size_of::<Flow<A>>()]);
    ensure!(
        map.info()?.value_size() as usize <= padded.len(),
        "it has a layout that this release does not know"
    );
    RawMap::of(&map)?.visit(MapType::Hash, |key, value| {
        padded[..value.len()].copy_from_slice(value);
        if let (Ok(key), Ok(flow)) = (
            Tuple::try_read_from_bytes(key),
            Flow::try_read_from_bytes(&padded),
        ) {
            visit(key, flow);
        }
    })?;
    Ok(())
}

fn count<A: StoredAddress>(
    pin_path: &Path,
    counts: impl Fn(&Tuple<A>, &Flow<A>) -> bool,
) -> Result<usize> {
    let mut count = 0;
    scan(pin_path, |key, flow, _| {
        count += usize::from(counts(&key, flow))
    })?;
    Ok(count)
}

/// How many flows there are. It takes a walk only while they move to a new table.
pub fn total(pin_path: &Path, family: Family) -> Result<u64> {
    if is_moving(pin_path, family) {
        return Ok(match family {
            Family::V4 => count::<V4>(pin_path, |_, _| true)?,
            Family::V6 => count::<V6>(pin_path, |_, _| true)?,
        } as u64);
    }
    let path = pin_path.join(format!("flow_cursors_v{}", family as u8));
    let total = if path.exists() {
        // aya reads only plain numbers, and `flows` is a cursor's first.
        let cursors = Map::PerCpuArray(MapData::from_pin(path)?);
        let cursors = PerCpuArray::<_, [u64; size_of::<FlowCursor>() / 8]>::try_from(cursors)?;
        let add = |sum: u64, [flows, ..]: &[u64; 2]| sum.wrapping_add(*flows);
        cursors.get(&0, 0)?.iter().fold(0, add)
    } else {
        let format_1 = Table::<u32, u64>::open(pin_path, "flow_counts")?;
        format_1.get(&family.index())?.unwrap_or(0)
    };
    Ok(total.cast_signed().max(0).cast_unsigned())
}

pub struct Fill {
    pub flows: u64,
    /// How many the programs have room for now.
    pub size: u32,
    /// `--max-flows` or what fits in memory, up to which a running agent grows the table.
    pub limit: u32,
}

impl Fill {
    /// The search for room is bounded, so it begins to fail before the last entry is taken.
    pub fn is_full(&self) -> bool {
        100 * self.flows >= 99 * u64::from(self.size)
    }

    /// `memory_limit` is the cgroup's, if that has lowered the ceiling.
    pub fn remedy(&self, memory_limit: Option<u64>) -> String {
        match self.size < self.limit {
            true => "have the agent run, which grows it; its log says if it cannot".into(),
            false => how_to_raise(memory_limit),
        }
    }
}

pub fn how_to_raise(memory_limit: Option<u64>) -> String {
    memory_limit.map_or("raise --max-flows".into(), |bytes| {
        format!("raise the agent's memory limit of {} MiB", bytes >> 20)
    })
}

pub fn fill(pin_path: &Path, family: Family) -> Result<Fill> {
    let table = MapInfo::from_pin(pin_path.join(format!("flows_v{}", family as u8)))?;
    let settings = Table::<u32, Settings>::open(pin_path, "settings")?.get(&0)?;
    let limit = settings
        .context("the map settings holds no valid value")?
        .max_flows;
    Ok(Fill {
        flows: total(pin_path, family)?,
        size: table.max_entries().min(limit),
        limit,
    })
}

/// Flows that would be cut if the programs were detached now.
pub fn live_flows(pin_path: &Path) -> Result<usize> {
    fn is_live<A>(key: &Tuple<A>, flow: &Flow<A>) -> bool {
        // UDP has no connection to lose: whoever comes after us serves its next datagram.
        key.protocol != Protocol::Udp && key.attempt == 0 && !flow.state.phase().is_over()
    }
    Ok(count::<V4>(pin_path, is_live)? + count::<V6>(pin_path, is_live)?)
}

/// Counts the open flows of Service ports that have just begun to count their connections.
pub fn count_connections(pin_path: &Path, services: &[ServiceId]) -> Result<()> {
    let services: HashSet<_> = services.iter().collect();
    adopt(pin_path, &|service| services.contains(&service))
}

/// Counts the wanted flows, if their Service does.
pub fn adopt(pin_path: &Path, wanted: &dyn Fn(ServiceId) -> bool) -> Result<()> {
    fn adopt_family<A: StoredAddress>(
        pin_path: &Path,
        wanted: &dyn Fn(ServiceId) -> bool,
    ) -> Result<()> {
        let mut program = AdoptFlow::open(pin_path)?;
        // A flow must not move before the programs are swapped, and its move counts it.
        scan_table::<A>(pin_path, |key, flow, _| {
            if wanted(flow.service) {
                program.run(key);
            }
        })?;
        program.finish()
    }
    adopt_family::<V4>(pin_path, wanted)?;
    adopt_family::<V6>(pin_path, wanted)
}

/// Moves every flow out of the tables pinned in `retired`, whose values may have an older layout.
pub fn inherit_all(pin_path: &Path, retired: &Path) -> Result<()> {
    fn inherit_family<A: StoredAddress>(pin_path: &Path, retired: &Path) -> Result<()> {
        let path = retired.join(format!("flows_v{}", A::FAMILY as u8));
        let mut program = AdoptFlow::open(pin_path)?;
        if path.exists() {
            RawMap::of(&MapData::from_pin(path)?)?.visit(MapType::Hash, |key, _| {
                if let Ok(key) = Tuple::<A>::try_read_from_bytes(key) {
                    program.run(key);
                }
            })?;
        }
        program.finish()
    }
    inherit_family::<V4>(pin_path, retired)?;
    inherit_family::<V6>(pin_path, retired)
}

/// The programs that remove a flow with its entries, its place in the index and its count.
pub struct EndFlow {
    reset: OwnedFd,
    end: OwnedFd,
}

impl EndFlow {
    pub fn open(pin_path: &Path) -> Result<Self> {
        let open = |name| {
            sys::open_pin(&pin_path.join(name)).with_context(|| {
                format!("cannot open the program {name}, which an agent of this release pins at its start")
            })
        };
        Ok(Self {
            reset: open(RESET_PROGRAM)?,
            end: open(END_PROGRAM)?,
        })
    }

    /// Returns whether the flow was still there. An open TCP connection is reset first, or conntrack would
    /// pick it up again.
    pub fn run<A: StoredAddress>(&self, key: Tuple<A>, state: State) -> Result<bool> {
        if key.protocol == Protocol::Tcp && state.has(State::REPLIED) && !state.phase().is_over() {
            run_on(self.reset.as_fd(), key).context("cannot run the program reset_flow")?;
        }
        run_on(self.end.as_fd(), key).context("cannot run the program end_flow")
    }
}

/// The program `adopt_flow`, run on one flow after another, with the first failure.
struct AdoptFlow {
    program: OwnedFd,
    outcome: io::Result<bool>,
}

impl AdoptFlow {
    fn open(pin_path: &Path) -> Result<Self> {
        let program = sys::open_pin(&pin_path.join(ADOPT_PROGRAM))
            .context("cannot open the program adopt_flow")?;
        Ok(Self {
            program,
            outcome: Ok(false),
        })
    }

    fn run<A: StoredAddress>(&mut self, key: Tuple<A>) {
        if self.outcome.is_ok() {
            self.outcome = run_on(self.program.as_fd(), key);
        }
    }

    fn finish(self) -> Result<()> {
        self.outcome
            .map(drop)
            .context("cannot run the program adopt_flow")
    }
}

/// Runs one of the programs that work on one flow. Returns whether the flow was there.
pub fn run_on<A: StoredAddress>(program: BorrowedFd, key: Tuple<A>) -> io::Result<bool> {
    let ether_type: u16 = if A::FAMILY == Family::V4 {
        0x0800
    } else {
        0x86dd
    };
    let mut input = FlowInput {
        _header: [0; 15],
        family: A::FAMILY,
        key,
    };
    input._header[12..14].copy_from_slice(&ether_type.to_be_bytes());
    // The kernel wants room for an IP header.
    sys::run_program(program, &[input.as_bytes(), &[0; 40]].concat()).map(|found| found == 1)
}
