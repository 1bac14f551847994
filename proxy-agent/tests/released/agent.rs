//! What `proxy_agent` released, by module.

mod agent {
    use proxy_agent::agent::run;
    use proxy_agent::config::Config;
    use std::convert::Infallible;

    async fn call_run(config: &Config) -> anyhow::Result<Infallible> { run(config).await }
}

mod agent_inquiry {
    use proxy_agent::agent::inquiry::{Answer, Inquiry, ask, serve};
    use proxy_agent::model::{Exclusion, Model, ObjectName, PortName};
    use proxy_common::SetKind;
    use serde::Serialize;
    use serde::de::DeserializeOwned;
    use std::convert::Infallible;
    use std::net::SocketAddr;
    use std::path::Path;

    fn answer_fields(Answer { left_out, closed_because }: Answer) { let _: (Vec<(SocketAddr, Exclusion)>, Option<String>) = (left_out, closed_because); }
    fn answer_traits(it: Answer) -> impl Default + DeserializeOwned + Send + Serialize + Sync { it }
    fn inquiry_answer(this: Inquiry, model: &Model) { Inquiry::answer(this, model) }
    fn inquiry_traits(it: Inquiry) -> impl Send + Sync { it }
    fn call_ask(pin_path: &Path, service: &ObjectName, port: &PortName, set: SetKind) -> anyhow::Result<Answer> { ask(pin_path, service, port, set) }
    async fn call_serve(pin_path: &Path, inquiries: tokio::sync::mpsc::Sender<Inquiry>) -> Infallible { serve(pin_path, inquiries).await }
}

mod agent_memory {
    use proxy_agent::agent::memory::configure;

    fn call_configure() { configure() }
}

mod cli {
    use clap::{Args, FromArgMatches};
    use proxy_agent::cli::{Pins, block_on, main};
    use std::path::PathBuf;
    use std::process::ExitCode;

    fn pins_fields(Pins { pin_path }: Pins) { let _: PathBuf = pin_path; }
    fn pins_traits(it: Pins) -> impl Args + FromArgMatches + Send + Sync { it }
    fn call_block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> { block_on::<T>(future) }
    fn call_main() -> ExitCode { main() }
}

mod config {
    use clap::{Args, FromArgMatches};
    use proxy_agent::config::{Action, Config, DEFAULT_PIN_PATH, Flags, Note, Servers, Source, Startup, changed, normalize};
    use proxy_agent::conntrack::Settings;
    use proxy_agent::datapath::Options;
    use proxy_common::Scheduler;
    use std::ffi::OsString;
    use std::fmt::{Debug, Display};
    use std::net::{IpAddr, SocketAddr};
    use std::path::PathBuf;
    use std::time::Duration;

