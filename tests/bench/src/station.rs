//! A contender's own node. All are wired alike and stay up together, so turns can be short.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use proxy_lab::address::Subnet;
use proxy_lab::{
    Addresses, Cni, Endpoint, Family, Host, Lab, Node, Port, Proxy, Request, SERVER_PORT,
    SERVICE_PORT, Service,
};

use crate::contender::Contender;
use crate::kernel_memory;
use crate::load::sockets::LOAD_PORT;
use crate::options::Options;
use crate::process::ProxyProcess;
use crate::report::Failure;
use crate::rounds::TimedOut;

pub const LOOPBACK: Ipv4Addr = Ipv4Addr::LOCALHOST;
const HEALTH_PORT: u16 = 10256;

pub struct Station {
    pub contender: Contender,
    pub node: Node,
    /// The lab's only one.
    pub family: Family,
    /// Leads to the second pod, which has two addresses.
    pub load_service: Service,
    /// Leads to the first pod of the lab's first node, which has no proxy.
    pub remote_service: Service,
    /// Leads to one of the pods that [`Self::probe_backend`] gives, at first to number 0.
    pub probe_service: Service,
    pub flags: Vec<String>,
    /// For a start or a change.
    pub timeout: Duration,
    third_pod: Host,
    proxy: Option<Proxy>,
    cni_rules: String,
    /// The last start's outcome. kube-proxy is paused between its turns.
    started: RefCell<Option<Result<ProxyProcess, Failure>>>,
}

impl Station {
    pub fn new(lab: &Lab, index: u8, contender: Contender, options: &Options) -> Result<Self> {
        let number = 4 + index;
        let node = lab.add_node(number, Proxy::Agent(options.agent()))?;
        // A NodePort's packets leave by the device that they came in on.
        for device in ["all", "eth0"] {
            node.sysctl(&format!("ipv4/conf/{device}/send_redirects"), 0)?;
        }
        // A client would otherwise run out of ports within a turn.
        for host in node.pods.iter().chain([&*node]) {
            host.sysctl("ipv4/tcp_max_tw_buckets", 0)?;
        }
        let (server, alias) = (&node.pods[1], Subnet::pods_of(number).host(100));
        let family = lab.stack().primary();
        let flags = family.pick("", "nodad preferred_lft 0");
        server.sh(format!("ip address add {} dev eth0 {flags}", alias[family]))?;
        if lab.cni() == Cni::Routed {
            node.sh(format!("ip route add {} dev pod1", alias[family]))?;
        }

        let station = Self {
            contender,
            family,
            remote_service: load_service().backends(&[&lab.nodes[0].pods[0]]),
            load_service: load_service().endpoints([server.ip, alias].map(Endpoint::at)),
            probe_service: tcp_service(SERVER_PORT).backends(&[server]),
            flags: contender.flag().into_iter().map(String::from).collect(),
            third_pod: node.add_pod()?,
            proxy: contender.proxy(&options.agent()),
            cni_rules: node.sh("nft list ruleset")?,
            timeout: options.timeout(),
            started: RefCell::default(),
            node,
        };
        lab.write(&station.load_service)?;
        lab.write(&station.remote_service)?;
        lab.write(&station.probe_service)?;
        Ok(station)
    }

    pub fn ip(&self, addresses: Addresses) -> IpAddr {
        addresses[self.family]
    }

    pub fn client(&self) -> &Host {
        &self.node.pods[0]
    }

    pub fn probe_backend(&self, number: usize) -> &Host {
        [&self.node.pods[1], &self.third_pod][number % 2]
    }

    pub fn probe(&self) -> Request {
        self.probe_service
            .on_cluster_ip(self.family.tcp())
            .impatient()
    }

    /// Starts the proxy on a node with no rules and no maps, and returns how long it took to serve.
    pub fn cold_start(&self) -> Result<Duration> {
        let Some(proxy) = &self.proxy else {
            return Ok(Duration::ZERO);
        };
        self.stop()?;
        let start = Instant::now();
        let mut command = self.node.proxy_command(proxy, &self.flags);
        let mut process = ProxyProcess::spawn(&self.node, &mut command)?;
        let outcome = self
            .time_until(&mut process, start, || self.is_serving())
            .and_then(|time| {
                process.await_idle(self.timeout)?;
                self.pause(&process)?;
                // Entries of the probes that came too early would keep later ones untranslated.
                self.flush_conntrack()?;
                Ok(time)
            });
        let state = outcome.as_ref().map(|_| process).map_err(Failure::of);
        self.started.replace(Some(state));
        outcome
    }

