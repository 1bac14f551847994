//! The annotations that make a [`MoreSteering`].

use std::time::Duration;

use proxy_common::tunnel::Forwarding;

use crate::config::parse;
use crate::model::{Failover, Labels, MoreSteering, Problem, ignored};

const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// A bad value is a problem, and leaves its default in force.
pub fn read(annotations: &Labels, problems: &mut Vec<Problem>) -> MoreSteering {
    let mode = |text: &str| {
        Forwarding::from_name(&text.to_ascii_lowercase()).ok_or("use one of nat, tunnel, direct")
    };
    // `Steering` reports a bad one.
    let scheduler = annotations.get("ebpf-proxy/scheduler");
    MoreSteering {
        failover: failover(annotations, problems),
        forwarding: value(annotations, "ebpf-proxy/forwarding", mode, problems),
        hashes_port: scheduler
            .is_some_and(|name| matches!(parse::scheduler_and_port(name.trim()), Ok((_, true)))),
    }
}

fn failover(annotations: &Labels, problems: &mut Vec<Problem>) -> Failover {
    let is_on = |text: &str| {
        text.to_ascii_lowercase()
            .parse()
            .or(Err("use true or false"))
    };
    Failover {
        is_off: value(annotations, "ebpf-proxy/failover", is_on, problems) == Some(false),
        slow_start: value(annotations, "ebpf-proxy/slow-start", duration, problems)
            .unwrap_or_default(),
        drain_timeout: value(annotations, "ebpf-proxy/drain-timeout", duration, problems),
    }
}

fn value<T>(
    annotations: &Labels,
    key: &str,
    parse: impl Fn(&str) -> Result<T, &'static str>,
    problems: &mut Vec<Problem>,
) -> Option<T> {
    let text = annotations.get(key)?;
    parse(text.trim())
        .map_err(|cause| problems.push(ignored(key, text, cause)))
        .ok()
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = parse::duration(&text.to_ascii_lowercase()).ok();
    duration
        .filter(|&duration| duration <= LONGEST)
        .ok_or("use a duration with a unit, from 0s to 24h, like 30s or 2m")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_one(name: &str, text: &str) -> (MoreSteering, Vec<Problem>) {
        let (annotations, mut problems) =
            ([(format!("ebpf-proxy/{name}"), text.into())].into(), vec![]);
        (read(&annotations, &mut problems), problems)
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        assert!(read_one("failover", " False\n").0.failover.is_off);
        assert_eq!(
            read_one("forwarding", "Direct ").0.forwarding,
            Some(Forwarding::Direct)
        );
        assert!(read_one("scheduler", " MH-port").0.hashes_port);
        assert!(!read_one("scheduler", "mh").0.hashes_port);
        assert_eq!(
            read_one("slow-start", "1M30S ").0.failover.slow_start,
            Duration::from_secs(90)
        );
        assert_eq!(
            read_one("drain-timeout", "0").0.failover.drain_timeout,
            Some(Duration::ZERO)
        );
    }

    #[test]
    fn a_bad_value_is_named_and_changes_nothing() {
        let durations = ["", "30", "-5s", "25h", "soon", "9999999999999h"];
        let cases = durations
            .into_iter()
            .flat_map(|text| [("slow-start", text), ("drain-timeout", text)]);
        for (name, text) in cases.chain([
            ("failover", "no"),
            ("forwarding", "dsr"),
            ("forwarding", ""),
        ]) {
            let (steering, problems) = read_one(name, text);
            assert_eq!(steering, MoreSteering::default());
            assert!(
                problems[0]
                    .message
                    .contains(&format!("ebpf-proxy/{name} {text:?}")),
                "{problems:?}"
            );
        }
    }
}
