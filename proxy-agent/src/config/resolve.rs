//! From the settings' texts to what they mean together.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use proxy_common::Scheduler;
use proxy_common::tunnel::Forwarding;

use super::render::render;
use super::setting::Setting;
use super::table::*;
use super::values::Values;
use super::{Action, Config, Flags, Note, Servers, Source, Startup, gates, parse};
use crate::host::sysctls;
use crate::logging;
use crate::model::Defaults;
use crate::options::{
    FastPathMode, Limits, NodePortAddresses, Options, PodDetection, SocketLb, XdpMode,
};

/// kube-proxy's mode. It says which settings apply, and whom we follow where the modes disagree.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Iptables,
    Ipvs,
    Nftables,
}

const MODES: [(&str, Mode); 3] = [
    ("iptables", Mode::Iptables),
    ("ipvs", Mode::Ipvs),
    ("nftables", Mode::Nftables),
];
const XDP_MODES: [(&str, XdpMode); 3] = [
    ("off", XdpMode::Off),
    ("native", XdpMode::Native),
    ("generic", XdpMode::Generic),
];
const SOCKET_LB_MODES: [(&str, SocketLb); 3] = [
    ("off", SocketLb::Off),
    ("host", SocketLb::Host),
    ("all", SocketLb::All),
];
/// The longest name of a network device.
const MAX_DEVICE_NAME: usize = libc::IFNAMSIZ - 1;

impl Flags {
    /// Reads the `--config` file, if any, and checks every value.
    pub fn resolve(&self) -> Result<(Startup, Vec<Note>)> {
        let mut notes = Vec::new();
        let values = Values::merge(self, &mut notes)?;
        let mode = values.parse(&MODE, |text| parse::one_of(&MODES, text))?;
        let logging = logging::Settings {
            verbosity: values.integer(&VERBOSITY)?,
            json: values.parse(&LOG_FORMAT, |text| {
                parse::one_of(&[("text", false), ("json", true)], text)
            })?,
        };
        let bind_address = values.parse(&BIND_ADDRESS, parse::ip)?;
        let servers = servers(&values, mode, bind_address)?;
        let config = Config {
            node_name: node_name(&values)?,
            node_address: Some(bind_address).filter(|ip| !ip.is_unspecified() && !ip.is_loopback()),
            state_path: values.optional(&STATE_PATH),
            source: source(&values),
            datapath: datapath(&values, mode, &logging, &servers)?,
            defaults: defaults(&values, mode)?,
            gates: gates::resolve(&values, &mut notes)?,
            sync_period: sync_period(&values, mode)?,
            min_sync_period: min_sync_period(&values)?,
            remove_kube_proxy_rules: values.switch(&REMOVE_RULES),
            servers,
        };
        notes.extend(advice(&values, mode));
        let startup = Startup {
            action: action(&values)?,
            config,
            conntrack: conntrack(&values)?,
            logging,
            oom_score: values.integer(&OOM_SCORE)?,
            file: values.file,
        };
        Ok((startup, notes))
    }
}

fn action(values: &Values) -> Result<Action> {
    Ok(match values.optional(&WRITE_CONFIG_TO) {
        Some(path) => Action::WriteConfig {
            path,
            text: render(values)?,
        },
        None if values.switch(&CLEANUP) => Action::Cleanup,
        None if values.switch(&INIT_ONLY) => Action::InitOnly,
        None => Action::Run,
    })
}

fn node_name(values: &Values) -> Result<String> {
    let name = match values.optional(&HOSTNAME) {
        Some(name) => name,
        None => nix::unistd::gethostname()
            .context("cannot read the host name")?
            .to_string_lossy()
            .into_owned(),
    };
    let name = name.trim().to_lowercase();
    ensure!(
        !name.is_empty(),
        "the host name is empty: name this Node with --hostname-override"
    );
    Ok(name)
}

fn source(values: &Values) -> Source {
    match values.optional(&FROM_FILES) {
        Some(directory) => Source::Files(directory),
        None => Source::Api {
            kubeconfig: values.optional(&KUBECONFIG),
            master: values.optional(&MASTER),
        },
    }
}

