//! On a node with random rules, routes, sysctls and devices, traffic must fare as it does under
//! kube-proxy's iptables mode.
//!
//! `LAB_SEEDS=0..300` chooses the seeds. `LAB_SETTINGS=a,b` tries those settings together instead,
//! and `LAB_SETTINGS=each` every setting by itself.

mod capture;
mod catalogue;
mod flow;
mod setting;
mod site;

use std::time::Duration;
use std::{env, thread};

use fastrand::Rng;

use self::flow::Flow;
use self::setting::Setting;
use self::site::{Services, Site};
use crate::support::*;

const USUAL_SEEDS: &str = "0..4";
const QUICK: Duration = Duration::from_millis(400);
/// A busy machine can pass for a drop, so a difference counts only if it shows with these too.
const PATIENT: [Duration; 2] = [Duration::from_millis(800), Duration::from_millis(2500)];
const FLOWS_SHOWN: usize = 4;

type Settings<'a> = Vec<&'a Setting>;

#[test]
fn routed() -> Result<()> {
    compare_on(Cni::Routed)
}

#[test]
fn bridge() -> Result<()> {
    compare_on(Cni::Bridge)
}

fn compare_on(cni: Cni) -> Result<()> {
    let catalogue = catalogue::all();
    let cases = cases(&catalogue)?;
    let sites = Sites::start(cni)?;
    let bare = sites.differences(&[], &sites.flows())?;
    ensure!(bare.is_empty(), "with no setting:\n{}", show(&bare));

    let (mut culprits, mut reports) = (Vec::<Settings>::new(), Vec::new());
    for (case, mut settings) in cases {
        // A fault is reported once, and must not hide the next.
        for known in &culprits {
            if known.iter().all(|it| settings.contains(it)) {
                settings.retain(|it| Some(it) != known.first());
            }
        }
        let differences = (sites.differences(&settings, &sites.flows()))
            .with_context(|| format!("{case}: {}", names(&settings)))?;
        if !differences.is_empty() {
            let (settings, differences) = sites.shrink(settings, differences)?;
            ensure!(
                !settings.is_empty(),
                "{case} or an earlier one has left a difference behind:\n{}",
                show(&differences)
            );
            let report = format!("{case}: LAB_SETTINGS={}", names(&settings));
            eprintln!("{report}\n{}", show(&differences));
            reports.push(report);
            culprits.push(settings);
        }
    }
    ensure!(reports.is_empty(), "these differ:\n{}", reports.join("\n"));
    Ok(())
}

fn cases(catalogue: &[Setting]) -> Result<Vec<(String, Settings<'_>)>> {
    match env::var("LAB_SETTINGS").as_deref() {
        Ok("each") => Ok(Vec::from_iter(
            catalogue.iter().map(|it| ("alone".into(), vec![it])),
        )),
        Ok(names) => {
            let find = |name| {
                let found = catalogue.iter().find(|it| it.name == name);
                found.with_context(|| format!("there is no setting {name}"))
            };
            Ok(vec![(
                "as named".into(),
                names.split(',').map(find).collect::<Result<_>>()?,
            )])
        }
        Err(_) => {
            let range = env::var("LAB_SEEDS").unwrap_or(USUAL_SEEDS.into());
            let (first, end) = range.split_once("..").context("LAB_SEEDS is no range")?;
            let seeds = first.parse()?..end.parse()?;
            Ok(seeds
                .map(|seed| (format!("seed {seed}"), draw(catalogue, seed)))
                .collect())
        }
    }
}

fn draw(catalogue: &[Setting], seed: u64) -> Settings<'_> {
    let mut rng = Rng::with_seed(seed);
    let mut settings = Vec::from_iter(catalogue);
    rng.shuffle(&mut settings);
    settings.truncate(rng.usize(3..=8));
    settings
}

/// The labs stay up, and each trial undoes its settings.
struct Sites {
    reference: Site,
    ours: Site,
}

struct Difference {
    flow: Flow,
    text: String,
}

impl Sites {
    fn start(cni: Cni) -> Result<Self> {
        let services = Services::new();
        let start = |builder: Builder| Site::start(builder.cni(cni), &services);
        Ok(Self {
            reference: start(cluster().proxy(Proxy::kube_proxy("iptables")))?,
            ours: start(lab())?,
        })
    }

    fn flows(&self) -> Vec<Flow> {
        self.reference.flows()
    }

    fn differences(&self, settings: &[&Setting], flows: &[Flow]) -> Result<Vec<Difference>> {
        let mut differences = self.trial(settings, flows, QUICK)?;
        for timeout in PATIENT {
            if !differences.is_empty() {
                differences = self.trial(settings, &flows_of(&differences), timeout)?;
            }
        }
        Ok(differences)
    }

    fn trial(
        &self,
        settings: &[&Setting],
        flows: &[Flow],
        timeout: Duration,
    ) -> Result<Vec<Difference>> {
        let [ours, reference] = thread::scope(|scope| {
            [&self.ours, &self.reference]
                .map(|site| scope.spawn(move || site.observe(settings, flows, timeout)))
                .map(|thread| thread.join().expect("observing does not panic"))
        });
        let outcomes = flows.iter().zip(ours?.into_iter().zip(reference?));
        // On a bare node, two failures are no agreement.
        let differing = outcomes.filter(|(_, (ours, reference))| {
            ours != reference || (settings.is_empty() && !ours.is_served())
        });
        let describe = |(&flow, (ours, reference))| Difference {
            flow,
            text: format!("  {flow}\n    ours:       {ours}\n    kube-proxy: {reference}\n"),
        };
        Ok(differing.map(describe).collect())
    }

    /// Leaves out each setting that is not needed for a difference.
    fn shrink<'a>(
        &self,
        mut settings: Settings<'a>,
        mut differences: Vec<Difference>,
    ) -> Result<(Settings<'a>, Vec<Difference>)> {
        for index in (0..settings.len()).rev() {
            let mut fewer = settings.clone();
            fewer.remove(index);
            let left = self.differences(&fewer, &flows_of(&differences))?;
            if !left.is_empty() {
                (settings, differences) = (fewer, left);
            }
        }
        Ok((settings, differences))
    }
}

fn flows_of(differences: &[Difference]) -> Vec<Flow> {
    differences.iter().map(|it| it.flow).collect()
}

fn names(settings: &[&Setting]) -> String {
    Vec::from_iter(settings.iter().map(|it| it.name.as_str())).join(",")
}

/// A few in full, from all over the list, and the ways of the rest.
fn show(differences: &[Difference]) -> String {
    let step = differences.len().div_ceil(FLOWS_SHOWN).max(1);
    let shown: String = differences
        .iter()
        .step_by(step)
        .map(|it| it.text.as_str())
        .collect();
    let mut ways = Vec::from_iter(differences.iter().map(|it| it.flow.way.to_string()));
    ways.dedup();
    format!(
        "{shown}  {} flows differ: {}",
        differences.len(),
        ways.join("; ")
    )
}
