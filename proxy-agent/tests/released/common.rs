//! What `proxy_common` released, by module.

mod root {
    use proxy_common::{Address, Adoption, Affinity, AffinityKey, BackendKey, COUNTER_SLOTS, Client, Counter, CursorKey, Datagram, DatagramKey, Device, Family, Fingerprint, Flow, Frontend, FrontendKey, FrontendKind, HELD_FRAGMENTS_LEN, HELD_FRAGMENT_BYTES, HeldFragment, Hop, LEAST_LOADED_SAMPLE, LEG_BUCKETS, Leg, LocalAddress, MAGLEV_CHUNK, MAGLEV_SIZE, Macs, MaglevChunk, Masquerade, Member, NEWEST_FLOWS, NO_NAMESPACE, Outcome, Pace, Path, Phase, Protocol, RESERVATION_PAGES, RESERVATION_PAGE_BYTES, Redirection, Relay, Reservation, ReservationPage, Role, Rule, STAND_IN_MAC, Scheduler, Service, ServiceId, ServiceName, Set, SetKind, Settings, Side, Slot, SlotKey, SocketHooks, SourceRangeKey, State, Stored, TICK_SHIFT, TRACED_SERVICES, Timeouts, TraceEvent, TraceFilter, Tracing, Tuple, V4, V6, bpf_timer, decide, hash_address, legs_in, mix, seconds_to_ticks, stride, ticks};
    use std::fmt::Debug;
    use std::hash::Hash;
    use std::net::IpAddr;
    use zerocopy::TryFromBytes;