fn datapath(
    values: &Values,
    mode: Mode,
    logging: &logging::Settings,
    servers: &Servers,
) -> Result<Options> {
    Ok(Options {
        pin_path: values.text(&PIN_PATH).into(),
        cgroup_root: values.optional(&CGROUP_ROOT),
        xdp: values.parse(&XDP, |text| parse::one_of(&XDP_MODES, text))?,
        socket_lb: values.parse(&SOCKET_LB, |text| {
            (!text.is_empty())
                .then(|| parse::one_of(&SOCKET_LB_MODES, text))
                .transpose()
        })?,
        loopback_fallback: values.switch(&LOOPBACK_FALLBACK),
        masquerade_all: values.switch(&MASQUERADE_ALL),
        pod_detection: pod_detection(values)?,
        node_port_addresses: values.parse(&NODE_PORT_ADDRESSES, node_port_addresses)?,
        localhost_node_ports: match mode {
            Mode::Iptables => values.switch(&LOCALHOST_NODE_PORTS),
            Mode::Ipvs => false,
            Mode::Nftables => gates::nftables_localhost_node_ports(values)?,
        },
        timeouts: conntrack(values)?.flow_timeouts(),
        limits: Limits {
            services: values.integer(&MAX_SERVICES)?,
            endpoints: values.integer(&MAX_ENDPOINTS)?,
            flows: max_flows(values)?,
        },
        memory_limit: None,
        debug_log: logging.shows_datapath(),
        host_root: values.text(&HOST_ROOT).into(),
        masquerade_mark: 1 << values.integer::<u32>(&MASQUERADE_BIT)?,
        fast_path: values.parse(&FAST_PATH, |text| {
            use FastPathMode::{All, Auto, Off};
            parse::one_of(&[("auto", Auto), ("all", All), ("off", Off)], text)
        })?,
        failover: values.switch(&FAILOVER),
        service_metrics: match values.text(&SERVICE_METRICS) {
            text if text.eq_ignore_ascii_case("backends") => {
                crate::options::ServiceMetrics::Backends
            }
            _ if values.switch(&SERVICE_METRICS) => crate::options::ServiceMetrics::Ports,
            _ => crate::options::ServiceMetrics::Off,
        },
        tunnel_port: values.integer(&TUNNEL_PORT)?,
        replies_follow_routes: values.switch(&REPLY_BY_ROUTES),
        asks_for_liberal_conntrack: values.switch(&TCP_BE_LIBERAL),
        node_ports_on_primary: parse::list(values.text(&NODE_PORT_ADDRESSES)).any(is_primary),
        health_port: servers.health.map_or(0, |address| address.port()),
    })
}

/// Unless it is given, there is as much room as kube-proxy would have.
fn max_flows(values: &Values) -> Result<u32> {
    let flows: u32 = values.integer(&MAX_FLOWS)?;
    let in_conntrack = conntrack(values)?
        .max()
        .filter(|_| !values.is_given(&MAX_FLOWS));
    Ok(flows.max(in_conntrack.unwrap_or(0).min(LARGEST_LIMIT)))
}

fn pod_detection(values: &Values) -> Result<PodDetection> {
    let ranges = values.parse(&CLUSTER_CIDR, |text| match parse::cidrs(text)? {
        ranges if ranges.len() < 2 => Ok(ranges),
        ranges if ranges.len() == 2 && ranges[0].addr().is_ipv4() != ranges[1].addr().is_ipv4() => {
            Ok(ranges)
        }
        _ => Err("must be one CIDR range, or one for each family".into()),
    })?;
    let device = |setting| {
        values.parse(setting, |name| match name.len() {
            1..=MAX_DEVICE_NAME => Ok(name.to_owned()),
            _ => Err(format!(
                "must have 1 to {MAX_DEVICE_NAME} characters under {}",
                values.text(&DETECT_LOCAL)
            )),
        })
    };
    let modes: [(&str, &dyn Fn() -> Result<PodDetection>); 4] = [
        ("ClusterCIDR", &|| {
            Ok(PodDetection::ClusterCidr(ranges.clone()))
        }),
        ("NodeCIDR", &|| Ok(PodDetection::NodeCidr)),
        ("BridgeInterface", &|| {
            device(&POD_BRIDGE).map(PodDetection::BridgeInterface)
        }),
        ("InterfaceNamePrefix", &|| {
            device(&POD_PREFIX).map(PodDetection::InterfaceNamePrefix)
        }),
    ];
    values.parse(&DETECT_LOCAL, |text| parse::one_of(&modes, text))?()
}

fn is_primary(entry: &str) -> bool {
    entry.eq_ignore_ascii_case("primary")
}

/// Among ranges, `primary` is left to [`Options::node_ports_on_primary`].
fn node_port_addresses(text: &str) -> Result<NodePortAddresses, String> {
    let mut ranges = Vec::new();
    for entry in parse::list(text).filter(|entry| !is_primary(entry)) {
        let found = match &*entry.to_ascii_lowercase() {
            "all" => parse::cidrs("0.0.0.0/0,::/0")?,
            "localhost" => parse::cidrs("127.0.0.0/8,::1/128")?,
            _ => {
                parse::cidrs(entry).map_err(|allowed| allowed + ", or primary, localhost or all")?
            }
        };
        ranges.extend(found);
    }
    Ok(match parse::list(text).next() {
        None => NodePortAddresses::All,
        Some(_) if ranges.is_empty() => NodePortAddresses::Primary,
        Some(_) => NodePortAddresses::Within(ranges),
    })
}

