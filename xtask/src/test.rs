//! `cargo xtask test`.

use std::process::Command;

use anyhow::Result;

use crate::architecture::Architecture;
use crate::shell::{announce, cargo, root_prefix, run};
use crate::{released, setup, vm};

const UNPRIVILEGED: [&str; 4] = ["--lib", "--bins", "--test=model", "--test=source"];

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain one of these, such as `networks::` or `vxlan`
    filters: Vec<String>,
    /// Leave out the packet and end-to-end tests whose names contain one of these
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["quick", "vm", "soak", "plugin_scale"])]
    skip: Vec<String>,
    /// Run only the tests that need no root and no cluster
    #[arg(long, conflicts_with = "vm")]
    quick: bool,
    /// Run the tests under `vm::`, or any end-to-end tests that the filters name, on Debian's kernels in QEMU
    #[arg(long)]
    vm: bool,
    /// Run only the soak, for this many minutes
    #[arg(long, value_name = "MINUTES", conflicts_with_all = ["quick", "vm", "filters"], value_parser = 1..=20)]
    soak: Option<i64>,
    /// Only time the kubectl plugin against 500 simulated agents
    #[arg(long, conflicts_with_all = ["quick", "vm", "filters", "soak"])]
    plugin_scale: bool,
    /// The kernels to boot
    #[arg(
        long,
        requires = "vm",
        value_delimiter = ',',
        default_value = "6.1,6.12"
    )]
    kernel: Vec<String>,
    /// The processor to emulate. Another than this one runs the agent of a release
    #[arg(long, requires = "vm", default_value_t = Architecture::NATIVE)]
    architecture: Architecture,
}

impl Args {
    pub fn run(self) -> Result<()> {
        setup::ebpf_toolchain()?;
        if self.quick {
            announce("Running the tests that need no root");
            return run(&mut self.cargo_test(&UNPRIVILEGED));
        }
        if self.vm {
            return vm::test(self.architecture, &self.kernel, &self.filters);
        }
        setup::test_tools()?;
        setup::kubernetes()?;
        setup::helm()?;
        let unpacked = setup::node_software()?;

        announce("Building the agent and the tests");
        run(cargo().args(["build", "--workspace", "--bins", "--tests"]))?;
        let released = released::agents()?;
        if self.soak.is_none() && !self.plugin_scale {
            announce("Running the tests that need no root");
            run(&mut self.cargo_test(&UNPRIVILEGED))?;
            run(&mut self.cargo_test(&["--doc"]))?;
        }

        announce("Running the packet and end-to-end tests");
        let mut runner = root_prefix("load eBPF programs and make network namespaces")?;
        runner.extend(released);
        runner.push(format!("LAB_UNPACKED={}", unpacked.display()));
        // They mostly wait.
        let threads = 2 * std::thread::available_parallelism()?.get();
        let threads = std::env::var("RUST_TEST_THREADS").unwrap_or(threads.to_string());
        runner.push(format!("RUST_TEST_THREADS={threads}"));
        runner.extend(
            self.soak
                .map(|minutes| format!("LAB_SOAK_MINUTES={minutes}")),
        );
        let runner = format!("--config=target.'cfg(unix)'.runner={runner:?}");
        if self.soak.is_some() {
            return run(self
                .cargo_test(&["--test=e2e", &runner])
                .args(["--ignored", "soak::"]));
        }
        if self.plugin_scale {
            return run(self.cargo_test(&["--test=e2e", &runner]).args([
                "--ignored",
                "--nocapture",
                "plugin::scale::",
            ]));
        }
        // These unit tests write rules in a netns of their own.
        run(self.cargo_test(&["--lib", &runner]).arg("--ignored"))?;
        let skips = self.skip.iter().map(|name| format!("--skip={name}"));
        run(self
            .cargo_test(&["--test=packets", "--test=e2e", &runner])
            .args(skips))
    }

    fn cargo_test(&self, targets: &[&str]) -> Command {
        let mut cargo = cargo();
        cargo
            .args(["test", "--workspace", "--no-fail-fast"])
            .args(targets)
            .arg("--")
            .args(&self.filters);
        cargo
    }
}
