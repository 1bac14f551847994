//! `proxy-agent check`.

use std::io::stdout;

use anyhow::{Result, ensure};
use clap::Args;

use super::output::write_table;
use crate::config::{Config, Flags};
use crate::datapath::{self, Severity};
use crate::shadowed;
use crate::takeover::Takeover;

const EXAMPLES: &str = "\
It takes the flags that the proxy would get, changes nothing, and fails if the proxy would not start.

Examples:
  proxy-agent check
  proxy-agent check --config=/var/lib/kube-proxy/config.conf --remove-kube-proxy-rules";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Check {
    #[command(flatten)]
    flags: Flags,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let (startup, more, notes) = self.flags.resolve_all()?;
        let mut checks = datapath::preflight(&startup.config.datapath);
        checks.push(kube_proxy(&startup.config));
        checks.extend(firewall(&startup.config, more.datapath.masquerade_mark));
        checks.extend(notes.iter().map(|note| datapath::Check {
            name: "configuration",
            severity: Severity::Warning,
            detail: note.to_string(),
        }));
        let fit = checks.iter().all(|check| check.severity != Severity::Fatal);

        let rows = checks.into_iter().map(|check| {
            let result = match check.severity {
                Severity::Fine => "ok",
                Severity::Warning => "warning",
                Severity::Fatal => "FAIL",
            };
            [check.name.into(), result.into(), check.detail]
        });
        write_table(&mut stdout(), ["CHECK", "RESULT", "DETAIL"], rows)?;
        ensure!(fit, "the proxy would not start on this node");
        Ok(())
    }
}

fn kube_proxy(config: &Config) -> datapath::Check {
    let (severity, detail) = match Takeover::check(config) {
        Ok(takeover) if takeover.is_owed() => (
            Severity::Warning,
            "its rules or connections are here, and the proxy will take over".into(),
        ),
        Ok(_) => (Severity::Fine, "neither it nor its rules were found".into()),
        Err(error) => (Severity::Fatal, format!("{error:#}")),
    };
    datapath::Check {
        name: "kube-proxy",
        severity,
        detail,
    }
}

fn firewall(config: &Config, mark: u32) -> Vec<datapath::Check> {
    let check = |severity, detail| datapath::Check {
        name: "firewall",
        severity,
        detail,
    };
    match shadowed::rules(&config.datapath.pin_path, mark) {
        Ok(findings) if findings.is_empty() => vec![check(
            Severity::Fine,
            "no rule depends on where DNAT happens".into(),
        )],
        Ok(findings) => findings
            .into_iter()
            .map(|finding| check(Severity::Warning, finding))
            .collect(),
        Err(error) => vec![check(Severity::Warning, format!("{error:#}"))],
    }
}