fn scheduler(values: &Values, mode: Mode) -> Result<Scheduler> {
    if mode != Mode::Ipvs || values.is_given(&SCHEDULER) {
        return values.parse(&SCHEDULER, parse::scheduler);
    }
    Ok(match values.parse(&IPVS_SCHEDULER, parse::scheduler)? {
        // kube-proxy's `mh` hashes the client's port too.
        Scheduler::Maglev => Scheduler::PortMaglev,
        other => other,
    })
}

fn defaults(values: &Values, mode: Mode) -> Result<Defaults> {
    let modes = Forwarding::ALL.map(|mode| (mode.name(), mode));
    Ok(Defaults {
        scheduler: scheduler(values, mode)?,
        prefer_local: values.switch(&PREFER_LOCAL),
        failover: values.switch(&FAILOVER),
        forwarding: values.parse(&FORWARDING, |text| parse::one_of(&modes, text))?,
        external_ips_are_open: mode == Mode::Iptables,
    })
}

fn sync_period(values: &Values, mode: Mode) -> Result<Duration> {
    let inherited = values.duration(if mode == Mode::Ipvs {
        &IPVS_SYNC_PERIOD
    } else {
        &IPTABLES_SYNC_PERIOD
    })?;
    if !values.is_given(&SYNC_PERIOD) && !inherited.is_zero() {
        return Ok(inherited);
    }
    values.parse(&SYNC_PERIOD, |text| match parse::duration(text)? {
        Duration::ZERO => Err("must be greater than 0".into()),
        period => Ok(period),
    })
}

/// In a file, kube-proxy takes zero for its default.
fn min_sync_period(values: &Values) -> Result<Duration> {
    match values.duration(&MIN_SYNC_PERIOD)? {
        Duration::ZERO if values.file.is_some() => {
            parse::duration(MIN_SYNC_PERIOD.default).map_err(anyhow::Error::msg)
        }
        period => Ok(period),
    }
}

fn servers(values: &Values, mode: Mode, bind_address: IpAddr) -> Result<Servers> {
    let address = |setting: &Setting, port: &Setting, default_v6: Ipv6Addr| -> Result<_> {
        let port = values.integer(port)?;
        if port == 0 || values.given(setting) == Some("") {
            return Ok(None);
        }
        let address = values.parse(setting, |text| parse::socket_address(text, port))?;
        Ok(Some(match bind_address {
            _ if values.is_given(setting) => address,
            // Only in a file do kube-proxy's defaults follow the family of `bindAddress`.
            IpAddr::V6(_) if values.file.is_some() => SocketAddr::new(default_v6.into(), port),
            _ => SocketAddr::new(address.ip(), port),
        }))
    };
    Ok(Servers {
        health: address(&HEALTH_ADDRESS, &HEALTH_PORT, Ipv6Addr::UNSPECIFIED)?,
        metrics: address(&METRICS_ADDRESS, &METRICS_PORT, Ipv6Addr::LOCALHOST)?,
        hard_fail: values.switch(&HARD_FAIL),
        proxy_mode: MODES[mode as usize].0,
    })
}

fn conntrack(values: &Values) -> Result<sysctls::Settings> {
    Ok(sysctls::Settings {
        root: values.text(&HOST_ROOT).into(),
        max_per_core: values.integer(&MAX_PER_CORE)?,
        min: values.integer(&CONNTRACK_MIN)?,
        tcp_established: values.duration(&TCP_ESTABLISHED)?,
        tcp_close_wait: values.duration(&TCP_CLOSE_WAIT)?,
        udp: values.duration(&UDP_TIMEOUT)?,
        udp_stream: values.duration(&UDP_STREAM)?,
        tcp_be_liberal: values.switch(&TCP_BE_LIBERAL),
    })
}

/// Settings that are valid, but do not do what their author may think.
fn advice(values: &Values, mode: Mode) -> Vec<Note> {
    let of_other_modes: &[Setting] = match mode {
        Mode::Iptables => &[IPVS_SCHEDULER, IPVS_SYNC_PERIOD],
        Mode::Ipvs => &[LOCALHOST_NODE_PORTS, IPTABLES_SYNC_PERIOD],
        Mode::Nftables => &[LOCALHOST_NODE_PORTS, IPVS_SCHEDULER, IPVS_SYNC_PERIOD],
    };
    let mut notes: Vec<_> = (of_other_modes.iter())
        .filter(|setting| match values.file {
            Some(_) => !setting.is_neutral(values.text(setting)),
            None => values.is_given(setting),
        })
        .map(|setting| Note::OtherMode(values.origin(setting)))
        .collect();
    if mode == Mode::Nftables && values.text(&NODE_PORT_ADDRESSES).is_empty() {
        notes.push(Note::Advice(
            "NodePorts are served on all addresses; for what kube-proxy's nftables mode did, set nodePortAddresses to primary",
        ));
    }
    notes
}
