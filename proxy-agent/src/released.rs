//! The released paths of what has since moved. Nothing of ours uses them.

pub mod conntrack {
    pub use crate::datapath::host::sysctls::Settings;

    pub mod reservations {
        pub use crate::datapath::reconcile::reservations::{follow, refresh};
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
