//! The embedded eBPF object: its maps, sized and pinned, and its programs, verified when needed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
use aya::maps::MapData;
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use aya_obj::EbpfSectionKind;
use proxy_common::fast_path::WAYS;
use proxy_common::flow_table::Flow;
use proxy_common::{Constants, Family, Stage, Stored, V4, V6};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tracing::warn;

use super::constants::constants;
use super::migrate::{Cache, Migration, Shape};
use super::pins::Pins;
use super::pipeline::{Half, PIPELINE, ProgramArray, STAGES};
use super::program::{Loaded, Program};
use super::sizes::Sizes;
use super::{migrate, state, sys};
use crate::options::{Limits, Options, SocketLb, XdpMode};

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("EBPF_OBJECT"));

/// Maps that hold nothing for a later run.
const UNPINNED: [&str; 6] = [
    "fast_path",
    "fast_path_tags",
    "scratch",
    "socket_scratch",
    "old_flows",
    "old_legs",
];
/// Maps that only earlier formats have.
const DROPPED: [&str; 18] = [
    "held_fragments",
    "reservations",
    "flow_counts",
    "newest_v4",
    "newest_v6",
    "ring_positions",
    "fast_devices",
    "tunnel_stages",
    "leg_counts",
    "placed_v4",
    "placed_v6",
    "placed_ports",
    "redirections",
    "service_options",
    "joined_v4",
    "joined_v6",
    "backend_nodes_v4",
    "backend_nodes_v6",
];

/// Programs that the tools run.
const PINNED_PROGRAMS: [Program; 3] = [Program::AdoptFlow, Program::EndFlow, Program::ResetFlow];

