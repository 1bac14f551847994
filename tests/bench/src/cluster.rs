//! The lab with its stations, and the Services that are there only to make it large.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::{fs, thread};

use anyhow::Result;
use proxy_lab::address::PODS;
use proxy_lab::{ApiServer, Builder, Endpoint, Lab, SERVER_PORT, Service, Source, Stack};
use serde_json::{Value, json};

use crate::contender::Contender;
use crate::options::Options;
use crate::rounds::progress;
use crate::station::{Station, tcp_service};

/// Enough to keep the API server busy while some wait for etcd.
const WRITERS: usize = 8;

pub struct Cluster {
    pub stations: Vec<Station>,
    pub fillers: Vec<Service>,
    pub lab: Lab,
}

impl Cluster {
    /// With a station for each of `contenders` that the options allow.
    pub fn new(options: &Options, source: Source, contenders: &[Contender]) -> Result<Self> {
        Self::on(
            Lab::builder().stack(Stack::V4Only).source(source),
            options,
            contenders,
        )
    }

    pub fn on(builder: Builder, options: &Options, contenders: &[Contender]) -> Result<Self> {
        progress("Building a lab");
        let lab = builder
            .proxy(proxy_lab::Proxy::Agent(options.agent()))
            .proxies(0)
            .start()?;
        let entered = contenders.iter().filter(|&&one| options.enters(one));
        let stations = (0..)
            .zip(entered)
            .map(|(index, &contender)| Station::new(&lab, index, contender, options))
            .collect::<Result<_>>()?;
        Ok(Self {
            stations,
            fillers: Vec::new(),
            lab,
        })
    }

    pub fn size(&self) -> u32 {
        self.fillers.len() as u32
    }

    pub fn stations_of<'a>(&'a self, wanted: &[Contender]) -> impl Iterator<Item = &'a Station> {
        self.stations
            .iter()
            .filter(|station| wanted.contains(&station.contender))
    }

    /// Stops every proxy, and adds Services until there are `size` beside the measured ones.
    pub fn grow(&mut self, size: u32, endpoints_each: u32) -> Result<()> {
        self.stations.iter().try_for_each(Station::stop)?;
        progress(format!(
            "Growing the cluster to {size} Services with {endpoints_each} endpoints each"
        ));
        let services = fillers(self.size()..size, endpoints_each);
        match self.lab.api() {
            Ok(api) => post_all(api, self.lab.stack(), &services)?,
            Err(_) => write_list(
                &self.lab.manifests()?.join(format!("up-to-{size}.json")),
                &services,
            )?,
        }
        self.fillers.extend(services);
        Ok(())
    }
}

pub fn fillers(numbers: Range<u32>, endpoints_each: u32) -> Vec<Service> {
    numbers
        .map(|_| tcp_service(SERVER_PORT).endpoints(absent_pods(endpoints_each)))
        .collect()
}

/// Endpoints with the fields that the control plane gives them, at addresses that nobody has.
pub fn absent_pods(count: u32) -> impl Iterator<Item = Endpoint> {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let first = MADE.fetch_add(count, Ordering::Relaxed);
    (first..first + count).map(|number| {
        let pod = json!({
            "kind": "Pod",
            "namespace": "default",
            "name": format!("workload-7d9c6b5f48-{number:05x}"),
            "uid": format!("00000000-0000-4000-8000-{number:012x}"),
        });
        Endpoint::at(PODS.host(0x1_0000 + number)).with(json!({
            "conditions": {"serving": true, "terminating": false},
            "nodeName": format!("worker-{}", number % 500),
            "zone": "east",
            "targetRef": pod,
        }))
    })
}

pub fn write_list(path: &Path, services: &[Service]) -> Result<()> {
    let objects = services
        .iter()
        .flat_map(|service| service.objects(Stack::V4Only));
    let items: Vec<_> = objects.map(|object| object.to_string()).collect();
    let list = format!(
        r#"{{"apiVersion":"v1","kind":"List","items":[{}]}}"#,
        items.join(",")
    );
    Ok(fs::write(path, list)?)
}

/// The only EndpointSlice of a Service.
pub fn slice_of(service: &Service) -> Value {
    service.objects(Stack::V4Only).swap_remove(1)
}

fn post_all(api: &ApiServer, stack: Stack, services: &[Service]) -> Result<()> {
    const SERVICES: &str = "/api/v1/namespaces/default/services";
    const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
    in_parallel(WRITERS, services.len(), |index| {
        if index > 0 && index % 2000 == 0 {
            progress(format!("  {index} of {} written", services.len()));
        }
        for object in services[index].objects(stack) {
            let collection = if object["kind"] == "Service" {
                SERVICES
            } else {
                SLICES
            };
            api.request("POST", collection, &object)?;
        }
        Ok(())
    })
    .map(drop)
}

/// Does jobs `0..count` on `threads` threads, and returns their results in any order.
pub fn in_parallel<T: Send>(
    threads: usize,
    count: usize,
    job: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let work = || {
        std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < count)
            .map(&job)
            .collect::<Result<Vec<T>>>()
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        let mut results = Vec::new();
        for worker in workers {
            results.extend(worker.join().expect("a job does not panic")?);
        }
        Ok(results)
    })
}
