//! Every map. A program may use 64 of them, and `cargo xtask verifier` holds each to 48.
//! The agent sets the sizes that are [`SIZED_BY_AGENT`] when it loads the object.

use core::ptr;

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_NOEXIST, bpf_sock};
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{
    Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, PerCpuHashMap, ProgramArray, RingBuf,
    SkStorage,
};
use aya_ebpf::helpers;
use aya_ebpf::macros::btf_map;
use proxy_common::failover::{Answers, Health, KEPT_SYNS, Syn};
use proxy_common::fast_path::{CELLS, Cell, Entry, Exclusion, Gate, MOST_EXCLUSIONS, Sample, WAYS};
use proxy_common::flow_table::{Flow, FlowCursor, IndexEntry, Leg, Sweeper};
use proxy_common::metadata::tc_index;
use proxy_common::tunnel::{LocalBackendKey, Peer};
use proxy_common::*;

const SIZED_BY_AGENT: usize = 1;

/// Takes memory as entries are added.
pub type Table<K, V, const SIZE: usize = SIZED_BY_AGENT> =
    HashMap<K, V, SIZE, { BPF_F_NO_PREALLOC as usize }>;

/// Access to a map's values. They stay allocated for as long as the program runs, and other CPUs
/// change them only in aligned words.
pub trait Lookup<K, V> {
    fn pointer(&self, key: &K) -> Option<*mut V>;

    #[inline(always)]
    fn find(&self, key: &K) -> Option<&'static mut V> {
        // SAFETY: the kernel returned the pointer, and the verifier checks each access through it.
        self.pointer(key).map(|value| unsafe { &mut *value })
    }

    #[inline(always)]
    fn holds(&self, key: &K) -> bool {
        self.pointer(key).is_some()
    }
}

impl<K, V, const SIZE: usize, const FLAGS: usize> Lookup<K, V> for HashMap<K, V, SIZE, FLAGS> {
    #[inline(always)]
    fn pointer(&self, key: &K) -> Option<*mut V> {
        self.get_ptr_mut(key)
    }
}

impl<K, V, const SIZE: usize> Lookup<K, V> for LruHashMap<K, V, SIZE> {
    #[inline(always)]
    fn pointer(&self, key: &K) -> Option<*mut V> {
        self.get_ptr_mut(key)
    }
}

impl<V, const SIZE: usize, const FLAGS: usize> Lookup<u32, V> for Array<V, SIZE, FLAGS> {
    #[inline(always)]
    fn pointer(&self, index: &u32) -> Option<*mut V> {
        self.get_ptr_mut(*index)
    }
}

impl<V, const SIZE: usize> Lookup<u32, V> for PerCpuArray<V, SIZE> {
    #[inline(always)]
    fn pointer(&self, index: &u32) -> Option<*mut V> {
        self.get_ptr_mut(*index)
    }
}

/// Adds or replaces an entry. Passed by value, the key and the value would be copied on the stack.
#[inline(always)]
pub fn put<K, V, const SIZE: usize>(cache: &LruHashMap<K, V, SIZE>, key: &K, value: &V) -> bool {
    cache.insert(key, value, 0).is_ok()
}

/// A value of all zeros, which is too large for the stack.
#[inline(always)]
pub fn zeros<V: Stored>() -> &'static V {
    static ZEROS: [u64; 16] = [0; _];
    const { assert!(size_of::<V>() <= size_of::<[u64; 16]>()) };
    // SAFETY: that is large and aligned enough, and what is stored in a map starts as zeros.
    unsafe { &*ZEROS.as_ptr().cast() }
}

/// A counter that comes into being at zero.
#[inline(always)]
pub fn counter<K, const SIZE: usize>(
    table: &Table<K, u64, SIZE>,
    key: &K,
) -> Option<&'static mut u64> {
    table.find(key).or_else(|| {
        // It fails if another CPU was quicker, which is as good.
        let _ = table.insert(key, 0, BPF_NOEXIST.into());
        table.find(key)
    })
}

/// Whether any prefix in a trie covers `key`.
#[inline(always)]
pub fn covers<K, const SIZE: usize>(trie: &LpmTrie<K, u8, SIZE>, key: K) -> bool {
    trie.get(&Key::new(8 * size_of::<K>() as u32, key))
        .is_some()
}

/// What a request from the tunnel may open a flow with.
#[repr(C)]
pub struct Arrival<A> {
    /// Its `service` is zero if it may not.
    pub frontend: Frontend,
    pub backend: Slot<A>,
    pub entry_node: A,
    /// The flow's first [`State`].
    pub state: u32,
}

/// A map's type that is the same in both families. An alias must use its parameter.
type Either<A, Map> = <A as Ignored>::For<Map>;

