//! The program arrays, by which one write takes every packet from one object's programs to the next's.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use aya::maps::MapData;
use proxy_common::Stage;

use super::pins::Pins;
use super::program::Program;
use super::sys::RawMap;

pub const PIPELINE: &str = "pipeline";
pub const STAGES: &str = "stages";

/// One object's part of `stages`.
#[derive(Clone, Copy)]
pub struct Half {
    pub start: u32,
}

impl Half {
    /// The one that the running `tc_dispatch` is not in.
    pub fn free(pins: &Pins) -> Result<Self> {
        let id_at = |name: &str, index| {
            let path = pins.root().join(name);
            if !path.exists() {
                return Ok(None);
            }
            let map =
                MapData::from_pin(path).with_context(|| format!("cannot open the map {name}"))?;
            anyhow::Ok(ProgramArray::of(&map)?.id_at(index)?)
        };
        let (first, running) = (Self { start: 0 }, id_at(PIPELINE, 0)?);
        let is_taken = running.is_some() && running == id_at(STAGES, first.start)?;
        Ok(if is_taken { first.other() } else { first })
    }

    pub fn other(self) -> Self {
        Self {
            start: Stage::PER_OBJECT - self.start,
        }
    }

    /// `None` for a program that has no place here.
    pub fn index_of(self, program: Program) -> Option<u32> {
        match program {
            Program::TcDispatch => Some(self.start),
            Program::Stage(stage, family) => Some(self.start + stage.index(family)),
            _ => None,
        }
    }

    /// Lets go of an earlier object's programs, and so of the maps that only they use. If packets may
    /// still be in them and cannot be waited for, that is left to the next call.
    pub fn clear(self, stages: &ProgramArray, may_be_running: bool) -> io::Result<()> {
        if stages.id_at(self.start)?.is_none() || (may_be_running && !wait_for_running_programs()) {
            return Ok(());
        }
        (self.start..self.start + Stage::PER_OBJECT)
            .rev()
            .try_for_each(|index| stages.0.delete(&index.to_ne_bytes()).map(drop))
    }
}

/// A program is written as a descriptor, and read as an id.
pub struct ProgramArray<'a>(RawMap<'a>);

impl<'a> ProgramArray<'a> {
    pub fn of(map: &'a MapData) -> Result<Self> {
        Ok(Self(RawMap::of(map)?))
    }

    pub fn id_at(&self, index: u32) -> io::Result<Option<u32>> {
        let mut id = [0; 4];
        let is_there = self.0.lookup(&index.to_ne_bytes(), &mut id)?;
        Ok(is_there.then(|| u32::from_ne_bytes(id)))
    }

    /// Returns whether it had to.
    pub fn set(&self, index: u32, (program, id): &(OwnedFd, u32)) -> io::Result<bool> {
        if self.id_at(index)? == Some(*id) {
            return Ok(false);
        }
        let program = program.as_raw_fd().to_ne_bytes();
        self.0.update(&index.to_ne_bytes(), &program, 0)?;
        Ok(true)
    }
}

/// Waits for an RCU grace period. A kernel with `nohz_full` refuses.
fn wait_for_running_programs() -> bool {
    // SAFETY: the call takes no address.
    unsafe { libc::syscall(libc::SYS_membarrier, libc::MEMBARRIER_CMD_GLOBAL, 0, 0) == 0 }
}