    fn action_variants(it: Action) { match it { Action::WriteConfig { path, text } => { let _: (PathBuf, String) = (path, text); } Action::Run | Action::InitOnly | Action::Cleanup => {} } }
    fn action_traits(it: Action) -> impl Clone + Debug + Eq + PartialEq + Send + Sync { it }
    fn config_fields(Config { node_name, node_address, source, datapath, scheduler, prefer_local, sync_period, remove_kube_proxy_rules, servers }: Config) { let _: (String, Option<IpAddr>, Source, Options, Scheduler, bool, Duration, bool, Servers) = (node_name, node_address, source, datapath, scheduler, prefer_local, sync_period, remove_kube_proxy_rules, servers); }
    fn config_traits(it: Config) -> impl Clone + Debug + Eq + PartialEq + Send + Sync { it }
    const _: &str = DEFAULT_PIN_PATH;
    fn flags_resolve(this: &Flags) -> anyhow::Result<(Startup, Vec<Note>)> { Flags::resolve(this) }
    fn flags_traits(it: Flags) -> impl Args + Clone + Debug + Default + FromArgMatches + Send + Sync { it }
    fn note_variants(it: Note) { match it { Note::NoMeaning(field0) => { let _: String = field0; } Note::OtherMode(field0) => { let _: String = field0; } Note::Overridden { flag, field } => { let _: (&'static str, &'static str) = (flag, field); } Note::UnknownField { path, similar } => { let _: (String, Option<&'static str>) = (path, similar); } Note::Advice(field0) => { let _: &'static str = field0; } } }
    fn note_traits(it: Note) -> impl Clone + Debug + Display + Eq + PartialEq + Send + Sync { it }
    fn servers_fields(Servers { health, metrics, hard_fail, proxy_mode }: Servers) { let _: (Option<SocketAddr>, Option<SocketAddr>, bool, &'static str) = (health, metrics, hard_fail, proxy_mode); }
    fn servers_traits(it: Servers) -> impl Clone + Debug + Eq + PartialEq + Send + Sync { it }
    fn source_variants(it: Source) { match it { Source::Api { kubeconfig, master } => { let _: (Option<PathBuf>, Option<String>) = (kubeconfig, master); } Source::Files(field0) => { let _: PathBuf = field0; } } }
    fn source_traits(it: Source) -> impl Clone + Debug + Eq + PartialEq + Send + Sync { it }
    fn startup_fields(Startup { action, config, conntrack, logging, oom_score, file }: Startup) { let _: (Action, Config, Settings, proxy_agent::logging::Settings, i32, Option<PathBuf>) = (action, config, conntrack, logging, oom_score, file); }
    fn startup_traits(it: Startup) -> impl Clone + Debug + Eq + PartialEq + Send + Sync { it }
    async fn call_changed(flags: &Flags, current: &Startup) { changed(flags, current).await }
    fn call_normalize(argument: OsString) -> OsString { normalize(argument) }
}

mod config_parse {
    use ipnet::IpNet;
    use proxy_agent::config::parse::{cidrs, duration, ip, list, one_of, scheduler, socket_address, switch};
    use proxy_common::Scheduler;
    use std::net::{IpAddr, SocketAddr};
    use std::time::Duration;

    fn call_cidrs(text: &str) -> Result<Vec<IpNet>, String> { cidrs(text) }
    fn call_duration(text: &str) -> Result<Duration, String> { duration(text) }
    fn call_ip(text: &str) -> Result<IpAddr, String> { ip(text) }
    fn call_list(text: &str) -> impl Iterator<Item = &str> { list(text) }
    fn call_one_of<T: Copy>(choices: &[(&str, T)], text: &str) -> Result<T, String> { one_of::<T>(choices, text) }
    fn call_scheduler(text: &str) -> Result<Scheduler, String> { scheduler(text) }
    fn call_socket_address(text: &str, default_port: u16) -> Result<SocketAddr, String> { socket_address(text, default_port) }
    fn call_switch(text: &str) -> Result<bool, String> { switch(text) }
}

mod conntrack {
    use proxy_agent::conntrack::Settings;
    use proxy_common::Timeouts;
    use std::fmt::Debug;
    use std::path::PathBuf;
    use std::time::Duration;

    fn settings_fields(Settings { root, max_per_core, min, tcp_established, tcp_close_wait, udp, udp_stream, tcp_be_liberal }: Settings) { let _: (PathBuf, u32, u32, Duration, Duration, Duration, Duration, bool) = (root, max_per_core, min, tcp_established, tcp_close_wait, udp, udp_stream, tcp_be_liberal); }
    fn settings_apply(this: &Settings) -> Vec<anyhow::Error> { Settings::apply(this) }
    fn settings_flow_timeouts(this: &Settings) -> Timeouts { Settings::flow_timeouts(this) }
    fn settings_traits(it: Settings) -> impl Clone + Debug + Default + Eq + PartialEq + Send + Sync { it }
}

mod conntrack_reservations {
    use proxy_agent::conntrack::reservations::{follow, refresh};
    use std::convert::Infallible;
    use std::path::{Path, PathBuf};
    use std::time::Duration;

    async fn call_follow(pin_path: PathBuf, period: Duration, ready: impl FnOnce()) -> anyhow::Result<Infallible> { follow(pin_path, period, ready).await }
    fn call_refresh(pin_path: &Path) -> anyhow::Result<()> { refresh(pin_path) }
}

mod datapath {
    use ipnet::IpNet;
    use prometheus_client::registry::Registry;
    use proxy_agent::datapath::{Check, Claim, Counters, Datapath, DriftCheck, Entry, Limits, NodeNetwork, NodePortAddresses, Options, PinnedMaps, PodDetection, Prefix, Program, Programmer, Reading, Severity, SocketLb, StoredAddress, Table, XdpMode, classify, cleanup, count_connections, has_links, live_flows, preflight, read_counters, set_draining, unless_gone};
    use proxy_agent::model::{ObjectName, ServicePort};
    use proxy_agent::plan::{Applied, Map, Maps};
    use proxy_common::{Address, Client, Counter, Family, ServiceId, Stored, Timeouts};
    use std::convert::Infallible;
    use std::fmt::Debug;
    use std::hash::Hash;
    use std::net::IpAddr;
    use std::os::fd::BorrowedFd;
    use std::path::{Path, PathBuf};
    use std::sync::Arc;
    use std::time::Duration;
    use tokio::sync::Notify;
    use zerocopy::TryFromBytes;

    fn check_fields(Check { name, severity, detail }: Check) { let _: (&'static str, Severity, String) = (name, severity, detail); }
    fn check_traits(it: Check) -> impl Clone + Debug + Send + Sync { it }
    fn claim_claim(root: &Path) -> anyhow::Result<Claim> { Claim::claim(root) }
    fn claim_root(this: &Claim) -> &Path { Claim::root(this) }
    fn claim_links(this: &Claim) -> PathBuf { Claim::links(this) }
    fn claim_retired(this: &Claim) -> PathBuf { Claim::retired(this) }
    fn claim_spent(this: &Claim) -> PathBuf { Claim::spent(this) }
    fn claim_stamp_format(this: &Claim) -> anyhow::Result<()> { Claim::stamp_format(this) }
    fn claim_pin(this: &Claim, object: BorrowedFd<'_>, path: &Path) -> anyhow::Result<()> { Claim::pin(this, object, path) }
    fn claim_remove(this: Claim, maps: &[String]) -> anyhow::Result<()> { Claim::remove(this, maps) }
    fn claim_traits(it: Claim) -> impl Send + Sync { it }
    fn counters_get(this: &Counters, counter: Counter) -> u64 { Counters::get(this, counter) }
    fn counters_flows(this: &Counters, family: Family) -> u64 { Counters::flows(this, family) }
    fn counters_traits(it: Counters) -> impl Send + Sync { it }
    fn datapath_open(options: &Options) -> anyhow::Result<Datapath> { Datapath::open(options) }
    fn datapath_attach(this: &mut Datapath, node: Option<&NodeNetwork>) -> anyhow::Result<()> { Datapath::attach(this, node) }
    async fn datapath_follow(this: Datapath, node: tokio::sync::watch::Receiver<Option<NodeNetwork>>, sync_period: Duration, repairs: prometheus_client::metrics::counter::Counter) -> anyhow::Result<Infallible> { Datapath::follow(this, node, sync_period, repairs).await }
    fn datapath_program(this: &mut Datapath, program: Program) -> anyhow::Result<BorrowedFd<'_>> { Datapath::program(this, program) }
    fn datapath_traits(it: Datapath) -> impl Send + Sync { it }
    fn drift_check_read(this: DriftCheck) -> anyhow::Result<Reading> { DriftCheck::read(this) }
    fn drift_check_traits(it: DriftCheck) -> impl Send + Sync { it }
    fn entry_implies<T: Entry>(it: T) -> impl Stored + TryFromBytes { it }
    fn limits_fields(Limits { services, endpoints, flows }: Limits) { let _: (u32, u32, u32) = (services, endpoints, flows); }
    fn limits_traits(it: Limits) -> impl Clone + Copy + Debug + Default + Eq + PartialEq + Send + Sync { it }
    fn node_network_fields(NodeNetwork { primary_addresses, pod_cidrs }: NodeNetwork) { let _: (Vec<IpAddr>, Vec<IpNet>) = (primary_addresses, pod_cidrs); }
    fn node_network_traits(it: NodeNetwork) -> impl Clone + Debug + Default + Eq + PartialEq + Send + Sync { it }
    fn node_port_addresses_variants(it: NodePortAddresses) { match it { NodePortAddresses::Within(field0) => { let _: Vec<IpNet> = field0; } NodePortAddresses::All | NodePortAddresses::Primary => {} } }
    fn node_port_addresses_traits(it: NodePortAddresses) -> impl Clone + Debug + Default + Eq + PartialEq + Send + Sync { it }
    fn options_fields(Options { pin_path, cgroup_root, xdp, socket_lb, loopback_fallback, masquerade_all, pod_detection, node_port_addresses, localhost_node_ports, timeouts, limits, debug_log }: Options) { let _: (PathBuf, Option<PathBuf>, XdpMode, Option<SocketLb>, bool, bool, PodDetection, NodePortAddresses, bool, Timeouts, Limits, bool) = (pin_path, cgroup_root, xdp, socket_lb, loopback_fallback, masquerade_all, pod_detection, node_port_addresses, localhost_node_ports, timeouts, limits, debug_log); }
    fn options_traits(it: Options) -> impl Clone + Debug + Eq + PartialEq + Send + Sync { it }
    fn pinned_maps_open(pin_path: &Path) -> anyhow::Result<PinnedMaps> { PinnedMaps::open(pin_path) }
    fn pinned_maps_capacities(this: &PinnedMaps) -> impl Iterator<Item = (Map, u32)> { PinnedMaps::capacities(this) }
    fn pinned_maps_traits(it: PinnedMaps) -> impl Maps + Send + Sync { it }
    fn pod_detection_variants(it: PodDetection) { match it { PodDetection::ClusterCidr(field0) => { let _: Vec<IpNet> = field0; } PodDetection::BridgeInterface(field0) => { let _: String = field0; } PodDetection::InterfaceNamePrefix(field0) => { let _: String = field0; } PodDetection::NodeCidr => {} } }
    fn pod_detection_traits(it: PodDetection) -> impl Clone + Debug + Eq + PartialEq + Send + Sync { it }
    fn prefix_fields<K>(Prefix { bits, key }: Prefix<K>) { let _: (u32, K) = (bits, key); }
    fn prefix_traits(it: Prefix<u32>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn program_variants(it: Program) { match it { Program::TcIngress | Program::TcEgress | Program::TcIngressRaw | Program::TcEgressRaw | Program::TcServe | Program::Xdp | Program::AdoptFlow | Program::Connect4 | Program::Connect6 | Program::PeerName4 | Program::PeerName6 => {} } }
    fn program_name(this: Program) -> &'static str { Program::name(this) }
    fn program_traits(it: Program) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Sync { it }
    fn programmer_open(pin_path: &Path, registry: &mut Registry) -> anyhow::Result<Programmer> { Programmer::open(pin_path, registry) }
    fn programmer_apply(this: &mut Programmer, changes: impl IntoIterator<Item = (ObjectName, Vec<ServicePort>)>) -> Applied { Programmer::apply(this, changes) }
    fn programmer_owed(this: &Programmer) -> Vec<ObjectName> { Programmer::owed(this) }
    fn programmer_services(this: &Programmer) -> Vec<ObjectName> { Programmer::services(this) }
    fn programmer_drift_repairs(this: &Programmer) -> prometheus_client::metrics::counter::Counter { Programmer::drift_repairs(this) }
    fn programmer_frontend_changes(this: &Programmer) -> Arc<Notify> { Programmer::frontend_changes(this) }
    fn programmer_start_check(this: &mut Programmer) -> DriftCheck { Programmer::start_check(this) }
    fn programmer_finish_check(this: &mut Programmer, reading: Reading) -> anyhow::Result<()> { Programmer::finish_check(this, reading) }
    fn programmer_traits(it: Programmer) -> impl Send + Sync { it }
    fn reading_traits(it: Reading) -> impl Send + Sync { it }
    fn severity_variants(it: Severity) { match it { Severity::Fine | Severity::Warning | Severity::Fatal => {} } }
    fn severity_traits(it: Severity) -> impl Clone + Copy + Debug + Eq + PartialEq + Send + Sync { it }
    fn socket_lb_variants(it: SocketLb) { match it { SocketLb::Off | SocketLb::Host | SocketLb::All => {} } }
    fn socket_lb_traits(it: SocketLb) -> impl Clone + Copy + Debug + Eq + PartialEq + Send + Sync { it }
    fn stored_address_implies<T: StoredAddress>(it: T) -> impl Address + TryFromBytes { it }
    fn table_open<K: Entry, V: Entry>(pin_path: &Path, name: &str) -> anyhow::Result<Table<K, V>> { Table::<K, V>::open(pin_path, name) }
    fn table_open_family<K: Entry, V: Entry>(pin_path: &Path, stem: &str, family: Family) -> anyhow::Result<Table<K, V>> { Table::<K, V>::open_family(pin_path, stem, family) }
    fn table_name<K: Entry, V: Entry>(this: &Table<K, V>) -> &str { Table::<K, V>::name(this) }
    fn table_capacity<K: Entry, V: Entry>(this: &Table<K, V>) -> u32 { Table::<K, V>::capacity(this) }
    fn table_get<K: Entry, V: Entry>(this: &Table<K, V>, key: &K) -> std::io::Result<Option<V>> { Table::<K, V>::get(this, key) }
    fn table_put<K: Entry, V: Entry>(this: &Table<K, V>, key: &K, value: &V) -> std::io::Result<()> { Table::<K, V>::put(this, key, value) }
    fn table_delete<K: Entry, V: Entry>(this: &Table<K, V>, key: &K) -> std::io::Result<()> { Table::<K, V>::delete(this, key) }
    fn table_delete_raw<K: Entry, V: Entry>(this: &Table<K, V>, key: &[u8]) -> std::io::Result<()> { Table::<K, V>::delete_raw(this, key) }
    fn table_scan<K: Entry, V: Entry>(this: &Table<K, V>, visit: impl FnMut(K, V)) -> std::io::Result<Vec<Vec<u8>>> { Table::<K, V>::scan(this, visit) }
    fn table_entries<K: Entry, V: Entry>(this: &Table<K, V>) -> std::io::Result<Vec<(K, V)>> { Table::<K, V>::entries(this) }
    fn table_traits(it: Table<u32, u32>) -> impl Send + Sync { it }
    fn xdp_mode_variants(it: XdpMode) { match it { XdpMode::Off | XdpMode::Native | XdpMode::Generic => {} } }
    fn xdp_mode_traits(it: XdpMode) -> impl Clone + Copy + Debug + Default + Eq + PartialEq + Send + Sync { it }
    fn call_classify(pin_path: &Path, client: IpAddr) -> anyhow::Result<Client> { classify(pin_path, client) }
    fn call_cleanup(pin_path: &Path) -> anyhow::Result<()> { cleanup(pin_path) }
    fn call_count_connections(pin_path: &Path, services: &[ServiceId]) -> anyhow::Result<()> { count_connections(pin_path, services) }
    fn call_has_links(root: &Path) -> bool { has_links(root) }
    fn call_live_flows(pin_path: &Path) -> anyhow::Result<usize> { live_flows(pin_path) }
    fn call_preflight(options: &Options) -> Vec<Check> { preflight(options) }
    fn call_read_counters(pin_path: &Path) -> anyhow::Result<Counters> { read_counters(pin_path) }
    fn call_set_draining(pin_path: &Path, draining: bool) -> anyhow::Result<()> { set_draining(pin_path, draining) }
    fn call_unless_gone(result: std::io::Result<()>) -> std::io::Result<()> { unless_gone(result) }
}

mod datapath_on_link {
    use proxy_agent::datapath::on_link::{follow, remove_all};
    use std::convert::Infallible;
    use std::path::PathBuf;
    use std::sync::Arc;
    use std::time::Duration;
    use tokio::sync::Notify;

    async fn call_follow(pin_path: PathBuf, frontend_changes: Arc<Notify>, sync_period: Duration, repairs: prometheus_client::metrics::counter::Counter) -> anyhow::Result<Infallible> { follow(pin_path, frontend_changes, sync_period, repairs).await }
    fn call_remove_all() -> anyhow::Result<()> { remove_all() }
}

mod datapath_sys {
    use aya::maps::{MapData, MapType};
    use proxy_agent::datapath::sys::{AttachType, LinkInfo, RawMap, create_link, detach_link, forbid_reads_on_this_thread, link_info, namespace_cookie, open_pin, pin, run_program, update_link};
    use std::fmt::Debug;
    use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
    use std::path::Path;

    fn attach_type_variants(it: AttachType) { match it { AttachType::Connect4 | AttachType::Connect6 | AttachType::PeerName4 | AttachType::PeerName6 | AttachType::Xdp | AttachType::TcxIngress | AttachType::TcxEgress => {} } }
    fn attach_type_traits(it: AttachType) -> impl Clone + Copy + Debug + Eq + PartialEq + Send + Sync { it }
    fn link_info_fields(LinkInfo { program, target, .. }: LinkInfo) { let _: (u32, [u8; 8]) = (program, target); }
    fn link_info_traits(it: LinkInfo) -> impl Default + Send + Sync { it }
    const _: unsafe fn(BorrowedFd<'static>, usize, usize) -> RawMap<'static> = RawMap::<'static>::new;
    fn raw_map_of<'a>(map: &'a MapData) -> anyhow::Result<RawMap<'a>> { RawMap::<'a>::of(map) }
    fn raw_map_lookup<'a>(this: RawMap<'a>, key: &[u8], value: &mut [u8]) -> std::io::Result<bool> { RawMap::<'a>::lookup(this, key, value) }
    fn raw_map_update<'a>(this: RawMap<'a>, key: &[u8], value: &[u8], flags: u64) -> std::io::Result<()> { RawMap::<'a>::update(this, key, value, flags) }
    fn raw_map_delete<'a>(this: RawMap<'a>, key: &[u8]) -> std::io::Result<bool> { RawMap::<'a>::delete(this, key) }
    fn raw_map_visit<'a>(this: RawMap<'a>, kind: MapType, visit: impl FnMut(&[u8], &[u8])) -> std::io::Result<()> { RawMap::<'a>::visit(this, kind, visit) }
    fn raw_map_traits(it: RawMap<'static>) -> impl Clone + Copy + Send + Sync { it }
    fn call_create_link(program: BorrowedFd<'_>, target: u32, kind: AttachType, flags: u32) -> std::io::Result<OwnedFd> { create_link(program, target, kind, flags) }
    fn call_detach_link(link: BorrowedFd<'_>) -> std::io::Result<()> { detach_link(link) }
    fn call_forbid_reads_on_this_thread() -> std::io::Result<()> { forbid_reads_on_this_thread() }
    fn call_link_info(link: BorrowedFd<'_>) -> std::io::Result<LinkInfo> { link_info(link) }
    fn call_namespace_cookie(socket: &impl AsRawFd) -> std::io::Result<u64> { namespace_cookie(socket) }
    fn call_open_pin(path: &Path) -> std::io::Result<OwnedFd> { open_pin(path) }
    fn call_pin(object: BorrowedFd<'_>, path: &Path) -> std::io::Result<()> { pin(object, path) }
    fn call_run_program(program: BorrowedFd<'_>, input: &[u8]) -> std::io::Result<u32> { run_program(program, input) }
    fn call_update_link(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> std::io::Result<()> { update_link(link, program) }
}

mod document {
    use proxy_agent::document::{Error, Fault, MAX_ALIASED_NODES, MAX_DEPTH, Scalar, or_default, parse, read};
    use serde::{Deserialize, Deserializer};
    use serde::de::DeserializeOwned;
    use std::fmt::{Debug, Display};
    use std::path::{Path, PathBuf};

    fn error_fields(Error { path, fault }: Error) { let _: (PathBuf, Fault) = (path, fault); }
    fn error_traits(it: Error) -> impl Debug + Display + Send + Sync + std::error::Error { it }
    fn fault_variants(it: Fault) { match it { Fault::Unreadable(field0) => { let _: std::io::Error = field0; } Fault::TooLarge(field0) => { let _: u64 = field0; } Fault::Invalid(field0) => { let _: String = field0; } } }
    fn fault_traits(it: Fault) -> impl Debug + Display + From<std::io::Error> + Send + Sync + std::error::Error { it }
    const _: usize = MAX_ALIASED_NODES;
    const _: usize = MAX_DEPTH;
    fn scalar_fields<T>(Scalar(field0): Scalar<T>) { let _: T = field0; }
    fn scalar_traits(it: Scalar<u32>) -> impl Clone + Copy + Debug + Default + DeserializeOwned + Eq + PartialEq + Send + Sync { it }
    fn call_or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> { or_default::<D, T>(deserializer) }
    fn call_parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<Vec<T>, Fault> { parse::<T>(bytes) }
    fn call_read<T: DeserializeOwned>(path: &Path, max_mib: u64) -> Result<Vec<T>, Error> { read::<T>(path, max_mib) }
}

mod events {
    use kube::Client;
    use prometheus_client::registry::Registry;
    use proxy_agent::events::{Outbox, Report, Reporter, Subject};
    use proxy_agent::model::{ObjectName, Problem};
    use std::fmt::{Debug, Display};
    use std::hash::Hash;
    use std::path::Path;
    use std::sync::Arc;

    fn outbox_spawn(client: Client, node_name: &str) -> Outbox { Outbox::spawn(client, node_name) }
    fn outbox_traits(it: Outbox) -> impl Send + Sync { it }
    fn report_fields(Report { subject, problems, .. }: Report) { let _: (Subject, Vec<Problem>) = (subject, problems); }
    fn report_new(subject: Subject, uid: &str, problems: Vec<Problem>) -> Report { Report::new(subject, uid, problems) }
    fn report_traits(it: Report) -> impl Debug + Send + Sync { it }
    fn reporter_new(outbox: Option<Outbox>, registry: &mut Registry) -> Reporter { Reporter::new(outbox, registry) }
    fn reporter_report(this: &mut Reporter, report: Report) { Reporter::report(this, report) }
    fn reporter_repeat(this: &Reporter) { Reporter::repeat(this) }
    fn reporter_traits(it: Reporter) -> impl Send + Sync { it }
    fn subject_variants(it: Subject) { match it { Subject::Service(field0) => { let _: ObjectName = field0; } Subject::Unusable(field0, field1) => { let _: (&'static str, ObjectName) = (field0, field1); } Subject::Node(field0) => { let _: String = field0; } Subject::File(field0) => { let _: Arc<Path> = field0; } } }
    fn subject_traits(it: Subject) -> impl Clone + Debug + Display + Eq + Hash + PartialEq + Send + Sync { it }
}

mod health {
    use proxy_agent::health::{Answer, Health, HealthCheckPorts, ProxyBody, ServiceBody, ServiceHealth};
    use proxy_agent::model::ObjectName;
    use serde::Serialize;
    use std::collections::{BTreeMap, BTreeSet};
    use std::fmt::Debug;
    use std::net::IpAddr;
    use std::time::Duration;

    fn answer_fields<Body>(Answer { passes, body }: Answer<Body>) { let _: (bool, Body) = (passes, body); }
    fn answer_traits(it: Answer<u32>) -> impl Send + Sync { it }
    fn health_livez(this: &Health) -> Answer<ProxyBody> { Health::livez(this) }
    fn health_healthz(this: &Health) -> Answer<ProxyBody> { Health::healthz(this) }
    fn health_service(this: &Health, name: &ObjectName) -> Option<Answer<ServiceBody>> { Health::service(this, name) }
    fn health_is_synced(this: &Health) -> bool { Health::is_synced(this) }
    fn health_new(sync_period: Duration) -> Health { Health::new(sync_period) }
    fn health_queued(this: &Health) { Health::queued(this) }
    fn health_applied(this: &Health) { Health::applied(this) }
    fn health_set_node_eligible(this: &Health, eligible: bool) { Health::set_node_eligible(this, eligible) }
    fn health_set_primary_addresses(this: &Health, addresses: &[IpAddr]) { Health::set_primary_addresses(this, addresses) }
    fn health_set_service(this: &Health, name: &ObjectName, health: Option<ServiceHealth>) { Health::set_service(this, name, health) }
    async fn health_synced(this: &Health) { Health::synced(this).await }
    fn health_health_check_ports(this: &Health) -> tokio::sync::watch::Receiver<HealthCheckPorts> { Health::health_check_ports(this) }
    fn health_traits(it: Health) -> impl Clone + Send + Sync { it }
    fn health_check_ports_fields(HealthCheckPorts { services, primary_addresses }: HealthCheckPorts) { let _: (BTreeMap<u16, BTreeSet<ObjectName>>, Vec<IpAddr>) = (services, primary_addresses); }
    fn health_check_ports_traits(it: HealthCheckPorts) -> impl Clone + Debug + Default + Eq + PartialEq + Send + Sync { it }
    fn proxy_body_traits(it: ProxyBody) -> impl Send + Serialize + Sync { it }
    fn service_body_fields(ServiceBody { weight, .. }: ServiceBody) { let _: usize = weight; }
    fn service_body_traits(it: ServiceBody) -> impl Send + Serialize + Sync { it }
    fn service_health_fields(ServiceHealth { local_endpoints, health_check_node_port, open, external_policy_local }: ServiceHealth) { let _: (usize, Option<u16>, bool, bool) = (local_endpoints, health_check_node_port, open, external_policy_local); }
    fn service_health_traits(it: ServiceHealth) -> impl Clone + Copy + Debug + Eq + PartialEq + Send + Sync { it }
}

mod http {
    use prometheus_client::registry::Registry;
    use proxy_agent::config::Config;
    use proxy_agent::health::Health;
    use proxy_agent::http::{SERVER_NAME, serve};
    use std::convert::Infallible;

    const _: &str = SERVER_NAME;
    async fn call_serve(config: &Config, health: Health, registry: Registry) -> anyhow::Result<Infallible> { serve(config, health, registry).await }
}

mod logging {
    use proxy_agent::logging::{Settings, is_json};
    use std::fmt::Debug;

    fn settings_fields(Settings { verbosity, json }: Settings) { let _: (u32, bool) = (verbosity, json); }
    fn settings_shows_datapath(this: &Settings) -> bool { Settings::shows_datapath(this) }
    fn settings_install(this: &Settings) { Settings::install(this) }
    fn settings_traits(it: Settings) -> impl Clone + Copy + Debug + Default + Eq + PartialEq + Send + Sync { it }
    fn call_is_json() -> bool { is_json() }
}

mod metrics {
    use prometheus_client::registry::Registry;
    use proxy_agent::datapath::Options;
    use proxy_agent::metrics::{CONTENT_TYPE, encode, register};

    const _: &str = CONTENT_TYPE;
    fn call_encode(registry: &Registry) -> Result<String, std::fmt::Error> { encode(registry) }
    fn call_register(registry: &mut Registry, options: &Options) { register(registry, options) }
}

mod model {
    use ipnet::IpNet;
    use proxy_agent::model::{Backend, Change, Defaults, Endpoint, EntryNodes, Evaluation, Exclusion, Frontend, Labels, Model, Node, ObjectName, Operator, Placement, Pod, PodId, Pods, Port, PortName, Problem, Reason, Requirement, Selector, Service, ServiceHealth, ServicePort, Slice, Steering, Taint, Term, Toleration, View, read_weight, selects};
    use proxy_common::{Family, FrontendKind, Protocol, Scheduler, SetKind};
    use serde::Serialize;
    use serde::de::DeserializeOwned;
    use std::collections::{BTreeMap, BTreeSet};
    use std::fmt::{Debug, Display};
    use std::hash::Hash;
    use std::net::{IpAddr, SocketAddr};
    use std::num::NonZeroU32;
    use std::str::FromStr;
    use std::sync::Arc;
    use std::time::SystemTime;

    fn backend_fields(Backend { address, weight }: Backend) { let _: (SocketAddr, u16) = (address, weight); }
    fn backend_traits(it: Backend) -> impl Clone + Copy + Debug + Eq + Ord + PartialEq + PartialOrd + Send + Sync { it }
    fn change_variants(it: Change) { match it { Change::Service(field0, field1) => { let _: (ObjectName, Option<Arc<Service>>) = (field0, field1); } Change::Slice(field0, field1) => { let _: (ObjectName, Option<Arc<Slice>>) = (field0, field1); } Change::Node(field0) => { let _: Arc<Node> = field0; } Change::Pods(field0, field1) => { let _: (ObjectName, Option<Pods>) = (field0, field1); } } }
    fn change_traits(it: Change) -> impl Clone + Debug + Eq + PartialEq + Send + Sync { it }
    fn defaults_fields(Defaults { scheduler, prefer_local }: Defaults) { let _: (Scheduler, bool) = (scheduler, prefer_local); }
    fn defaults_traits(it: Defaults) -> impl Clone + Copy + Debug + Send + Sync { it }
    fn endpoint_fields(Endpoint { address, ready, serving, terminating, local, hinted_for_node, zone_hints, pod }: Endpoint) { let _: (IpAddr, bool, bool, bool, bool, Option<bool>, Box<[Box<str>]>, Option<PodId>) = (address, ready, serving, terminating, local, hinted_for_node, zone_hints, pod); }
    fn endpoint_traits(it: Endpoint) -> impl Debug + Eq + PartialEq + Send + Sync { it }
    fn entry_nodes_variants(it: EntryNodes) { match it { EntryNodes::Selector(field0) => { let _: Selector = field0; } EntryNodes::All | EntryNodes::WithBackends | EntryNodes::Schedulable => {} } }
    fn entry_nodes_traits(it: EntryNodes) -> impl Debug + Default + Eq + PartialEq + Send + Sync { it }
    fn evaluation_fields(Evaluation { ports, health, closed_because, problems }: Evaluation) { let _: (Vec<ServicePort>, proxy_agent::health::ServiceHealth, Option<&'static str>, Vec<Problem>) = (ports, health, closed_because, problems); }
    fn evaluation_traits(it: Evaluation) -> impl Debug + Eq + PartialEq + Send + Sync { it }
    fn exclusion_variants(it: Exclusion) { match it { Exclusion::NotReady | Exclusion::Terminating | Exclusion::ZeroWeight | Exclusion::HintedForAnotherNode | Exclusion::HintedForAnotherZone | Exclusion::OnAnotherNode | Exclusion::OnThisNode => {} } }
    fn exclusion_traits(it: Exclusion) -> impl Clone + Copy + Debug + DeserializeOwned + Eq + PartialEq + Send + Serialize + Sync { it }
    fn frontend_fields(Frontend { address, kind, local_policy, restricted, closed }: Frontend) { let _: (SocketAddr, FrontendKind, bool, bool, bool) = (address, kind, local_policy, restricted, closed); }
    fn frontend_traits(it: Frontend) -> impl Clone + Copy + Debug + Eq + Ord + PartialEq + PartialOrd + Send + Sync { it }
    fn labels_is(it: Labels) -> BTreeMap<String, String> { it }
    fn model_new(node_name: &str, defaults: Defaults) -> Model { Model::new(node_name, defaults) }
    fn model_apply(this: &mut Model, change: Change) -> bool { Model::apply(this, change) }
    fn model_take_touched(this: &mut Model) -> BTreeSet<ObjectName> { Model::take_touched(this) }
    fn model_services(this: &Model) -> impl Iterator<Item = &ObjectName> { Model::services(this) }
    fn model_view<'a>(this: &'a Model, name: &'a ObjectName) -> Option<View<'a>> { Model::view(this, name) }
    fn model_slice<'a>(this: &'a Model, name: &ObjectName) -> Option<&'a Slice> { Model::slice(this, name) }
    fn model_traits(it: Model) -> impl Send + Sync { it }
    fn node_fields(Node { name, labels, taints, cordoned, deleting, primary_addresses, pod_cidrs }: Node) { let _: (String, Labels, Vec<Taint>, bool, bool, Vec<IpAddr>, Vec<IpNet>) = (name, labels, taints, cordoned, deleting, primary_addresses, pod_cidrs); }
    fn node_zone(this: &Node) -> Option<&str> { Node::zone(this) }
    fn node_is_eligible(this: &Node) -> bool { Node::is_eligible(this) }
    fn node_traits(it: Node) -> impl Clone + Debug + Default + Eq + PartialEq + Send + Sync { it }
    fn object_name_new(namespace: &str, name: &str) -> ObjectName { ObjectName::new(namespace, name) }
    fn object_name_namespace(this: &ObjectName) -> &str { ObjectName::namespace(this) }
    fn object_name_name(this: &ObjectName) -> &str { ObjectName::name(this) }
    fn object_name_traits(it: ObjectName) -> impl Clone + Debug + Display + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Sync { it }
    fn operator_variants(it: Operator) { match it { Operator::In | Operator::NotIn | Operator::Exists | Operator::DoesNotExist | Operator::Gt | Operator::Lt => {} } }
    fn operator_traits(it: Operator) -> impl Clone + Copy + Debug + DeserializeOwned + Eq + PartialEq + Send + Sync { it }
    fn placement_fields(Placement { node_selector, terms, tolerations }: Placement) { let _: (Labels, Option<Vec<Term>>, Vec<Toleration>) = (node_selector, terms, tolerations); }
    fn placement_allows(this: &Placement, node: &Node) -> bool { Placement::allows(this, node) }
    fn placement_traits(it: Placement) -> impl Debug + Default + Eq + PartialEq + Send + Sync { it }
    fn pod_fields(Pod { id, labels, addresses, weight, placement, problem }: Pod) { let _: (PodId, Labels, Vec<IpAddr>, Option<u16>, Placement, Option<Problem>) = (id, labels, addresses, weight, placement, problem); }
    fn pod_traits(it: Pod) -> impl Debug + Eq + PartialEq + Send + Sync { it }
    fn pod_id_of(name: &str) -> PodId { PodId::of(name) }
    fn pod_id_traits(it: PodId) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Sync { it }
    fn pods_is(it: Pods) -> Result<Vec<Arc<Pod>>, String> { it }
    fn port_fields(Port { name, protocol, number, node_port }: Port) { let _: (Box<str>, Protocol, u16, Option<u16>) = (name, protocol, number, node_port); }
    fn port_traits(it: Port) -> impl Debug + Eq + PartialEq + Send + Sync { it }
    fn port_name_fields(PortName { name, protocol, family }: PortName) { let _: (Box<str>, Protocol, Family) = (name, protocol, family); }
    fn port_name_traits(it: PortName) -> impl Clone + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Sync { it }
    fn problem_fields(Problem { reason, message }: Problem) { let _: (Reason, String) = (reason, message); }
    fn problem_traits(it: Problem) -> impl Clone + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Sync { it }
    fn reason_variants(it: Reason) { match it { Reason::InvalidAnnotation | Reason::InvalidAddress | Reason::InvalidObject | Reason::InvalidFile | Reason::FrontendConflict | Reason::PodsUnavailable | Reason::TableFull | Reason::WriteFailed => {} } }
    const _: [Reason; 8] = Reason::ALL;
    fn reason_name(this: Reason) -> String { Reason::name(this) }
    fn reason_because(this: Reason, message: impl Into<String>) -> Problem { Reason::because(this, message) }
    fn reason_traits(it: Reason) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Sync { it }
    fn requirement_fields(Requirement { key, operator, values }: Requirement) { let _: (String, Operator, Vec<String>) = (key, operator, values); }
    fn requirement_matches(this: &Requirement, labels: &Labels) -> bool { Requirement::matches(this, labels) }
    fn requirement_accepts(this: &Requirement, value: Option<&str>) -> bool { Requirement::accepts(this, value) }
    fn requirement_traits(it: Requirement) -> impl Clone + Debug + DeserializeOwned + Eq + FromStr + PartialEq + Send + Sync { it }
    fn selector_fields(Selector(field0): Selector) { let _: Vec<Requirement> = field0; }
    fn selector_matches(this: &Selector, labels: &Labels) -> bool { Selector::matches(this, labels) }
    fn selector_traits(it: Selector) -> impl Clone + Debug + Default + Eq + FromStr + PartialEq + Send + Sync { it }
    fn service_fields(Service { uid, created, cluster_ips, external_ips, balancer_ips, source_ranges, ports, internal_policy_local, external_policy_local, health_check_node_port, affinity_seconds, steering, problems }: Service) { let _: (Box<str>, i64, Box<[IpAddr]>, Box<[IpAddr]>, Box<[IpAddr]>, Box<[IpNet]>, Box<[Port]>, bool, bool, Option<u16>, u32, Steering, Box<[Problem]>) = (uid, created, cluster_ips, external_ips, balancer_ips, source_ranges, ports, internal_policy_local, external_policy_local, health_check_node_port, affinity_seconds, steering, problems); }
    fn service_traits(it: Service) -> impl Debug + Eq + PartialEq + Send + Sync { it }
    fn service_health_fields(ServiceHealth { local_endpoints, health_check_node_port, open, external_policy_local }: ServiceHealth) { let _: (usize, Option<u16>, bool, bool) = (local_endpoints, health_check_node_port, open, external_policy_local); }
    fn service_health_traits(it: ServiceHealth) -> impl Clone + Copy + Debug + Eq + PartialEq + Send + Sync { it }
    fn service_port_fields(ServicePort { name, frontends, source_ranges, cluster, local, overflow, serving, scheduler, prefer_local, local_max_connections, affinity_seconds }: ServicePort) { let _: (PortName, Vec<Frontend>, Vec<IpNet>, Vec<Backend>, Vec<Backend>, Vec<Backend>, Vec<SocketAddr>, Scheduler, bool, u32, u32) = (name, frontends, source_ranges, cluster, local, overflow, serving, scheduler, prefer_local, local_max_connections, affinity_seconds); }
    fn service_port_traits(it: ServicePort) -> impl Clone + Debug + Eq + PartialEq + Send + Sync { it }
    fn slice_fields(Slice { service, family, ports, endpoints, weight, triggered, problems }: Slice) { let _: (ObjectName, Family, Box<[Port]>, Box<[Endpoint]>, Option<u16>, Option<SystemTime>, Box<[Problem]>) = (service, family, ports, endpoints, weight, triggered, problems); }
    fn slice_traits(it: Slice) -> impl Debug + Eq + PartialEq + Send + Sync { it }
    fn steering_fields(Steering { scheduler, prefer_local, local_max_connections, entry_nodes, pod_selector }: Steering) { let _: (Option<Scheduler>, Option<bool>, Option<NonZeroU32>, EntryNodes, Option<Labels>) = (scheduler, prefer_local, local_max_connections, entry_nodes, pod_selector); }
    fn steering_read(annotations: &Labels, selector: Labels, problems: &mut Vec<Problem>) -> Steering { Steering::read(annotations, selector, problems) }
    fn steering_traits(it: Steering) -> impl Debug + Default + Eq + PartialEq + Send + Sync { it }
    fn taint_fields(Taint { key, .. }: Taint) { let _: String = key; }
    fn taint_traits(it: Taint) -> impl Clone + Debug + Default + DeserializeOwned + Eq + PartialEq + Send + Sync { it }
    fn term_traits(it: Term) -> impl Debug + Default + DeserializeOwned + Eq + PartialEq + Send + Sync { it }
    fn toleration_traits(it: Toleration) -> impl Debug + Default + DeserializeOwned + Eq + PartialEq + Send + Sync { it }
    fn view_fields<'a>(View { service, .. }: View<'a>) { let _: &'a Service = service; }
    fn view_evaluate(this: &View<'_>) -> Evaluation { View::<'_>::evaluate(this) }
    fn view_left_out(this: &View<'_>, port: &PortName, set: SetKind) -> Vec<(SocketAddr, Exclusion)> { View::<'_>::left_out(this, port, set) }
    fn view_has_slices(this: &View<'_>) -> bool { View::<'_>::has_slices(this) }
    fn view_traits(it: View<'static>) -> impl Send + Sync { it }
    fn call_read_weight(annotations: &Labels, holder: impl Display) -> Result<Option<u16>, Problem> { read_weight(annotations, holder) }
    fn call_selects(selector: &Labels, labels: &Labels) -> bool { selects(selector, labels) }
}

mod model_address {
    use ipnet::IpNet;
    use proxy_agent::model::address::{parse_cidr, parse_ip};
    use std::net::IpAddr;

    fn call_parse_cidr(text: &str) -> Option<IpNet> { parse_cidr(text) }
    fn call_parse_ip(text: &str) -> Option<IpAddr> { parse_ip(text) }
}

mod plan {
    use proxy_agent::model::{ObjectName, PortName, ServicePort};
    use proxy_agent::plan::{Applied, Map, Maps, Planner, PortView, WriteError, decode_name};
    use proxy_common::{Family, ServiceId, ServiceName};
    use std::collections::HashSet;
    use std::fmt::{Debug, Display};
    use std::hash::Hash;

    fn applied_fields(Applied { writes, failures, unswept, began_counting }: Applied) { let _: (u64, Vec<(ObjectName, WriteError)>, Option<WriteError>, Vec<ServiceId>) = (writes, failures, unswept, began_counting); }
    fn applied_traits(it: Applied) -> impl Debug + Default + Send + Sync { it }
    fn map_variants(it: Map) { match it { Map::Frontends(field0) => { let _: Family = field0; } Map::Slots(field0) => { let _: Family = field0; } Map::Members(field0) => { let _: Family = field0; } Map::SourceRanges(field0) => { let _: Family = field0; } Map::FrontendPorts | Map::Services | Map::Maglev | Map::Names => {} } }
    fn map_flag(this: Map) -> &'static str { Map::flag(this) }
    fn map_traits(it: Map) -> impl Clone + Copy + Debug + Display + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Sync { it }
    fn maps_put<This: Maps>(this: &This, map: Map, key: &[u8], value: &[u8]) -> std::io::Result<()> { <This as Maps>::put(this, map, key, value) }
    fn maps_delete<This: Maps>(this: &This, map: Map, key: &[u8]) -> std::io::Result<()> { <This as Maps>::delete(this, map, key) }
    fn maps_scan<This: Maps>(this: &This, map: Map, visit: &mut dyn FnMut(&[u8], &[u8])) -> std::io::Result<()> { <This as Maps>::scan(this, map, visit) }
    fn planner_ports(this: &Planner) -> impl Iterator<Item = PortView> { Planner::ports(this) }
    fn planner_recover(maps: &dyn Maps, held: impl IntoIterator<Item = ServiceId>) -> std::io::Result<Planner> { Planner::recover(maps, held) }
    fn planner_apply(this: &mut Planner, maps: &dyn Maps, changes: impl IntoIterator<Item = (ObjectName, Vec<ServicePort>)>) -> Applied { Planner::apply(this, maps, changes) }
    fn planner_owed(this: &Planner) -> impl Iterator<Item = &ObjectName> { Planner::owed(this) }
    fn planner_services(this: &Planner) -> impl Iterator<Item = &ObjectName> { Planner::services(this) }
    fn planner_watch(this: &mut Planner) { Planner::watch(this) }
    fn planner_unwatch(this: &mut Planner, seen: &Planner) -> HashSet<ServiceId> { Planner::unwatch(this, seen) }
    fn planner_differs_from(this: &Planner, seen: &Planner, touched: &HashSet<ServiceId>) -> bool { Planner::differs_from(this, seen, touched) }
    fn planner_reload(this: &mut Planner, maps: &dyn Maps) -> std::io::Result<usize> { Planner::reload(this, maps) }
    fn planner_traits(it: Planner) -> impl Default + Send + Sync { it }
    fn port_view_fields(PortView { service, id, port, counts_connections }: PortView) { let _: (ObjectName, ServiceId, ServicePort, bool) = (service, id, port, counts_connections); }
    fn port_view_traits(it: PortView) -> impl Clone + Debug + Send + Sync { it }
    fn write_error_fields(WriteError { map, cause }: WriteError) { let _: (Map, std::io::Error) = (map, cause); }
    fn write_error_flag(this: &WriteError) -> Option<&'static str> { WriteError::flag(this) }
    fn write_error_traits(it: WriteError) -> impl Debug + Display + Send + Sync + std::error::Error { it }
    fn call_decode_name(name: &ServiceName) -> Option<(ObjectName, PortName)> { decode_name(name) }
}

mod source {
    use proxy_agent::events::Report;
    use proxy_agent::model::{Change, ObjectName};
    use proxy_agent::source::{Doubt, Sink, Update, channel};
    use std::collections::BTreeSet;
    use std::fmt::Debug;
    use std::time::Instant;

    fn doubt_variants(it: Doubt) { match it { Doubt::Only(field0) => { let _: BTreeSet<ObjectName> = field0; } Doubt::Any => {} } }
    fn doubt_traits(it: Doubt) -> impl Clone + Debug + Eq + PartialEq + Send + Sync { it }
    fn sink_traits(it: Sink) -> impl Clone + Send + Sync { it }
    fn update_variants(it: Update) { match it { Update::Changes(field0, field1) => { let _: (Vec<Change>, Instant) = (field0, field1); } Update::Listed(field0) => { let _: Doubt = field0; } Update::Report(field0) => { let _: Report = field0; } } }
    fn update_traits(it: Update) -> impl Debug + Send + Sync { it }
    fn call_channel() -> (Sink, tokio::sync::mpsc::Receiver<Update>) { channel() }
}

mod source_api {
    use kube::Client;
    use proxy_agent::source::Sink;
    use proxy_agent::source::api::{Freshness, client, follow};
    use std::convert::Infallible;
    use std::path::Path;

    fn freshness_variants(it: Freshness) { match it { Freshness::Cached | Freshness::Latest => {} } }
    fn freshness_traits(it: Freshness) -> impl Clone + Copy + Eq + PartialEq + Send + Sync { it }
    async fn call_client(kubeconfig: Option<&Path>, master: Option<&str>) -> anyhow::Result<Client> { client(kubeconfig, master).await }
    async fn call_follow(client: Client, node_name: &str, first_list: Freshness, sink: Sink) -> Infallible { follow(client, node_name, first_list, sink).await }
}

mod source_files {
    use proxy_agent::events::Report;
    use proxy_agent::model::{Change, Problem};
    use proxy_agent::source::{Doubt, Sink};
    use proxy_agent::source::files::{Catalog, Content, Files};
    use std::convert::Infallible;
    use std::path::Path;
    use std::sync::Arc;

    fn catalog_set(this: &mut Catalog, path: &Arc<Path>, content: Content) { Catalog::set(this, path, content) }
    fn catalog_take_reports(this: &mut Catalog) -> Vec<Report> { Catalog::take_reports(this) }
    fn catalog_take_changes(this: &mut Catalog) -> Vec<Change> { Catalog::take_changes(this) }
    fn catalog_traits(it: Catalog) -> impl Default + Send + Sync { it }
    fn content_fields(Content { objects, broken, problems }: Content) { let _: (_, bool, Vec<Problem>) = (objects, broken, problems); }
    fn content_read(path: &Path, node_name: &str) -> Content { Content::read(path, node_name) }
    fn content_doubt(this: &Content) -> Doubt { Content::doubt(this) }
    fn content_traits(it: Content) -> impl Default + Send + Sync { it }
    fn files_open(path: &Path, node_name: &str) -> anyhow::Result<Files> { Files::open(path, node_name) }
    async fn files_follow(this: Files, sink: Sink) -> anyhow::Result<Infallible> { Files::follow(this, sink).await }
    fn files_traits(it: Files) -> impl Send + Sync { it }
}

mod takeover {
    use proxy_agent::config::Config;
    use proxy_agent::health::Health;
    use proxy_agent::takeover::{Takeover, abandon, remove_now};
    use std::convert::Infallible;

    fn takeover_check(config: &Config) -> anyhow::Result<Takeover> { Takeover::check(config) }
    async fn takeover_finish(this: Takeover, health: Health) -> anyhow::Result<Infallible> { Takeover::finish(this, health).await }
    fn takeover_is_owed(this: &Takeover) -> bool { Takeover::is_owed(this) }
    fn takeover_traits(it: Takeover) -> impl Send + Sync { it }
    fn call_abandon() -> anyhow::Result<()> { abandon() }
    fn call_remove_now(config: &Config) -> anyhow::Result<()> { remove_now(config) }
}