pub struct Object {
    ebpf: Ebpf,
    pinned: Vec<(String, MapData)>,
    programs: HashMap<Program, (OwnedFd, u32)>,
    half: Half,
    /// Until this object's programs have taken over.
    caches: Vec<Cache>,
    log: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Object {
    pub(crate) fn load(options: &Options, sizes: &Sizes, pins: &Pins) -> Result<Self> {
        let mut shapes = shapes(sizes)?;
        let constants = constants(options)?;
        for (name, shape) in &mut shapes {
            match migrate::stem(name) {
                "service_totals" if !constants.has_service_metrics => shape.entries = 1,
                "backend_totals" if !constants.has_backend_metrics => shape.entries = 1,
                "ipvs_tuples" if !constants.has_ipvs => shape.entries = 1,
                _ => {}
            }
        }
        let migration = Migration::plan(pins, &mut shapes)?;
        let half = Half::free(pins)?;
        let cpus = aya::util::nr_cpus()
            .map_err(|(_, error)| error)
            .context("cannot count the CPUs")? as u32;
        let constants = Constants {
            cache_entries: Family::ALL.map(|family| sizes.cache_entries(family, cpus)),
            flow_capacity: migration.flow_room,
            old_flow_size: migration.old_flow_sizes,
            first_stage: half.start,
            ..constants
        };
        let mut loader = loader(options, &constants);
        if options.has_fast_path() {
            let names = [
                ["fast_path_v4", "fast_path_tags_v4"],
                ["fast_path_v6", "fast_path_tags_v6"],
            ];
            for ([cache, tags], entries) in names.into_iter().zip(constants.cache_entries) {
                loader.map_max_entries(cache, entries * cpus);
                loader.map_max_entries(tags, entries * cpus / WAYS as u32);
            }
        }
        for (name, path) in &migration.inherited {
            loader.map_pin_path(name, path);
        }
        for (name, shape) in &shapes {
            loader.map_max_entries(name, shape.entries);
            if !migration.replaces(name) {
                loader.map_pin_path(name, pins.root().join(name));
            }
        }
        let mut ebpf = loader.load(OBJECT).context("cannot create the eBPF maps")?;
        let log = options
            .debug_log
            .then(|| EbpfLogger::init(&mut ebpf))
            .transpose()?;
        // What the verifier refuses must stop the start before anything that runs is touched.
        let programs = Program::load_all(&needed(options, &constants), &mut ebpf)?;
        let mut object = Self {
            ebpf,
            pinned: Vec::new(),
            programs,
            half,
            caches: Vec::new(),
            log,
        };

        object.start_sweepers()?;
        pins.stamp_format()?;
        object.caches = migration.begin(pins, &object.ebpf)?;

        for (name, _) in shapes {
            object
                .pinned
                .push((name.clone(), MapData::from_pin(pins.root().join(name))?));
        }
        for program in PINNED_PROGRAMS {
            pins.pin(
                object.program(program)?.fd,
                &pins.root().join(program.name()),
            )?;
        }
        Ok(object)
    }

    /// Some kernels refuse a timer that needs a new slab, until an ordinary allocation has made one. Loading a
    /// program makes many of those.
    fn start_sweepers(&mut self) -> Result<()> {
        for _ in 0..5 {
            let started = sys::run_program(self.program(Program::StartSweepers)?.fd, &[0; 16]);
            if started.context("cannot run start_sweepers")? == 1 {
                return Ok(());
            }
            self.unload(Program::StartSweepers)?;
        }
        bail!("cannot start the timers that end idle flows: the kernel has no memory for them")
    }

    pub fn program(&mut self, program: Program) -> Result<Loaded<'_>> {
        let (fd, id) = match self.programs.entry(program) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(room) => room.insert(program.load(&mut self.ebpf)?),
        };
        Ok(Loaded {
            fd: (*fd).as_fd(),
            id: *id,
            name: program.name(),
        })
    }

    /// Has the next [`Self::program`] load a TC program anew. Links keep the instance that they have.
    pub fn unload(&mut self, program: Program) -> Result<()> {
        self.programs.remove(&program);
        if let Some(aya::programs::Program::SchedClassifier(loaded)) =
            self.ebpf.program_mut(program.name())
        {
            loaded.unload()?;
        }
        Ok(())
    }

    /// Has every attached TC program lead to this object's. Returns whether it had to.
    pub fn take_over_pipeline(&mut self, pins: &Pins) -> Result<bool> {
        let array = |wanted: &str| {
            let found = self.pinned.iter().find(|(name, _)| name == wanted);
            let (_, map) = found.with_context(|| format!("the eBPF object has no {wanted}"))?;
            ProgramArray::of(map)
        };
        let (pipeline, stages) = (array(PIPELINE)?, array(STAGES)?);
        let mut outdated = false;
        for (program, loaded) in &self.programs {
            if let Some(index) = self.half.index_of(*program) {
                outdated |= (stages.set(index, loaded))
                    .with_context(|| format!("cannot install {}", program.name()))?;
            }
        }
        self.caches.iter_mut().try_for_each(Cache::catch_up)?;
        let is_switched = (pipeline.set(0, &self.programs[&Program::TcDispatch]))
            .context("cannot install tc_dispatch")?;
        self.caches
            .drain(..)
            .try_for_each(|mut cache| cache.catch_up())?;
        self.half.other().clear(&stages, is_switched)?;
        if is_switched {
            state::move_format_2_counters(pins.root())?;
            // A program array is emptied when it loses its last pin, so not before.
            pins.unpin(DROPPED)?;
        }
        Ok(outdated || is_switched)
    }

    /// Pins again what someone has unpinned, and returns how many that were.
    pub fn restore_pins(&mut self, pins: &Pins) -> Result<u64> {
        pins.stamp_format()?;
        let programs = PINNED_PROGRAMS
            .into_iter()
            .filter_map(|program| Some((program.name(), self.programs.get(&program)?.0.as_fd())));
        let mut restored = 0;
        for (name, fd) in self
            .pinned
            .iter()
            .map(|(name, map)| (name.as_str(), map.fd().as_fd()))
            .chain(programs)
        {
            let path = pins.root().join(name);
            if !path.exists() {
                pins.pin(fd, &path)?;
                restored += 1;
            }
        }
        Ok(restored)
    }

    /// The task that carries the programs' debug messages into the log, if they are on.
    pub fn take_log(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let logger = self.log.take()?;
        let carry = async move {
            // SAFETY: the logger owns its descriptor, and never replaces it.
            let mut logger =
                unsafe { AsyncFd::register_with_interest(logger, Interest::READABLE) }?;
            loop {
                let mut ready = logger.readable_mut().await?;
                ready.get_inner_mut().flush();
                ready.clear_ready();
            }
        };
        Some(async {
            let Err::<std::convert::Infallible, std::io::Error>(error) = carry.await;
            warn!("the datapath's debug messages have stopped: {error}");
        })
    }
}