pub trait Ignored {
    type For<Map>;
}

impl<A> Ignored for A {
    type For<Map> = Map;
}

/// Declares each map twice, and [`Maps`] to reach the one of a family.
macro_rules! per_family {
    ($($(#[$doc:meta])* $name:ident($v4:tt, $v6:tt): $type:ty;)*) => {
        pub trait Maps: Address {
            $($(#[$doc])* fn $name() -> &'static per_family!(@with Self, $name);)*
        }
        $(
            #[expect(non_camel_case_types, reason = "named after its map")]
            pub type $name<A> = $type;
        )*
        per_family!(@declare V4, $($name $v4)*);
        per_family!(@declare V6, $($name $v6)*);
    };
    (@with $family:ty, $name:ident) => { $name<$family> };
    (@declare $family:ty, $($name:ident $pin:tt)*) => {
        impl Maps for $family {$(
            #[inline(always)]
            fn $name() -> &'static $name<Self> {
                #[btf_map(name = $pin)]
                static MAP: $name<$family> = <$name<$family>>::new();
                &MAP
            }
        )*}
    };
}

per_family! {
    frontends("frontends_v4", "frontends_v6"): Table<FrontendKey<A>, Frontend>;
    slots("slots_v4", "slots_v6"): Table<SlotKey, Slot<A>>;
    members("members_v4", "members_v6"): Table<BackendKey<A>, Member<A>>;
    source_ranges("source_ranges_v4", "source_ranges_v6"): LpmTrie<SourceRangeKey<A>, u8, SIZED_BY_AGENT>;
    addresses("addresses_v4", "addresses_v6"): Table<A, LocalAddress, 16384>;
    pod_ranges("pod_ranges_v4", "pod_ranges_v6"): LpmTrie<A, u8, 256>;
    flows("flows_v4", "flows_v6"): Table<Tuple<A>, Flow<A>>;
    legs("legs_v4", "legs_v6"): Table<Tuple<A>, Leg<A>>;
    /// The two above as an earlier run left them, while their flows move over.
    old_flows("old_flows_v4", "old_flows_v6"): Table<Tuple<A>, Flow<A>>;
    old_legs("old_legs_v4", "old_legs_v6"): Table<Tuple<A>, Leg<A>>;
    flow_index("flow_slots_v4", "flow_slots_v6"): Array<IndexEntry<A>, SIZED_BY_AGENT>;
    flow_cursors("flow_cursors_v4", "flow_cursors_v6"): Either<A, PerCpuArray<FlowCursor, 2>>;
    /// Spares most traffic the lookups in `flows_v*` and `legs_v*`. By [`Fingerprint::bucket`], two to a value.
    entry_counts("entry_counts_v4", "entry_counts_v6"): Either<A, Array<[u32; 2], { FILTER_BUCKETS as usize / 2 }>>;
    sweeper("sweeper_v4", "sweeper_v6"): Either<A, Array<Sweeper, 1>>;
    /// The flag only aligns its values to cache lines.
    fast_path("fast_path_v4", "fast_path_v6"): Array<Entry<A>, SIZED_BY_AGENT, { BPF_F_MMAPABLE as usize }>;
    fast_path_tags("fast_path_tags_v4", "fast_path_tags_v6"): Either<A, Array<[u16; WAYS], SIZED_BY_AGENT>>;
    samples("samples_v4", "samples_v6"): PerCpuArray<Sample<A>, 1>;
    connections("connections_v4", "connections_v6"): Table<BackendKey<A>, u64>;
    affinity("affinity_v4", "affinity_v6"): LruHashMap<AffinityKey<A>, Affinity<A>, SIZED_BY_AGENT>;
    health("health_v4", "health_v6"): LruHashMap<BackendKey<A>, Health<A>, SIZED_BY_AGENT>;
    answers("answers_v4", "answers_v6"): LruHashMap<BackendKey<A>, Answers, SIZED_BY_AGENT>;
    /// When the connections to each backend that has left are to be reset.
    #[expect(dead_code, reason = "only the agent reads it")]
    draining("draining_v4", "draining_v6"): Table<BackendKey<A>, u32>;

    /// The replies of connections that kube-proxy has left in IPVS, and until when.
    ipvs_tuples("ipvs_tuples_v4", "ipvs_tuples_v6"): Table<Tuple<A>, u32>;
    nodes("nodes_v4", "nodes_v6"): Table<A, Peer<A>>;
    /// Where a request from the tunnel may go.
    local_backends("local_backends_v4", "local_backends_v6"): Table<LocalBackendKey, Slot<A>>;
    /// UDP to a frontend that opens no flow, and when it was last used: a reply that the node or a pod waits
    /// for, or a request that conntrack has translated since before its device had programs. In TCP, the
    /// replies of a connection that is no flow's.
    expected("expected_v4", "expected_v6"): LruHashMap<Tuple<A>, u32, SIZED_BY_AGENT>;
    datagrams("datagrams_v4", "datagrams_v6"): LruHashMap<DatagramKey<A>, Datagram, SIZED_BY_AGENT>;
}

/// Holds `tc_dispatch`.
#[btf_map(name = "pipeline")]
pub static PIPELINE: ProgramArray<1> = ProgramArray::new();

/// The running object's [`Stage`]s in one half, and room for the next object's in the other.
#[btf_map(name = "stages")]
pub static STAGES: ProgramArray<{ 2 * Stage::PER_OBJECT as usize }> = ProgramArray::new();

/// Until when an agent is known to run, in [`ticks`]. Zero if none has said.
#[btf_map(name = "lease")]
pub static LEASE: Array<u32, 1> = Array::new();

#[btf_map(name = "fast_path_gate")]
pub static FAST_PATH_GATE: Array<Gate, 1> = Array::new();

#[btf_map(name = "fast_path_cells")]
pub static FAST_PATH_CELLS: Array<Cell, { CELLS as usize }> = Array::new();

#[btf_map(name = "fast_path_rules")]
pub static FAST_PATH_RULES: Array<Exclusion, { MOST_EXCLUSIONS as usize }> = Array::new();

#[btf_map(name = "syns")]
pub static SYNS: Array<Syn, { KEPT_SYNS as usize }> = Array::new();

/// The flows of the requests that are on their way through the stack: see [`crate::flow::departure`].
#[btf_map(name = "departures")]
pub static DEPARTURES: Array<u32, { tc_index::DEPARTURE as usize + 1 }> = Array::new();

#[btf_map(name = "services")]
pub static SERVICES: Table<ServiceId, Service> = Table::new();

#[btf_map(name = "service_totals")]
pub static SERVICE_TOTALS: PerCpuHashMap<
    ServiceId,
    ServiceTotals,
    SIZED_BY_AGENT,
    { BPF_F_NO_PREALLOC as usize },
> = PerCpuHashMap::new();

/// Spares most traffic the lookups in `frontends_v*`.
#[btf_map(name = "frontend_ports")]
pub static FRONTEND_PORTS: Array<u8, 65536> = Array::new();

/// Likewise for ranges, by [`port_range::mark_of`] an address.
#[btf_map(name = "range_addresses")]
pub static RANGE_ADDRESSES: Array<u8, { port_range::MARKS as usize }> = Array::new();

/// Whom backends have lately served: a hash of the two, at the place that its top bits give.
#[btf_map(name = "served")]
pub static SERVED: Array<u64, { 1 << SERVED_BITS }> = Array::new();
pub const SERVED_BITS: u32 = 13;

/// The tuples of other UDP: see [`crate::open::datagrams`].
#[btf_map(name = "other_datagrams")]
pub static OTHER_DATAGRAMS: Array<OtherDatagram, OTHER_DATAGRAMS_KEPT> = Array::new();
pub const OTHER_DATAGRAMS_KEPT: usize = 1 << 14;

/// At the place that the low bits of `hash` give.
#[repr(C)]
pub struct OtherDatagram {
    pub hash: u32,
    /// In jiffies.
    pub seen: u32,
    /// The hash of its addresses alone.
    pub hosts: u32,
}

/// What `other_datagrams` has had no room for, by the cache line.
#[btf_map(name = "displaced_datagrams")]
pub static DISPLACED_DATAGRAMS: Array<[u16; 32], DISPLACED_LINES> = Array::new();
pub const DISPLACED_LINES: usize = 1 << 13;

#[btf_map(name = "waiting")]
pub static WAITING: LruHashMap<WaitingKey, u32, SIZED_BY_AGENT> = LruHashMap::new();

#[btf_map(name = "backend_totals")]
pub static BACKEND_TOTALS: Table<BackendKey<V6>, BackendTotals, { COUNTED_BACKENDS as usize }> =
    Table::new();

#[btf_map(name = "maglev")]
pub static MAGLEV: Table<SlotKey, MaglevChunk> = Table::new();

#[btf_map(name = "cursors")]
pub static CURSORS: Table<CursorKey, u64> = Table::new();

/// Declared here, though no program reads it, so that it has BTF like the rest.
#[btf_map(name = "names")]
pub static NAMES: Table<ServiceId, ServiceName> = Table::new();

#[btf_map(name = "devices")]
pub static DEVICES: Table<u32, Device, 16384> = Table::new();

/// The netns of each pod on a bridge, by its Ethernet address: a route names only the bridge.
#[btf_map(name = "bridged_pods")]
pub static BRIDGED_PODS: Table<[u8; 6], u32, 4096> = Table::new();

#[btf_map(name = "settings")]
pub static SETTINGS: Array<Settings, 1> = Array::new();

#[btf_map(name = "early_fragments")]
pub static EARLY_FRAGMENTS: Array<FragmentRing, 1> = Array::new();

#[btf_map(name = "counters")]
pub static COUNTERS: PerCpuArray<u64, MAX_COUNTERS> = PerCpuArray::new();

#[btf_map(name = "trace_filter")]
pub static TRACE_FILTER: Array<Tracing, 1> = Array::new();

#[btf_map(name = "trace_events")]
pub static TRACE_EVENTS: RingBuf<TraceEvent, { 1 << 18 }> = RingBuf::new();

#[btf_map(name = "sockets")]
pub static SOCKETS: SkStorage<PickedSocket> = SkStorage::new();

/// The sockets that `--loopback-fallback` has sent to 127.0.0.1, with their port.
#[btf_map(name = "fallen_back")]
pub static FALLEN_BACK: SkStorage<u16> = SkStorage::new();

/// What `storage` holds for a socket. The kernel frees it with the socket.
#[inline(always)]
pub fn stored_with<T>(
    storage: &SkStorage<T>,
    socket: *mut bpf_sock,
    create: bool,
) -> Option<&'static mut T> {
    let map = ptr::from_ref(storage).cast_mut().cast();
    // SAFETY: the verifier checks the socket, and the map's values stay allocated while the program runs.
    unsafe {
        helpers::bpf_sk_storage_get(map, socket.cast(), ptr::null_mut(), create.into())
            .cast::<T>()
            .as_mut()
    }
}

/// Room for a pick in a socket hook, after a word that says whether it is taken: such a hook can be preempted
/// by another on its CPU.
#[btf_map(name = "socket_scratch")]
pub static SOCKET_SCRATCH: PerCpuArray<[u64; SOCKET_SCRATCH_WORDS], { SOCKET_SCRATCHES as usize }> =
    PerCpuArray::new();
pub const SOCKET_SCRATCHES: u32 = 4;
pub const SOCKET_SCRATCH_WORDS: usize = 96;

/// Who runs a program. On Linux 6.1 a packet may interrupt the agent, so each has its own `scratch` and
/// its own cursor.
#[derive(Clone, Copy)]
pub enum Caller {
    Packet,
    Agent,
}

const SCRATCH_WORDS: usize = 160;

/// A value for each [`Caller`], then for [`arrival`] in each family, and for [`spare_scratch`].
#[btf_map(name = "scratch")]
static SCRATCH: PerCpuArray<[u64; SCRATCH_WORDS], 5> = PerCpuArray::new();

/// For the packet that this CPU has last taken from the tunnel.
#[inline(always)]
pub fn arrival<A: Address>() -> Option<&'static mut Arrival<A>> {
    // SAFETY: the value is only ever of this type, which may start as zeros.
    unsafe { scratch_at(2 + A::FAMILY.index()) }
}

/// Room for what does not fit on the 512-byte stack. It holds what the last user left.
///
/// # Safety
///
/// Each field must be written before it is read, and no other reference from here may be in use.
/// Only packet programs may call it: they are not preempted.
#[inline(always)]
pub unsafe fn scratch<T>() -> Option<&'static mut T> {
    // SAFETY: the caller answers for it.
    unsafe { scratch_of(Caller::Packet) }
}

/// For what is needed while [`scratch`] is in use.
///
/// # Safety
///
/// As for that.
#[inline(always)]
pub unsafe fn spare_scratch<T>() -> Option<&'static mut T> {
    // SAFETY: the caller answers for it.
    unsafe { scratch_at(4) }
}

/// # Safety
///
/// As for [`scratch`], but any program may call it.
#[inline(always)]
pub unsafe fn scratch_of<T>(caller: Caller) -> Option<&'static mut T> {
    // SAFETY: the caller answers for it.
    unsafe { scratch_at(caller as u32) }
}

/// # Safety
///
/// What is read must be valid for a `T`.
#[inline(always)]
unsafe fn scratch_at<T>(index: u32) -> Option<&'static mut T> {
    const { assert!(size_of::<T>() <= 8 * SCRATCH_WORDS && align_of::<T>() <= 8) };
    // SAFETY: the value is this CPU's own, and large and aligned enough.
    SCRATCH
        .pointer(&index)
        .map(|words| unsafe { &mut *words.cast() })
}
