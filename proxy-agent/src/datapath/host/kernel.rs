//! What the running kernel can do.

use aya::util::KernelVersion;
use proxy_common::Family;

pub fn kernel_is_at_least(major: u8, minor: u8) -> bool {
    KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(major, minor, 0))
}

pub fn has_tcx() -> bool {
    kernel_is_at_least(6, 6)
}

pub fn has_ipv6() -> bool {
    std::path::Path::new("/proc/thread-self/net/if_inet6").exists()
}

pub fn families() -> impl Iterator<Item = Family> {
    Family::ALL
        .into_iter()
        .filter(|&family| family == Family::V4 || has_ipv6())
}

pub fn has_xfrm() -> bool {
    std::path::Path::new("/proc/sys/net/ipv4/xfrm4_gc_thresh").exists()
}