/// What a start loads before it touches anything. The programs that it leaves for later are small.
fn needed(options: &Options, constants: &Constants) -> Vec<Program> {
    let has_tunnel = constants.tunnel_device != 0;
    let stages = Stage::ALL
        .into_iter()
        .filter(move |&stage| stage == Stage::Serve || has_tunnel);
    (stages.flat_map(|stage| Family::ALL.map(|family| Program::Stage(stage, family))))
        .chain([Program::TcDispatch])
        .chain(PINNED_PROGRAMS)
        .chain((options.xdp != XdpMode::Off).then_some(Program::Xdp))
        .chain((options.socket_lb != Some(SocketLb::Off)).then_some(Program::SocketEvents))
        .collect()
}

/// Has the verifier judge the largest programs that an agent with these options may come to load: those with
/// the tunnel, while a flow table grows. Their maps are their own, and gone afterwards.
pub fn try_verifier(options: &Options) -> Result<()> {
    let constants = Constants {
        tunnel_device: u32::MAX,
        old_flow_size: [size_of::<Flow<V4>>(), size_of::<Flow<V6>>()].map(|size| size as u32),
        ..constants(options)?
    };
    let mut ebpf =
        (loader(options, &constants).load(OBJECT)).context("cannot create the eBPF maps")?;
    Program::load_all(&needed(options, &constants), &mut ebpf).map(drop)
}

/// aya's loader reads the kernel's BTF as it is made, if it can. We relocate nothing against that,
/// and parsing it would double the agent's peak memory, so it is made where it cannot.
fn loader<'a>(options: &Options, constants: &'a Constants) -> EbpfLoader<'a> {
    let make = || {
        // Where this is not allowed, only memory is lost.
        let _ = sys::forbid_reads_on_this_thread();
        EbpfLoader::new()
    };
    let mut loader = std::thread::scope(|scope| scope.spawn(make).join()).unwrap_or_default();
    let log_level = if options.debug_log {
        &(aya_log::Level::Debug as u8)
    } else {
        // aya rounds this up to a page.
        loader.map_max_entries("AYA_LOGS", 1);
        &0
    };
    loader
        .btf(None)
        .override_global(aya_log::LEVEL, log_level, true)
        .override_global("CONSTANTS", constants.as_bytes(), true);
    loader
}

pub fn pinned_maps() -> Result<Vec<String>> {
    Ok(shapes(&Sizes::at_ceilings(Limits::default()))?
        .into_iter()
        .map(|(name, _)| name)
        .chain(DROPPED.map(String::from))
        .collect())
}

/// Each map that is pinned, as this release wants it.
fn shapes(sizes: &Sizes) -> Result<Vec<(String, Shape)>> {
    let object = aya_obj::Object::parse(OBJECT).context("the embedded eBPF object is damaged")?;
    let pinned = object.maps.into_iter().filter(|(name, map)| {
        map.section_kind() == EbpfSectionKind::BtfMaps && !UNPINNED.contains(&migrate::stem(name))
    });
    Ok(pinned
        .map(|(name, map)| {
            let entries = sizes.of(&name).unwrap_or(map.max_entries());
            (
                name,
                Shape {
                    kind: map.map_type(),
                    key: map.key_size(),
                    value: map.value_size(),
                    entries,
                },
            )
        })
        .collect())
}
