//! Every flag and every field of the file, once. `docs/configuration.md` is checked against this.

use super::setting::Kind::{self, Duration, Integer, List, Number, Switch, SwitchOr, Text};
use super::setting::Precedence::{FileIfSet, Flag};
use super::setting::Setting;

pub const DEFAULT_PIN_PATH: &str = "/sys/fs/bpf/ebpf-proxy";

const COUNT: Kind = Integer(0, i32::MAX as i64);
const PORT: Kind = Integer(0, 65_535);
/// Some maps hold a multiple of their limit, which has to fit the kernel's bounds too.
pub const LARGEST_LIMIT: u32 = 1 << 24;
const LIMIT: Kind = Integer(1, LARGEST_LIMIT as _);
const ANY: Kind = Text("VALUE");

const fn flag(name: &'static str, kind: Kind) -> Setting {
    Setting::new(name, kind)
}

const fn field(path: &'static str, kind: Kind) -> Setting {
    Setting::new("", kind).field(path)
}

/// Declares a constant for each setting, and a list of them all.
macro_rules! settings {
    ($list:ident: $($name:ident = $setting:expr;)*) => {
        $(pub const $name: Setting = $setting;)*
        pub const $list: &[Setting] = &[$($name),*];
    };
}

settings! {
    OURS:
    FROM_FILES = flag("from-files", Text("DIR"))
        .help("Read Services, EndpointSlices and the Node from watched YAML or JSON files, with no API server");
    PIN_PATH = flag("pin-path", Text("DIR")).default(DEFAULT_PIN_PATH)
        .help("Where maps and links are pinned, on a BPF file system");
    STATE_PATH = flag("state-path", Text("DIR"))
        .help("A directory that outlasts a reboot, for the addresses of the API servers that have been learnt");
    CGROUP_ROOT = flag("cgroup-root", Text("DIR"))
        .help("Where socket hooks attach; by default the node's cgroup v2 root");
    HOST_ROOT = flag("host-root", Text("DIR")).default("/")
        .help("Under which proc/sys/net and sys/module are writable, for the conntrack settings");
    FAST_PATH = flag("fast-path", Text("MODE")).default("auto")
        .help("Take established flows past the node's stack in TC: auto for Services', all for pods' others too, or off");
    XDP = flag("xdp", Text("MODE")).default("off")
        .help("Take established flows between uplinks past the stack in XDP: off, native or generic");
    SOCKET_LB = flag("socket-lb", Text("MODE"))
        .help("Pick for the node's own TCP in a socket hook: host, the default, or off, which leaves it to netfilter's random draw. all means host");
    SCHEDULER = flag("scheduler", Text("NAME")).default("random")
        .help("For Services with no annotation: random, rr, wrr, lc, wlc, sed, nq, sh, mh, sh-port, mh-port or latency");
    FORWARDING = flag("forwarding", Text("MODE")).default("nat")
        .help("For Services with no annotation, how outside clients reach other nodes' backends: nat, or with their own address by tunnel or direct");
    TUNNEL_PORT = flag("tunnel-port", Integer(1, 65_535)).default("4790")
        .help("The UDP port of the tunnel between nodes, the same on all of them");
    PREFER_LOCAL = flag("prefer-local", Switch)
        .help("For Services with no annotation: use this node's backends when it has any");
    FAILOVER = flag("failover", Switch).default("true")
        .help("Send a SYN that a backend refuses or ignores to another, and avoid backends that keep failing");
    SERVICE_METRICS = flag("service-metrics", SwitchOr("backends"))
        .help("Count connections, failures, retries, packets and bytes for each Service port; with =backends, also connections, failures and times to connect for each backend");
    LOOPBACK_FALLBACK = flag("loopback-fallback", Switch)
        .help("Send a TCP connection for ::1 that has no listener there to the listener on 127.0.0.1");
    REPLY_BY_ROUTES = flag("reply-by-routes", Switch)
        .help("Send replies where the routes say, and not out of the device that the request came in on");
    REMOVE_RULES = flag("remove-kube-proxy-rules", Switch)
        .help("Remove the rules that kube-proxy left, once the maps are complete");
    SYNC_PERIOD = flag("sync-period", Duration).default("30s")
        .help("How often the kernel's state is checked for drift");
    MAX_SERVICES = flag("max-services", LIMIT).default("131072")
        .help("Room for Service ports, in each family");
    MAX_ENDPOINTS = flag("max-endpoints", LIMIT).default("1048576")
        .help("Room for backends, summed over all Service ports, in each family");
    MAX_FLOWS = flag("max-flows", LIMIT).default("262144")
        .help("Room for open connections, in each family. The default rises to nf_conntrack_max");
}

