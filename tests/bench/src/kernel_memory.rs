//! The kernel's own memory. It says nothing of nftables' share, so that is taken as what deleting the rules frees.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::process::{MIB, field};

/// The kernel frees rules and elements in the background.
const SETTLING: Duration = Duration::from_millis(400);
const MOST_WAITS: u32 = 25;
const NOISE_MIB: f64 = 0.1;

/// It is the whole machine's, so nothing else may be going on.
pub fn mib_freed_by(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let before = settled_mib()?;
    work()?;
    Ok((before - settled_mib()?).max(0.0))
}

fn settled_mib() -> Result<f64> {
    let mut used = used_mib()?;
    for _ in 0..MOST_WAITS {
        sleep(SETTLING);
        let earlier = std::mem::replace(&mut used, used_mib()?);
        if earlier - used < NOISE_MIB {
            break;
        }
    }
    Ok(used)
}

/// Less the free places in kmalloc's slabs, which the kernel keeps.
fn used_mib() -> Result<f64> {
    let totals = fs::read_to_string("/proc/meminfo")?;
    let kib = ["SUnreclaim:", "VmallocUsed:", "Percpu:"].map(|name| field(&totals, name));
    let kib: Option<u64> = kib.into_iter().sum();
    let slabs = fs::read_to_string("/proc/slabinfo").context("cannot read /proc/slabinfo")?;
    let free = |line: &str| {
        let mut numbers = line.split_whitespace().skip(1).flat_map(str::parse::<u64>);
        let (active, all, size) = (numbers.next()?, numbers.next()?, numbers.next()?);
        Some(all.saturating_sub(active) * size)
    };
    let of_kmalloc = slabs
        .lines()
        .filter(|line| line.starts_with("kmalloc-") && !line.contains("rcl"));
    let free: u64 = of_kmalloc.filter_map(free).sum();
    Ok((1024 * kib.context("/proc/meminfo lacks a line")?).saturating_sub(free) as f64 / MIB)
}