    fn address_implies<T: Address>(it: T) -> impl Stored + Eq + Hash + Debug { it }
    fn address_family<T: Address>() -> Family { T::FAMILY }
    fn address_unspecified<T: Address>() -> T { T::UNSPECIFIED }
    fn address_word_count<T: Address>() -> usize { T::WORDS }
    fn address_word<This: Address>(this: &This, index: usize) -> u32 { <This as Address>::word(this, index) }
    fn address_from_words<This: Address>(words: [u32; 4]) -> This { <This as Address>::from_words(words) }
    fn address_from_ip<This: Address>(address: IpAddr) -> Option<This> { <This as Address>::from_ip(address) }
    fn address_to_ip<This: Address>(this: This) -> IpAddr { <This as Address>::to_ip(this) }
    fn address_words<This: Address>(this: &This) -> [u32; 4] { <This as Address>::words(this) }
    fn address_is<This: Address>(this: &This, other: &This) -> bool { <This as Address>::is(this, other) }
    fn adoption_fields<A>(Adoption { _header, family, key }: Adoption<A>) { let _: ([u8; 15], Family, Tuple<A>) = (_header, family, key); }
    fn adoption_traits(it: Adoption<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn affinity_fields<A>(Affinity { address, port, _pad, last_used }: Affinity<A>) { let _: (A, u16, [u8; 2], u32) = (address, port, _pad, last_used); }
    fn affinity_traits(it: Affinity<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn affinity_key_fields<A>(AffinityKey { service, client }: AffinityKey<A>) { let _: (ServiceId, A) = (service, client); }
    fn affinity_key_traits(it: AffinityKey<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn backend_key_fields<A>(BackendKey { service, address, port, _pad }: BackendKey<A>) { let _: (ServiceId, A, u16, [u8; 2]) = (service, address, port, _pad); }
    fn backend_key_new<A>(service: ServiceId, address: A, port: u16) -> BackendKey<A> { BackendKey::<A>::new(service, address, port) }
    fn backend_key_traits(it: BackendKey<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    const _: usize = COUNTER_SLOTS;
    fn client_variants(it: Client) { match it { Client::Node | Client::Pod | Client::Outside => {} } }
    fn client_traits(it: Client) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    fn counter_variants(it: Counter) { match it { Counter::TcIngress | Counter::TcEgress | Counter::Xdp | Counter::Socket | Counter::FlowsOpened | Counter::FlowsEvicted | Counter::LoopbackFallbacks | Counter::NoEndpoints | Counter::NotAnEntryNode | Counter::NoLocalEndpoints | Counter::SourceNotAllowed | Counter::FlowTableFull | Counter::PortsExhausted | Counter::NoRoute | Counter::TooBig | Counter::HopLimit | Counter::IcmpRedirect | Counter::RewriteFailed | Counter::PortClosed => {} } }
    const _: [(Counter, &str); 4] = Counter::HOOKS;
    const _: [(Counter, &str); 12] = Counter::DROPS;
    fn counter_traits(it: Counter) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    fn cursor_key_fields(CursorKey { service, set, _pad }: CursorKey) { let _: (ServiceId, SetKind, [u8; 3]) = (service, set, _pad); }
    fn cursor_key_traits(it: CursorKey) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn datagram_fields(Datagram { seen, held, source_port, destination_port, protocol, _pad }: Datagram) { let _: (u32, u32, u16, u16, u8, [u8; 3]) = (seen, held, source_port, destination_port, protocol, _pad); }
    fn datagram_traits(it: Datagram) -> impl Clone + Copy + Debug + Default + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn datagram_key_fields<A>(DatagramKey { source, destination, id, next_header, side, _pad }: DatagramKey<A>) { let _: (A, A, u32, u8, Side, [u8; 2]) = (source, destination, id, next_header, side, _pad); }
    fn datagram_key_traits(it: DatagramKey<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn device_fields(Device { source_v4, source_v6, peer_namespace, bridge, mac, has_xdp, leads_to_pods }: Device) { let _: (V4, V6, u32, u32, [u8; 6], bool, bool) = (source_v4, source_v6, peer_namespace, bridge, mac, has_xdp, leads_to_pods); }
    fn device_source<A: Address>(this: &Device) -> A { Device::source::<A>(this) }
    fn device_traits(it: Device) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn family_variants(it: Family) { match it { Family::V4 | Family::V6 => {} } }
    const _: [Family; 2] = Family::ALL;
    const fn family_index(this: Family) -> u32 { Family::index(this) }
    fn family_of(address: IpAddr) -> Family { Family::of(address) }
    fn family_traits(it: Family) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    fn fingerprint_fields(Fingerprint { bucket, share }: Fingerprint) { let _: (u32, u32) = (bucket, share); }
    fn fingerprint_of<A: Address>(key: &Tuple<A>) -> Fingerprint { Fingerprint::of::<A>(key) }
    fn fingerprint_may_be_in(this: Fingerprint, word: u32) -> bool { Fingerprint::may_be_in(this, word) }
    fn fingerprint_traits(it: Fingerprint) -> impl Clone + Copy + Send + Sync { it }
    fn flow_fields<A>(Flow { timer, inside, outside, client, service, state, last_seen, initial_sequence, opened, due, path, same_bridge, _pad }: Flow<A>) { let _: (bpf_timer, Tuple<A>, Tuple<A>, Hop, ServiceId, State, u32, u32, u32, u32, Path, bool, [u8; 6]) = (timer, inside, outside, client, service, state, last_seen, initial_sequence, opened, due, path, same_bridge, _pad); }
    fn flow_has_source_nat<A: Address>(this: &Flow<A>) -> bool { Flow::<A>::has_source_nat(this) }
    fn flow_has_leg<A: Address>(this: &Flow<A>, role: Role) -> bool { Flow::<A>::has_leg(this, role) }
    fn flow_leg_key<A: Address>(this: &Flow<A>, key: &Tuple<A>, role: Role) -> Tuple<A> { Flow::<A>::leg_key(this, key, role) }
    fn flow_leg_target<A: Address>(this: &Flow<A>, key: &Tuple<A>, role: Role) -> Tuple<A> { Flow::<A>::leg_target(this, key, role) }
    fn flow_backend<A: Address>(this: &Flow<A>) -> BackendKey<A> { Flow::<A>::backend(this) }
    fn flow_traits(it: Flow<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn frontend_fields(Frontend { service, kind, local_policy, restricted, closed }: Frontend) { let _: (ServiceId, FrontendKind, bool, bool, bool) = (service, kind, local_policy, restricted, closed); }
    fn frontend_traits(it: Frontend) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn frontend_key_fields<A>(FrontendKey { address, port, protocol, _pad }: FrontendKey<A>) { let _: (A, u16, Protocol, u8) = (address, port, protocol, _pad); }
    fn frontend_key_new<A>(address: A, port: u16, protocol: Protocol) -> FrontendKey<A> { FrontendKey::<A>::new(address, port, protocol) }
    fn frontend_key_traits(it: FrontendKey<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn frontend_kind_variants(it: FrontendKind) { match it { FrontendKind::ClusterIp | FrontendKind::NodePort | FrontendKind::ExternalIp | FrontendKind::LoadBalancer => {} } }
    fn frontend_kind_traits(it: FrontendKind) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    const _: u32 = HELD_FRAGMENTS_LEN;
    const _: usize = HELD_FRAGMENT_BYTES;
    fn held_fragment_fields(HeldFragment { id, previous, len, bytes }: HeldFragment) { let _: (u32, u32, u32, [u8; 9216]) = (id, previous, len, bytes); }
    fn held_fragment_traits(it: HeldFragment) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn hop_fields(Hop { device, macs }: Hop) { let _: (u32, Macs) = (device, macs); }
    fn hop_has_macs(this: &Hop) -> bool { Hop::has_macs(this) }
    fn hop_traits(it: Hop) -> impl Clone + Copy + Debug + Default + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    const _: u32 = LEAST_LOADED_SAMPLE;
    const _: u32 = LEG_BUCKETS;
    fn leg_fields<A>(Leg { to, next_hop, service, reported, sequence, routed, fits, role, path, has_sequence, same_bridge, checked, flow, onward }: Leg<A>) { let _: (Tuple<A>, Hop, ServiceId, u32, u32, u32, u16, Role, Path, bool, bool, u16, Tuple<A>, Tuple<A>) = (to, next_hop, service, reported, sequence, routed, fits, role, path, has_sequence, same_bridge, checked, flow, onward); }
    fn leg_traits(it: Leg<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn local_address_fields(LocalAddress { serves_node_ports }: LocalAddress) { let _: bool = serves_node_ports; }
    fn local_address_traits(it: LocalAddress) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    const _: u32 = MAGLEV_CHUNK;
    const _: u32 = MAGLEV_SIZE;
    fn macs_fields(Macs { destination, source }: Macs) { let _: ([u8; 6], [u8; 6]) = (destination, source); }
    fn macs_traits(it: Macs) -> impl Clone + Copy + Debug + Default + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn maglev_chunk_fields(MaglevChunk { slots }: MaglevChunk) { let _: [u16; 480] = slots; }
    fn maglev_chunk_traits(it: MaglevChunk) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn masquerade_fields(Masquerade { all, detects_pods }: Masquerade) { let _: (bool, bool) = (all, detects_pods); }
    fn masquerade_traits(it: Masquerade) -> impl Clone + Copy + Debug + Send + Sync { it }
    fn member_fields(Member { in_cluster, in_local, in_overflow, _pad }: Member) { let _: (bool, bool, bool, u8) = (in_cluster, in_local, in_overflow, _pad); }
    fn member_is_in(this: &Member, set: SetKind) -> bool { Member::is_in(this, set) }
    fn member_traits(it: Member) -> impl Clone + Copy + Debug + Default + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    const _: u32 = NEWEST_FLOWS;
    const _: u32 = NO_NAMESPACE;
    fn outcome_variants(it: Outcome) { match it { Outcome::Serve { set, source_nat } => { let _: (SetKind, bool) = (set, source_nat); } Outcome::Refuse | Outcome::Drop => {} } }
    fn outcome_traits(it: Outcome) -> impl Clone + Copy + Debug + Eq + PartialEq + Send + Sync { it }
    fn pace_fields(Pace { report, route }: Pace) { let _: (u32, u32) = (report, route); }
    fn pace_traits(it: Pace) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn path_variants(it: Path) { match it { Path::Stack | Path::Rerouted | Path::Express | Path::Socket => {} } }
    fn path_traits(it: Path) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    fn phase_variants(it: Phase) { match it { Phase::Opening | Phase::Established | Phase::HalfClosed | Phase::Closed | Phase::Reset => {} } }
    fn phase_is_live(this: Phase) -> bool { Phase::is_live(this) }
    fn phase_is_over(this: Phase) -> bool { Phase::is_over(this) }
    fn phase_traits(it: Phase) -> impl Clone + Copy + Debug + Eq + PartialEq + Send + Sync { it }
    fn protocol_variants(it: Protocol) { match it { Protocol::Tcp | Protocol::Udp | Protocol::Sctp => {} } }
    fn protocol_from_number(number: u8) -> Option<Protocol> { Protocol::from_number(number) }
    fn protocol_name(this: Protocol) -> &'static str { Protocol::name(this) }
    fn protocol_traits(it: Protocol) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    const _: u32 = RESERVATION_PAGES;
    const _: usize = RESERVATION_PAGE_BYTES;
    fn redirection_fields(Redirection { asked, given, asked_port, given_port }: Redirection) { let _: (V6, V6, u16, u16) = (asked, given, asked_port, given_port); }
    fn redirection_traits(it: Redirection) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn relay_fields<A>(Relay { from, to }: Relay<A>) { let _: (Tuple<A>, Tuple<A>) = (from, to); }
    fn relay_traits(it: Relay<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn reservation_fields(Reservation { page, .. }: Reservation) { let _: u32 = page; }
    fn reservation_of<A: Address>(reply: &Tuple<A>) -> Reservation { Reservation::of::<A>(reply) }
    fn reservation_is_in(this: Reservation, page: &ReservationPage) -> bool { Reservation::is_in(this, page) }
    fn reservation_add_to(this: Reservation, page: &mut ReservationPage) { Reservation::add_to(this, page) }
    fn reservation_traits(it: Reservation) -> impl Clone + Copy + Send + Sync { it }
    fn reservation_page_is(it: ReservationPage) -> [u8; 4096] { it }
    fn role_variants(it: Role) { match it { Role::FromClient | Role::ToBackend | Role::FromBackend | Role::ToClient => {} } }
    const _: [Role; 4] = Role::ALL;
    fn role_is_request(this: Role) -> bool { Role::is_request(this) }
    fn role_traits(it: Role) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    fn rule_variants(it: Rule) { match it { Rule::ClusterPolicy | Rule::InternalPolicyLocal | Rule::ExternalPolicyLocal | Rule::InsideClient | Rule::PreferLocal | Rule::NotAnEntryNode | Rule::NoEndpoints | Rule::NoLocalEndpoints => {} } }
    fn rule_traits(it: Rule) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    const _: [u8; 6] = STAND_IN_MAC;
    fn scheduler_variants(it: Scheduler) { match it { Scheduler::Random | Scheduler::RoundRobin | Scheduler::WeightedRoundRobin | Scheduler::LeastConnections | Scheduler::WeightedLeastConnections | Scheduler::ShortestExpectedDelay | Scheduler::NeverQueue | Scheduler::SourceHash | Scheduler::Maglev => {} } }
    const _: [Scheduler; 9] = Scheduler::ALL;
    fn scheduler_name(this: Scheduler) -> &'static str { Scheduler::name(this) }
    fn scheduler_from_name(name: &str) -> Option<Scheduler> { Scheduler::from_name(name) }
    fn scheduler_is_weighted(this: Scheduler) -> bool { Scheduler::is_weighted(this) }
    fn scheduler_is_ordered(this: Scheduler) -> bool { Scheduler::is_ordered(this) }
    fn scheduler_is_least_loaded(this: Scheduler) -> bool { Scheduler::is_least_loaded(this) }
    fn scheduler_cost(this: Scheduler, connections: u32, weight: u16) -> u64 { Scheduler::cost(this, connections, weight) }
    fn scheduler_traits(it: Scheduler) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    fn service_fields(Service { cluster, local, overflow, affinity_seconds, local_max_connections, scheduler, prefer_local, _pad }: Service) { let _: (Set, Set, Set, u32, u32, Scheduler, bool, [u8; 2]) = (cluster, local, overflow, affinity_seconds, local_max_connections, scheduler, prefer_local, _pad); }
    fn service_set(this: &Service, kind: SetKind) -> &Set { Service::set(this, kind) }
    fn service_counts_connections(this: &Service) -> bool { Service::counts_connections(this) }
    fn service_needs_packets(this: &Service) -> bool { Service::needs_packets(this) }
    fn service_traits(it: Service) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn service_id_is(it: ServiceId) -> u32 { it }
    fn service_name_fields(ServiceName { text, protocol, family }: ServiceName) { let _: ([u8; 194], Protocol, Family) = (text, protocol, family); }
    fn service_name_traits(it: ServiceName) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn set_fields(Set { count, total_weight, stride, generation, _pad }: Set) { let _: (u32, u32, u32, u8, [u8; 3]) = (count, total_weight, stride, generation, _pad); }
    fn set_traits(it: Set) -> impl Clone + Copy + Debug + Default + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn set_kind_variants(it: SetKind) { match it { SetKind::Cluster | SetKind::Local | SetKind::Overflow => {} } }
    const _: [SetKind; 3] = SetKind::ALL;
    fn set_kind_traits(it: SetKind) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    fn settings_fields(Settings { timeouts, max_flows, ephemeral_ports, masquerade_all, detects_pods_v4, detects_pods_v6, draining }: Settings) { let _: (Timeouts, u32, [u16; 2], bool, bool, bool, bool) = (timeouts, max_flows, ephemeral_ports, masquerade_all, detects_pods_v4, detects_pods_v6, draining); }
    fn settings_masquerade(this: &Settings, family: Family) -> Masquerade { Settings::masquerade(this, family) }
    fn settings_traits(it: Settings) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn side_variants(it: Side) { match it { Side::Ingress | Side::Egress => {} } }
    fn side_traits(it: Side) -> impl Clone + Copy + Debug + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Stored + Sync + TryFromBytes { it }
    fn slot_fields<A>(Slot { address, port, weight, cumulative_weight }: Slot<A>) { let _: (A, u16, u16, u32) = (address, port, weight, cumulative_weight); }
    fn slot_traits(it: Slot<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn slot_key_fields(SlotKey { service, index, set, generation, _pad }: SlotKey) { let _: (ServiceId, u32, SetKind, u8, [u8; 2]) = (service, index, set, generation, _pad); }
    fn slot_key_new(service: ServiceId, set: SetKind, generation: u8, index: u32) -> SlotKey { SlotKey::new(service, set, generation, index) }
    fn slot_key_traits(it: SlotKey) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn socket_hooks_fields(SocketHooks { node_namespace, serve_node, serve_pods, loopback_fallback, _pad }: SocketHooks) { let _: (u64, bool, bool, bool, [u8; 5]) = (node_namespace, serve_node, serve_pods, loopback_fallback, _pad); }
    const _: SocketHooks = SocketHooks::NONE;
    fn socket_hooks_traits(it: SocketHooks) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn source_range_key_fields<A>(SourceRangeKey { service, address }: SourceRangeKey<A>) { let _: (ServiceId, A) = (service, address); }
    fn source_range_key_traits(it: SourceRangeKey<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn state_fields(State { bits }: State) { let _: u32 = bits; }
    const _: u32 = State::REPLIED;
    const _: u32 = State::CONFIRMED;
    const _: u32 = State::CLIENT_FIN;
    const _: u32 = State::BACKEND_FIN;
    const _: u32 = State::RESET;
    const _: u32 = State::COUNTED;
    const _: u32 = State::ENDED;
    const _: u32 = State::BOTH_FINS;
    const _: u32 = State::ENDING;
    fn state_has(this: State, bits: u32) -> bool { State::has(this, bits) }
    fn state_phase(this: State) -> Phase { State::phase(this) }
    fn state_traits(it: State) -> impl Clone + Copy + Debug + Default + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn stored_implies<T: Stored>(it: T) -> impl Copy + 'static { it }
    fn stored_as_bytes<This: Stored>(this: &This) -> &[u8] { <This as Stored>::as_bytes(this) }
    const _: u32 = TICK_SHIFT;
    const _: usize = TRACED_SERVICES;
    fn timeouts_fields(Timeouts { established, close_wait, udp, udp_stream }: Timeouts) { let _: (u32, u32, u32, u32) = (established, close_wait, udp, udp_stream); }
    const _: Timeouts = Timeouts::DEFAULT;
    fn timeouts_report_interval(this: &Timeouts) -> u32 { Timeouts::report_interval(this) }
    fn timeouts_seconds(this: &Timeouts, protocol: Protocol, phase: Phase) -> u32 { Timeouts::seconds(this, protocol, phase) }
    fn timeouts_traits(it: Timeouts) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn trace_event_fields(TraceEvent { client, frontend, backend, seen_as, service, client_port, frontend_port, backend_port, family, protocol, outcome, rule, path, _pad }: TraceEvent) { let _: ([u32; 4], [u32; 4], [u32; 4], [u32; 4], ServiceId, u16, u16, u16, Family, Protocol, Counter, Rule, Path, u8) = (client, frontend, backend, seen_as, service, client_port, frontend_port, backend_port, family, protocol, outcome, rule, path, _pad); }
    fn trace_event_traits(it: TraceEvent) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn trace_filter_fields(TraceFilter { address, services, port, protocol, drops_only }: TraceFilter) { let _: ([u32; 4], [ServiceId; 16], u16, u8, bool) = (address, services, port, protocol, drops_only); }
    fn trace_filter_matches<A: Address>(this: &TraceFilter, tuple: &Tuple<A>, service: ServiceId, outcome: Counter) -> bool { TraceFilter::matches::<A>(this, tuple, service, outcome) }
    fn trace_filter_traits(it: TraceFilter) -> impl Clone + Copy + Debug + Default + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn tracing_fields(Tracing { until, filter }: Tracing) { let _: (u32, TraceFilter) = (until, filter); }
    fn tracing_traits(it: Tracing) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn tuple_fields<A>(Tuple { source, destination, source_port, destination_port, protocol, side, _pad }: Tuple<A>) { let _: (A, A, u16, u16, Protocol, Side, [u8; 2]) = (source, destination, source_port, destination_port, protocol, side, _pad); }
    fn tuple_towards<A: Address>(destination: A, destination_port: u16, protocol: Protocol) -> Tuple<A> { Tuple::<A>::towards(destination, destination_port, protocol) }
    fn tuple_reply<A: Address>(this: &Tuple<A>, side: Side) -> Tuple<A> { Tuple::<A>::reply(this, side) }
    fn tuple_on<A: Address>(this: &Tuple<A>, side: Side) -> Tuple<A> { Tuple::<A>::on(this, side) }
    fn tuple_addresses<A: Address>(this: &Tuple<A>) -> &[A; 2] { Tuple::<A>::addresses(this) }
    fn tuple_is<A: Address>(this: &Tuple<A>, other: &Tuple<A>) -> bool { Tuple::<A>::is(this, other) }
    fn tuple_traits(it: Tuple<V4>) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn v4_fields(V4 { octets }: V4) { let _: [u8; 4] = octets; }
    fn v4_traits(it: V4) -> impl Address + Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn v6_fields(V6 { octets }: V6) { let _: [u8; 16] = octets; }
    fn v6_traits(it: V6) -> impl Address + Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn bpf_timer_fields(bpf_timer { opaque }: bpf_timer) { let _: [u64; 2] = opaque; }
    fn bpf_timer_traits(it: bpf_timer) -> impl Clone + Copy + Debug + Eq + Hash + PartialEq + Send + Stored + Sync + TryFromBytes { it }
    fn call_decide(frontend: &Frontend, service: &Service, client: Client, masquerade: Masquerade) -> (Outcome, Rule) { decide(frontend, service, client, masquerade) }
    fn call_hash_address<A: Address>(address: &A) -> u32 { hash_address::<A>(address) }
    fn call_legs_in(word: u32) -> u32 { legs_in(word) }
    fn call_mix(value: u64) -> u64 { mix(value) }
    const fn call_seconds_to_ticks(seconds: u32) -> u32 { seconds_to_ticks(seconds) }
    fn call_stride(total_weight: u32) -> u32 { stride(total_weight) }
    const fn call_ticks(nanoseconds: u64) -> u32 { ticks(nanoseconds) }
}

mod checksum {
    use proxy_common::Address;
    use proxy_common::checksum::{CRC_ONE_BYTE, Sum, crc_multiply};
    use std::fmt::Debug;

    const _: u32 = CRC_ONE_BYTE;
    fn sum_of<const N: usize>(words: &[u32; N]) -> Sum { Sum::of::<N>(words) }
    fn sum_pseudo_header<A: Address>(source: &A, destination: &A, protocol: u8, len: u32) -> Sum { Sum::pseudo_header::<A>(source, destination, protocol, len) }
    fn sum_plus(this: Sum, word: u32) -> Sum { Sum::plus(this, word) }
    fn sum_and(this: Sum, other: Sum) -> Sum { Sum::and(this, other) }
    fn sum_replacing(this: Sum, old: u32, new: u32) -> Sum { Sum::replacing(this, old, new) }
    fn sum_replacing_address<A: Address>(this: Sum, old: &A, new: &A) -> Sum { Sum::replacing_address::<A>(this, old, new) }
    fn sum_to_u32(this: Sum) -> u32 { Sum::to_u32(this) }
    fn sum_to_u16(this: Sum) -> u16 { Sum::to_u16(this) }
    fn sum_applied_to(this: Sum, checksum: u16) -> u16 { Sum::applied_to(this, checksum) }
    fn sum_traits(it: Sum) -> impl Clone + Copy + Debug + Default + Send + Sync { it }
    const fn call_crc_multiply(left: u32, right: u32) -> u32 { crc_multiply(left, right) }
}
