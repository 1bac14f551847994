//! The released paths of what has since moved. Nothing of ours uses them.

pub mod conntrack {
    pub use crate::datapath::host::sysctls::Settings;

    /// Conntrack now gives out every port, so there is nothing left to reserve.
    pub mod reservations {
        use std::convert::Infallible;
        use std::path::{Path, PathBuf};
        use std::time::Duration;

        pub async fn follow(
            _: PathBuf,
            _: Duration,
            ready: impl FnOnce(),
        ) -> anyhow::Result<Infallible> {
            ready();
            std::future::pending().await
        }

        pub fn refresh(_: &Path) -> anyhow::Result<()> {
            Ok(())
        }
    }
}

pub mod inquiry {
    pub use crate::agent::query::{Answer, Query as Inquiry, ask, serve};
}

pub mod on_link {
    pub use crate::datapath::reconcile::on_link::{follow, remove_all};
}

pub mod sys {
    pub use crate::datapath::bpf::sys::{
        AttachType, LinkInfo, RawMap, create_link, detach_link, forbid_reads_on_this_thread,
        link_info, namespace_cookie, open_pin, pin, run_program, update_link,
    };
}
