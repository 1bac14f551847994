//! Going back to a kube-proxy in IPVS mode.

use super::only_in_the_guest;
use crate::support::*;
use crate::takeover::handback::{hands_back, left_behind};
use crate::takeover::start_kube_proxy;

fn with_ipvs(test: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    only_in_the_guest()?;
    cluster().flag("--proxy-mode=ipvs").run(|lab| {
        lab.nodes[0].sh("modprobe -a ip_vs ip_vs_rr dummy")?;
        test(lab)
    })
}

#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn a_node_is_handed_back() -> Result<()> {
    with_ipvs(|lab| hands_back(lab, "ipvs", "nft"))
}

#[test]
#[ignore = "runs under `cargo xtask test --vm`"]
fn a_datapath_that_was_left_behind_gives_way() -> Result<()> {
    with_ipvs(|lab| {
        let service = left_behind(lab)?;
        let _kube_proxy = start_kube_proxy(lab, "ipvs", "nft", &service)?;
        eventually(|| all_reach(&paths(lab, &service), &[&lab.nodes[2].pods[0]]))
    })
}