settings! {
    KUBE_PROXYS:
    CONFIG = flag("config", Text("FILE"))
        .help("A KubeProxyConfiguration, which wins over kube-proxy's flags");
    KUBECONFIG = flag("kubeconfig", Text("FILE")).field("clientConnection.kubeconfig").precedence(FileIfSet)
        .help("How to reach the API server; by default the pod's service account");
    MASTER = flag("master", List("URLS"))
        .help("The address of the API server, or of several, in place of the one in the kubeconfig");
    HOSTNAME = flag("hostname-override", Text("NAME")).field("hostnameOverride").precedence(Flag)
        .help("This Node's name; by default the host name");
    BIND_ADDRESS = flag("bind-address", Text("IP")).field("bindAddress").default("0.0.0.0")
        .help("This node's primary address, in place of the Node's");
    MODE = flag("proxy-mode", Text("MODE")).field("mode").default("iptables")
        .spellings(&["iptables", "ipvs", "nftables"])
        .help("Whose settings apply: iptables, ipvs or nftables");
    CLUSTER_CIDR = flag("cluster-cidr", Text("CIDRS")).field("clusterCIDR")
        .help("The pods' address range, or one for each family");
    DETECT_LOCAL = flag("detect-local-mode", Text("MODE")).field("detectLocalMode").default("ClusterCIDR")
        .spellings(&["ClusterCIDR", "NodeCIDR", "BridgeInterface", "InterfaceNamePrefix"])
        .help("How a pod's traffic is recognised: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix");
    POD_BRIDGE = flag("pod-bridge-interface", Text("NAME")).field("detectLocal.bridgeInterface")
        .help("The pods' bridge, for BridgeInterface");
    POD_PREFIX = flag("pod-interface-name-prefix", Text("PREFIX")).field("detectLocal.interfaceNamePrefix")
        .help("How the names of the pods' devices start, for InterfaceNamePrefix");
    MASQUERADE_ALL = flag("masquerade-all", Switch).field("iptables.masqueradeAll")
        .help("Apply SNAT to all traffic for ClusterIPs");
    MASQUERADE_BIT = flag("iptables-masquerade-bit", Integer(0, 31)).field("iptables.masqueradeBit").default("14")
        .help("The bit of the firewall mark that asks netfilter for SNAT");
    NODE_PORT_ADDRESSES = flag("nodeport-addresses", List("CIDRS")).field("nodePortAddresses")
        .help("The addresses that serve NodePorts: ranges, primary, localhost and all, in any mix; by default all");
    LOCALHOST_NODE_PORTS = flag("iptables-localhost-nodeports", Switch).field("iptables.localhostNodePorts").default("true")
        .help("In iptables mode, let the node reach NodePorts on 127.0.0.1");
    FEATURE_GATES = flag("feature-gates", List("GATES")).field("featureGates")
        .help("kube-proxy's feature gates, like AllowServiceExternalIPs=false");
    IPVS_SCHEDULER = flag("ipvs-scheduler", Text("NAME")).field("ipvs.scheduler").default("rr")
        .spellings(&["rr", "wrr", "lc", "wlc", "sed", "nq", "sh", "mh"])
        .help("In ipvs mode, the default of --scheduler, where mh means mh-port");
    IPVS_SYNC_PERIOD = flag("ipvs-sync-period", Duration).field("ipvs.syncPeriod").default("30s")
        .help("In ipvs mode, the default of --sync-period");
    IPTABLES_SYNC_PERIOD = flag("iptables-sync-period", Duration).field("iptables.syncPeriod").default("30s")
        .help("In the other modes, the default of --sync-period");
    MIN_SYNC_PERIOD = flag("iptables-min-sync-period", Duration).field("iptables.minSyncPeriod").default("1s")
        .help("The least time between our commits to nftables, after a burst of two; the BPF maps never wait");
    MAX_PER_CORE = flag("conntrack-max-per-core", COUNT).field("conntrack.maxPerCore").default("32768")
        .help("Sets nf_conntrack_max to this for each CPU; 0 leaves it alone");
    CONNTRACK_MIN = flag("conntrack-min", COUNT).field("conntrack.min").default("131072")
        .help("The least that nf_conntrack_max is set to");
    TCP_ESTABLISHED = flag("conntrack-tcp-timeout-established", Duration).field("conntrack.tcpEstablishedTimeout").default("24h")
        .help("Idle time that ends an established TCP flow; 0 keeps the node's");
    TCP_CLOSE_WAIT = flag("conntrack-tcp-timeout-close-wait", Duration).field("conntrack.tcpCloseWaitTimeout").default("1h")
        .help("Idle time that ends a half-closed TCP flow; 0 keeps the node's");
    UDP_TIMEOUT = flag("conntrack-udp-timeout", Duration).field("conntrack.udpTimeout").default("0s")
        .help("Idle time that ends an unanswered UDP flow; 0 keeps the node's");
    UDP_STREAM = flag("conntrack-udp-timeout-stream", Duration).field("conntrack.udpStreamTimeout").default("0s")
        .help("Idle time that ends an answered UDP flow; 0 keeps the node's");
    TCP_BE_LIBERAL = flag("conntrack-tcp-be-liberal", Switch).field("conntrack.tcpBeLiberal")
        .help("Sets nf_conntrack_tcp_be_liberal");
    HEALTH_ADDRESS = flag("healthz-bind-address", Text("IP:PORT")).field("healthzBindAddress").default("0.0.0.0:10256")
        .help("Where health checks are served; an empty flag turns them off");
    HEALTH_PORT = flag("healthz-port", PORT).default("10256")
        .help("The port for a --healthz-bind-address that has none; 0 turns the server off");
    METRICS_ADDRESS = flag("metrics-bind-address", Text("IP:PORT")).field("metricsBindAddress").default("127.0.0.1:10249")
        .help("Where metrics are served; an empty flag turns them off");
    METRICS_PORT = flag("metrics-port", PORT).default("10249")
        .help("The port for a --metrics-bind-address that has none; 0 turns the server off");
    HARD_FAIL = flag("bind-address-hard-fail", Switch).field("bindAddressHardFail")
        .help("Stop if the health or metrics port is busy, instead of trying again");
    OOM_SCORE = flag("oom-score-adj", Integer(-1000, 1000)).field("oomScoreAdj").default("-999")
        .help("The agent's oom_score_adj");
    VERBOSITY = flag("v", COUNT).field("logging.verbosity").precedence(Flag).default("0")
        .help("3 adds the agent's debug messages, 5 the datapath's, 7 those of libraries");
    LOG_FORMAT = flag("logging-format", Text("FORMAT")).field("logging.format").precedence(Flag).default("text")
        .spellings(&["text", "json"])
        .help("text or json");
    INIT_ONLY = flag("init-only", Switch)
        .help("Set the conntrack sysctls and exit");
    CLEANUP = flag("cleanup", Switch)
        .help("Remove our programs and maps, and any rules that kube-proxy left, and exit");
    WRITE_CONFIG_TO = flag("write-config-to", Text("FILE"))
        .help("Write the settings in force as a KubeProxyConfiguration and exit");
}

