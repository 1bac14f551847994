//! `cargo xtask test`.

use std::process::Command;

use anyhow::Result;

use crate::shell::{announce, cargo, root_prefix, run};
use crate::{setup, vm};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain one of these, such as `networks::` or `vxlan`
    filters: Vec<String>,
    /// Run the tests under `vm::`, or any end-to-end tests that the filters name, on Debian's kernels in QEMU
    #[arg(long)]
    vm: bool,
    /// The kernels to boot
    #[arg(
        long,
        requires = "vm",
        value_delimiter = ',',
        default_value = "6.1,6.12"
    )]
    kernel: Vec<String>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        setup::ebpf_toolchain()?;
        setup::test_tools()?;
        setup::kubernetes()?;
        if self.vm {
            return vm::run(&self.kernel, &self.filters);
        }
        setup::helm()?;

        announce("Building the agent and the tests");
        run(cargo().args(["build", "--workspace", "--bins", "--tests"]))?;
        announce("Running the unit tests");
        run(&mut self.cargo_test(&["--lib", "--bins"]))?;
        run(&mut self.cargo_test(&["--doc"]))?;

        announce("Running the packet and end-to-end tests");
        let runner = root_prefix("load eBPF programs and make network namespaces")?;
        let runner = format!("--config=target.'cfg(unix)'.runner={runner:?}");
        run(&mut self.cargo_test(&["--test=*", &runner]))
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
