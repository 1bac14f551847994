//! Our jump in iptables' `nat`, where kube-proxy has the one to `KUBE-SERVICES`.
//!
//! Netfilter's DNAT is done in nftables, ahead of that whole table. While a rule stands above the jump, it is done
//! behind the table instead, and `--iptables-masquerade-bit` in the connection's mark says that the packet is on its
//! way there. The chain here clears the bit, and takes the packet past the rules below. If the bit is still set
//! afterwards, a rule above has ended the walk, and kube-proxy would not have translated the packet.

use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use netlink_packet_netfilter::nftables::InetHookNumber::{LocalOut, PreRouting};
use proxy_common::Family;

use crate::bpf::pins::WITHOUT_LEGACY;
use crate::host::kernel::families;
use crate::netfilter::iptables::{Backend, Chain};
use crate::netfilter::legacy;
use crate::netfilter::xt::{Extension, Rule, Target};

pub const SERVICES: Chain = Chain {
    table: "nat",
    name: "EBPF-PROXY-SERVICES",
    from: &[PreRouting, LocalOut],
};

/// The one that kube-proxy would be in. Where both are in use, a chain of the kubelet's tells.
pub fn backend(family: Family) -> io::Result<Backend> {
    const HINT: &str = "KUBE-IPTABLES-HINT";
    let is_legacy = match Backend::in_use(family)?[..] {
        [only] => only.is_legacy,
        _ => {
            legacy::existing_tables(family)?
                .iter()
                .any(|it| it == "mangle")
                && (legacy::Table::read(family, "mangle")?.chains.iter())
                    .any(|chain| chain.name == HINT)
        }
    };
    Ok(Backend { family, is_legacy })
}

/// Nothing else tells later whether the `nat` table of iptables-legacy is younger than our rules.
pub(super) fn note_start_without_legacy(pin_path: &Path) -> io::Result<()> {
    for family in families() {
        let has_nat = legacy::existing_tables(family)?
            .iter()
            .any(|table| table == "nat");
        if !has_nat && !has_started_without_legacy(pin_path, family) {
            symlink(
                "nat",
                pin_path.join(WITHOUT_LEGACY[family.index() as usize]),
            )?;
        }
    }
    Ok(())
}

pub fn has_started_without_legacy(pin_path: &Path, family: Family) -> bool {
    pin_path
        .join(WITHOUT_LEGACY[family.index() as usize])
        .is_symlink()
}

pub(super) fn rules(bit: u32) -> Vec<Rule> {
    let clear = Target::Extension(Extension::clear_connection_mark(bit));
    vec![
        Rule::new(
            &format!("for no Service, without {bit:#x}"),
            Some(Extension::lacks_connection_mark(bit)),
            Target::Return,
        ),
        Rule::new("it has got this far", None, clear),
        Rule::new("on to our DNAT", None, Target::Accept),
    ]
}
