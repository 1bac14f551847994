//! What two annotations buy. kube-proxy ignores them, so it stands for a random choice.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::Result;
use proxy_lab::{Family, Host, SERVER_PORT, SERVICE_PORT, Service};
use socket2::SockRef;

use crate::cluster::{Cluster, in_parallel};
use crate::contender::Contender;
use crate::options::Options;
use crate::report::{Measure, Sheet, percentile};
use crate::rounds::{Entry, alternate};
use crate::station::{Station, tcp_service};

const SLOW_ROWS: [Measure; 5] = [
    Measure::cost("One slow backend, 99th percentile", "ms"),
    Measure::cost("One slow backend, 95th percentile", "ms"),
    Measure::cost("One slow backend, mean", "ms"),
    Measure::cost("One slow backend, its share of requests", "%"),
    Measure::rate("One slow backend, requests", "a second"),
];
const CROSSING: Measure = Measure::cost("Connections that cross nodes", "%");
const ANNOTATED: &str = "ebpf-proxy, annotated";

const WORK_PORT: u16 = 9002;
/// Each backend's time to answer, in milliseconds.
const DELAYS: [u8; 4] = [1, 1, 1, 100];
const CLIENTS: usize = 8;
const CONNECTIONS: usize = 600;

pub fn run(options: &Options, cluster: &Cluster, sheet: &mut Sheet) -> Result<()> {
    let lab = &cluster.lab;
    let workers: Vec<_> = lab.nodes[..2].iter().flat_map(|node| &node.pods).collect();
    let (mut slow, mut spread, mut objects) = (Vec::new(), Vec::new(), Vec::new());
    for station in cluster.stations_of(&Contender::PROXIES) {
        // Three nodes with one backend each.
        let pods = [
            &station.node.pods[1],
            &lab.nodes[0].pods[0],
            &lab.nodes[1].pods[0],
        ];
        let services = || {
            [
                tcp_service(WORK_PORT).backends(&workers),
                tcp_service(SERVER_PORT).backends(&pods),
            ]
        };
        let mut columns = vec![(station.contender.label(), services())];
        if station.contender.is_ours() {
            let [slow, spread] = services();
            let annotated = [
                slow.annotate("scheduler", "lc"),
                spread.annotate("prefer-local", "true"),
            ];
            columns.push((ANNOTATED, annotated));
        }
        for (who, [with_slow, on_three]) in columns {
            lab.write(&with_slow)?;
            lab.write(&on_three)?;
            objects.extend([&with_slow, &on_three].map(|service| service.objects(lab.stack())));
            let (workers, time) = (&workers, options.turn(1000).length);
            slow.push(Entry::new(who, 0, move || {
                station.ensure_started()?;
                latencies(station.client(), &with_slow, workers, time)
            }));
            spread.push(Entry::new(who, 0, move || crossing(station, &on_three)));
        }
    }
    alternate(sheet, SLOW_ROWS, options.rounds(5, 2), slow);
    alternate(sheet, [CROSSING], options.rounds(3, 1), spread);
    // The later sections are of a cluster with no annotations.
    objects
        .iter()
        .flatten()
        .try_for_each(|object| lab.remove(object))
}

fn crossing(station: &Station, service: &Service) -> Result<[f64; 1]> {
    station.ensure_started()?;
    let request = service.on_cluster_ip(Family::V4.tcp());
    let answers = station.client().tally(request, CONNECTIONS)?;
    let local = answers.get(&station.node.pods[1].name).unwrap_or(&0);
    Ok([100.0 * (CONNECTIONS - local) as f64 / CONNECTIONS as f64])
}

fn latencies(
    client: &Host,
    service: &Service,
    workers: &[&Host],
    time: Duration,
) -> Result<[f64; 5]> {
    let listen = |worker: &&Host| {
        worker.enter(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, WORK_PORT))?))
    };
    let listeners: Vec<_> = workers.iter().map(listen).collect::<Result<_>>()?;
    let to = (service.cluster_ip[Family::V4], SERVICE_PORT).into();
    let start = Instant::now();
    let requests = thread::scope(|scope| {
        for (listener, delay) in listeners.iter().zip(DELAYS) {
            // A thread for every client, so that no request waits for another.
            for _ in 0..CLIENTS {
                scope.spawn(move || answer_after(delay, listener));
            }
        }
        let requests = client.enter(|| in_parallel(CLIENTS, CLIENTS, |_| ask_for(time, to)));
        for listener in &listeners {
            // This fails every `accept`, which ends the threads.
            _ = SockRef::from(listener).shutdown(std::net::Shutdown::Both);
        }
        requests
    })?
    .concat();

    let count = requests.len() as f64;
    let times: Vec<_> = requests
        .iter()
        .map(|(time, _)| time.as_secs_f64() * 1000.0)
        .collect();
    let slow = requests
        .iter()
        .filter(|(_, delay)| *delay > DELAYS[0])
        .count();
    Ok([
        percentile(&times, 0.99),
        percentile(&times, 0.95),
        times.iter().sum::<f64>() / count,
        100.0 * slow as f64 / count,
        count / start.elapsed().as_secs_f64(),
    ])
}

fn answer_after(delay: u8, listener: &TcpListener) {
    while let Ok((mut stream, _)) = listener.accept() {
        sleep(Duration::from_millis(delay.into()));
        _ = stream.write_all(&[delay]);
    }
}

/// One request after another, each on a new connection: its time, and its backend's delay.
fn ask_for(time: Duration, to: SocketAddr) -> Result<Vec<(Duration, u8)>> {
    const PATIENCE: Duration = Duration::from_secs(5);
    let (began, mut requests) = (Instant::now(), Vec::new());
    while requests.is_empty() || began.elapsed() < time {
        let (start, mut delay) = (Instant::now(), [0]);
        let mut stream = TcpStream::connect_timeout(&to, PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.read_exact(&mut delay)?;
        requests.push((start.elapsed(), delay[0]));
    }
    Ok(requests)
}
