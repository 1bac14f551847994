//! The object's programs, and having the kernel verify one.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::resume_unwind;
use std::thread;

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::programs::{self, ProgramError};
use proxy_common::{Family, Stage};
use tracing::debug;

use super::pins::{ADOPT_PROGRAM, END_PROGRAM, RESET_PROGRAM};
use crate::host::cgroup;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Program {
    TcIngress,
    TcEgress,
    TcIngressRaw,
    TcEgressRaw,
    TcIngressLate,
    TcTunnelIn,
    TcTunnelOut,
    TcDispatch,
    Stage(Stage, Family),
    Xdp,
    SocketEvents,
    Connect6,
    PeerName6,
    StartSweepers,
    AdoptFlow,
    EndFlow,
    HandOverFlow,
    ResetFlow,
}

#[derive(Clone, Copy)]
pub struct Loaded<'a> {
    pub fd: BorrowedFd<'a>,
    pub id: u32,
    pub name: &'static str,
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::TcIngress => "tc_ingress",
            Self::TcEgress => "tc_egress",
            Self::TcIngressRaw => "tc_ingress_raw",
            Self::TcEgressRaw => "tc_egress_raw",
            Self::TcIngressLate => "tc_ingress_late",
            Self::TcTunnelIn => "tc_tunnel_in",
            Self::TcTunnelOut => "tc_tunnel_out",
            Self::TcDispatch => "tc_dispatch",
            Self::Stage(Stage::Serve, Family::V4) => "tc_serve_v4",
            Self::Stage(Stage::Serve, Family::V6) => "tc_serve_v6",
            Self::Stage(Stage::TunnelReceive, Family::V4) => "tunnel_rx_v4",
            Self::Stage(Stage::TunnelReceive, Family::V6) => "tunnel_rx_v6",
            Self::Stage(Stage::TunnelSend, Family::V4) => "tunnel_tx_v4",
            Self::Stage(Stage::TunnelSend, Family::V6) => "tunnel_tx_v6",
            Self::Xdp => "xdp_uplink",
            Self::SocketEvents => "socket_events",
            Self::Connect6 => "socket_connect6",
            Self::PeerName6 => "socket_peer6",
            Self::StartSweepers => "start_sweepers",
            Self::AdoptFlow => ADOPT_PROGRAM,
            Self::EndFlow => END_PROGRAM,
            Self::HandOverFlow => "hand_over_flow",
            Self::ResetFlow => RESET_PROGRAM,
        }
    }

    /// Returns its descriptor and its id.
    pub(super) fn load(self, ebpf: &mut Ebpf) -> Result<(OwnedFd, u32)> {
        let name = self.name();
        let program =
            (ebpf.program_mut(name)).with_context(|| format!("the eBPF object has no {name}"))?;
        self.verify(program)
    }

    /// The verifier takes most of a start, so the largest get a thread each. Under a tight memory limit they take turns.
    pub(super) fn load_all(all: &[Self], ebpf: &mut Ebpf) -> Result<HashMap<Self, (OwnedFd, u32)>> {
        const ROOM_FOR_ALL: u64 = 256 << 20;
        let has_room = cgroup::memory().is_none_or(|it| it.used + ROOM_FOR_ALL <= it.limit);
        let (large, small): (Vec<_>, Vec<_>) = (ebpf.programs_mut())
            .filter_map(|(name, program)| {
                Some((*all.iter().find(|it| it.name() == name)?, program))
            })
            .partition(|(it, _)| {
                has_room && matches!(it, Self::Stage(Stage::Serve, _) | Self::SocketEvents)
            });
        let load = |(it, program): (Self, &mut programs::Program)| Ok((it, it.verify(program)?));
        thread::scope(|scope| {
            let threads = large
                .into_iter()
                .map(|it| thread::Builder::new().spawn_scoped(scope, move || load(it)));
            let threads =
                Result::<Vec<_>, _>::from_iter(threads).context("cannot start a thread")?;
            let joined = threads
                .into_iter()
                .map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)));
            small.into_iter().map(load).chain(joined).collect()
        })
    }

    fn verify(self, program: &mut programs::Program) -> Result<(OwnedFd, u32)> {
        verify(program).with_context(|| format!("the kernel refused the program {}", self.name()))
    }
}

fn verify(program: &mut programs::Program) -> Result<(OwnedFd, u32)> {
    let loaded = match program {
        programs::Program::SchedClassifier(program) => program.load(),
        programs::Program::Xdp(program) => program.load(),
        programs::Program::CgroupSockAddr(program) => program.load(),
        programs::Program::SockOps(program) => program.load(),
        _ => bail!("it is of an unexpected type"),
    };
    if let Err(ProgramError::LoadError {
        io_error,
        verifier_log,
    }) = &loaded
    {
        // The log can run to megabytes, and ends with the reason.
        let log = verifier_log.to_string();
        debug!("{log}");
        let lines: Vec<_> = log
            .lines()
            .filter(|line| !line.starts_with("subprog "))
            .collect();
        bail!(
            "{io_error}; the verifier's log ends:\n{}",
            lines[lines.len().saturating_sub(12)..].join("\n")
        );
    }
    loaded?;
    let info = program.info()?;
    debug!(
        name = info.name_as_str(),
        verified = info.verified_instruction_count(),
        "loaded a program"
    );
    Ok((program.fd()?.as_fd().try_clone_to_owned()?, info.id()))
}