/// kube-proxy's settings that have no meaning here. They are checked, and named in the log.
pub const IGNORED: &[Setting] = &[
    flag("boot-id-file", ANY),
    flag("config-sync-period", Duration)
        .field("configSyncPeriod")
        .default("15m"),
    flag("ipvs-exclude-cidrs", List("CIDRS")).field("ipvs.excludeCIDRs"),
    flag("ipvs-min-sync-period", Duration)
        .field("ipvs.minSyncPeriod")
        .default("1s"),
    flag("ipvs-strict-arp", Switch).field("ipvs.strictARP"),
    flag("ipvs-tcp-timeout", Duration).field("ipvs.tcpTimeout"),
    flag("ipvs-tcpfin-timeout", Duration).field("ipvs.tcpFinTimeout"),
    flag("ipvs-udp-timeout", Duration).field("ipvs.udpTimeout"),
    flag("kube-api-burst", COUNT)
        .field("clientConnection.burst")
        .default("10"),
    flag("kube-api-content-type", ANY)
        .field("clientConnection.contentType")
        .default("application/vnd.kubernetes.protobuf"),
    flag("kube-api-qps", Number)
        .field("clientConnection.qps")
        .default("5"),
    flag("log-flush-frequency", ANY)
        .field("logging.flushFrequency")
        .default("5s"),
    flag("log-json-info-buffer-size", ANY).field("logging.options.json.infoBufferSize"),
    flag("log-json-split-stream", Switch).field("logging.options.json.splitStream"),
    flag("log-text-info-buffer-size", ANY).field("logging.options.text.infoBufferSize"),
    flag("log-text-split-stream", Switch).field("logging.options.text.splitStream"),
    flag("machine-id-file", ANY),
    flag("profiling", Switch).field("enableProfiling"),
    flag("proxy-port-range", ANY).field("portRange"),
    flag("show-hidden-metrics-for-version", ANY).field("showHiddenMetricsForVersion"),
    flag("vmodule", List("PATTERNS")).field("logging.vmodule"),
    field("clientConnection.acceptContentTypes", ANY),
    field("udpIdleTimeout", Duration).default("250ms"),
    field("windowsRunAsService", Switch),
    field("winkernel.enableDSR", Switch),
    field("winkernel.forwardHealthCheckVip", Switch),
    field("winkernel.networkName", ANY),
    field("winkernel.rootHnsEndpointName", ANY),
    field("winkernel.sourceVip", ANY),
    // klog's, which older manifests still pass.
    flag("add-dir-header", Switch),
    flag("alsologtostderr", Switch),
    flag("alsologtostderrthreshold", ANY),
    flag("legacy-stderr-threshold-behavior", Switch),
    flag("log-backtrace-at", ANY),
    flag("log-dir", ANY),
    flag("log-file", ANY),
    flag("log-file-max-size", ANY),
    flag("logtostderr", Switch),
    flag("one-output", Switch),
    flag("skip-headers", Switch),
    flag("skip-log-headers", Switch),
    flag("stderrthreshold", ANY),
];

pub fn all() -> impl Iterator<Item = &'static Setting> {
    OURS.iter().chain(KUBE_PROXYS).chain(IGNORED)
}