    fn is_serving(&self) -> bool {
        let is_live = || {
            [LOOPBACK.into(), self.ip(self.node.ip)]
                .into_iter()
                .any(|address: IpAddr| {
                    let response = self.node.get((address, HEALTH_PORT), "/livez");
                    response.is_ok_and(|response| response.status == 200)
                })
        };
        self.client().ask(self.probe()).is_ok() && is_live()
    }

    /// Starts the proxy unless that has been tried, and repeats the failure if there was one.
    pub fn ensure_started(&self) -> Result<()> {
        match &*self.started.borrow() {
            Some(Ok(_)) => return Ok(()),
            Some(Err(failure)) => return Err(failure.clone()).context("at its start"),
            None => {}
        }
        self.cold_start().map(drop)
    }

    /// Lends the proxy, and does not wake it.
    pub fn with_process<T>(&self, work: impl FnOnce(&mut ProxyProcess) -> Result<T>) -> Result<T> {
        self.ensure_started()?;
        match &mut *self.started.borrow_mut() {
            Some(Ok(process)) => work(process),
            _ => anyhow::bail!("there is no proxy"),
        }
    }

    /// Lets the proxy run for as long as `work` does.
    pub fn awake<T>(&self, work: impl FnOnce(&mut ProxyProcess) -> Result<T>) -> Result<T> {
        self.with_process(|process| {
            process.set_paused(false)?;
            let outcome = process
                .await_idle(self.timeout)
                .and_then(|()| work(process));
            self.pause(process)?;
            outcome
        })
    }

    /// The agent runs on, since it must grow its tables and greet other nodes.
    fn pause(&self, process: &ProxyProcess) -> Result<()> {
        process.set_paused(!self.contender.is_ours())
    }

    pub fn await_idle(&self, process: &ProxyProcess) -> Result<()> {
        process.await_idle(self.timeout)
    }

    /// Polls ever more slowly, which takes little CPU from the proxy and errs by about 1%.
    pub fn time_until(
        &self,
        process: &mut ProxyProcess,
        start: Instant,
        mut is_done: impl FnMut() -> bool,
    ) -> Result<Duration> {
        while !is_done() {
            process.ensure_running()?;
            ensure!(start.elapsed() < self.timeout, TimedOut(self.timeout));
            sleep(start.elapsed() / 100);
        }
        Ok(start.elapsed())
    }

    /// Ends the proxy and removes all that it left on the node.
    pub fn stop(&self) -> Result<()> {
        if self.started.take().is_none() {
            return Ok(());
        }
        if self.contender.is_ours() {
            return self.node.cli(&["cleanup"]).map(drop);
        }
        self.restore_cni_rules()?;
        let legacy = "if iptables --version | grep -qv nf_tables; then
            for table in filter nat mangle; do iptables -t $table -F; iptables -t $table -X; done
        fi";
        self.node.sh(legacy).map(drop)
    }

    /// Ends the proxy, and returns the kernel's memory for its nftables rules and sets.
    pub fn stop_and_weigh_rules(&self) -> Result<f64> {
        self.with_process(|process| process.set_paused(true))?;
        let mib = kernel_memory::mib_freed_by(|| self.restore_cni_rules());
        self.stop().and(mib)
    }

    fn restore_cni_rules(&self) -> Result<()> {
        self.node.nft(format!("flush ruleset\n{}", self.cni_rules))
    }

    /// All namespaces share conntrack's hash table, so one contender's entries slow the next.
    pub fn flush_conntrack(&self) -> Result<()> {
        self.node.sh("conntrack --flush").map(drop)
    }
}

pub fn tcp_service(target: u16) -> Service {
    Service::cluster_ip().ports(vec![Port::new("tcp", "TCP", SERVICE_PORT, target)])
}

/// With a TCP and a UDP port for each of two CPUs.
fn load_service() -> Service {
    let ports = (0..2).flat_map(|cpu| {
        let port = |protocol: &'static str| {
            let name = format!("{}-{cpu}", protocol.to_lowercase());
            Port::new(&name, protocol, SERVICE_PORT + cpu, LOAD_PORT + cpu)
        };
        [port("TCP"), port("UDP")]
    });
    Service::cluster_ip().ports(ports.collect())
}
