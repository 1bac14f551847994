//! Telling the programs and the rules that an agent runs. Once none does, they give way to a kube-proxy that is back.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::bpf::clock;
use crate::bpf::table::Table;
use crate::nat;

const TERM: Duration = Duration::from_secs(nat::lease::TERM_SECONDS);
const RENEWAL_PERIOD: Duration = Duration::from_secs(1);

pub struct Lease(Table<u32, u32>);

impl Lease {
    pub fn take(pin_path: &Path) -> Result<Self> {
        let lease = Self(Table::open(pin_path, "lease")?);
        lease.renew()?;
        Ok(lease)
    }

    pub async fn keep(self) -> Result<Infallible> {
        loop {
            self.renew()?;
            tokio::time::sleep(RENEWAL_PERIOD).await;
        }
    }

    fn renew(&self) -> Result<()> {
        nat::lease::renew();
        let until = clock::now()? + clock::to_ticks(TERM);
        self.0.put(&0, &until).context("cannot write the map lease")
    }
}
