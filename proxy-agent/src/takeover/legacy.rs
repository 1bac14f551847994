//! kube-proxy's chains under iptables-legacy, where a table is read and replaced as one block.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use proxy_common::Family;
use socket2::{Domain, Socket, Type};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::chains::{self, Removal};
use crate::proc_net;

/// Every iptables command holds this while it changes a table.
const LOCK: &str = "/run/xtables.lock";
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const SET_REPLACE: i32 = 64;
const SET_ADD_COUNTERS: i32 = 65;
/// In a target: after its size comes its name, and after that its verdict or the chain's name.
const TARGET_NAME: usize = 2;
const TARGET_DATA: usize = 32;

/// `ipt_getinfo`
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Info {
    name: [u8; 32],
    valid_hooks: u32,
    /// Where each built-in chain starts, and then where each has its policy.
    hooks: [[u32; 5]; 2],
    entries: u32,
    size: u32,
}

/// `ipt_replace`
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Replace {
    name: [u8; 32],
    valid_hooks: u32,
    entries: u32,
    size: u32,
    hooks: [[u32; 5]; 2],
    old_entries: u32,
    old_counters: u64,
}

/// `ipt_get_entries`, where `count` is bytes, and `xt_counters_info`, where it is entries.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Heading {
    name: [u8; 32],
    count: u32,
    _pad: u32,
}

struct Entry {
    bytes: Range<usize>,
    /// Empty in a built-in chain.
    chain: String,
    /// Where its verdict is stored, and the offset that this leads to.
    jump: Option<(usize, usize)>,
}

struct Table {
    socket: Socket,
    level: i32,
    info: Info,
    block: Vec<u8>,
    entries: Vec<Entry>,
}

/// Descriptions of what kube-proxy has left.
pub fn leftovers() -> io::Result<Vec<String>> {
    let mut found = Vec::new();
    for (family, name) in tables()? {
        if let Some(chain) = Table::read(family, name)?.leftover() {
            found.push(format!(
                "chain {chain} in {}tables-legacy table {name}",
                prefix(family)
            ));
        }
    }
    Ok(found)
}

pub fn remove_leftovers() -> io::Result<()> {
    // Where the file cannot be made, no iptables command that shares our mounts can run either.
    let lock = File::options().append(true).create(true).open(LOCK).ok();
    lock.as_ref().map(File::lock).transpose()?;
    for (family, name) in tables()? {
        let table = Table::read(family, name)?;
        if table.leftover().is_some() {
            table.replace()?;
        }
    }
    Ok(())
}

fn prefix(family: Family) -> &'static str {
    match family {
        Family::V4 => "ip",
        Family::V6 => "ip6",
    }
}

/// Only those that exist: asking the kernel for another would create it.
fn tables() -> io::Result<Vec<(Family, &'static str)>> {
    let mut tables = Vec::new();
    for family in Family::ALL {
        let names = proc_net::read(&format!("{}_tables_names", prefix(family)))?;
        let exists = |table: &&str| names.lines().any(|name| name == *table);
        let existing = chains::TABLES.into_iter().filter(exists);
        tables.extend(existing.map(|table| (family, table)));
    }
    Ok(tables)
}

impl Table {
    fn read(family: Family, name: &str) -> io::Result<Self> {
        // The last is where `ipt_entry` or `ip6t_entry` holds its target's offset and its own size.
        let (domain, level, offsets) = match family {
            Family::V4 => (Domain::IPV4, libc::IPPROTO_IP, 88),
            Family::V6 => (Domain::IPV6, libc::IPPROTO_IPV6, 140),
        };
        let socket = Socket::new(domain, Type::DGRAM, None)?;
        let mut info = Info::new_zeroed();
        info.name[..name.len()].copy_from_slice(name.as_bytes());
        get(&socket, level, GET_INFO, info.as_mut_bytes())?;

        let mut block = Heading {
            name: info.name,
            count: info.size,
            _pad: 0,
        }
        .as_bytes()
        .to_vec();
        block.resize(size_of::<Heading>() + info.size as usize, 0);
        get(&socket, level, GET_ENTRIES, &mut block)?;
        block.drain(..size_of::<Heading>());
        let entries = parse(&block, &info, offsets).ok_or_else(|| {
            io::Error::other(format!(
                "iptables-legacy table {name} has an unknown layout"
            ))
        })?;
        Ok(Self {
            socket,
            level,
            info,
            block,
            entries,
        })
    }

    fn leftover(&self) -> Option<&str> {
        self.entries
            .iter()
            .map(|entry| entry.chain.as_str())
            .find(|chain| chains::is_leftover(chain))
    }

    /// Whether each entry stays.
    fn survivors(&self) -> Vec<bool> {
        let chain_at: HashMap<_, _> = self
            .entries
            .iter()
            .map(|entry| (entry.bytes.start, entry.chain.as_str()))
            .collect();
        let target = |entry: &Entry| {
            chain_at
                .get(&entry.jump?.1)
                .copied()
                .filter(|chain| *chain != entry.chain)
        };
        let foreign = self
            .entries
            .iter()
            .filter(|entry| !chains::is_leftover(&entry.chain));
        let removal = Removal::given(foreign.filter_map(target));
        let goes = |entry: &Entry| {
            removal.takes(&entry.chain) || target(entry).is_some_and(|chain| removal.takes(chain))
        };
        self.entries.iter().map(|entry| !goes(entry)).collect()
    }

    /// Puts the table back without kube-proxy's entries, and with the others' counters.
    fn replace(mut self) -> io::Result<()> {
        let survivors = self.survivors();
        // An offset of an entry that goes now means the next one that stays.
        let (mut moved, mut size) = (HashMap::new(), 0);
        for (entry, &stays) in self.entries.iter().zip(&survivors) {
            moved.insert(entry.bytes.start, size);
            size += if stays { entry.bytes.len() as u32 } else { 0 };
        }
        let moved = |offset: usize| moved.get(&offset).copied().unwrap_or(offset as u32);

        let mut counters = vec![[0_u64; 2]; self.entries.len()];
        let entries = survivors.iter().filter(|&&stays| stays).count() as u32;
        let Info {
            name,
            valid_hooks,
            hooks,
            ..
        } = self.info;
        let replace = Replace {
            name,
            valid_hooks,
            entries,
            size,
            hooks: hooks.map(|offsets| offsets.map(|offset| moved(offset as usize))),
            old_entries: counters.len() as u32,
            old_counters: counters.as_mut_ptr().expose_provenance() as u64,
        };
        let mut request = replace.as_bytes().to_vec();
        for entry in kept(&self.entries, &survivors) {
            if let Some((verdict, offset)) = entry.jump {
                self.block[verdict..][..4].copy_from_slice(moved(offset).as_bytes());
            }
            request.extend(&self.block[entry.bytes.clone()]);
        }
        // SAFETY: `counters` has room for the `old_entries` pairs that the kernel writes there.
        unsafe { set(&self.socket, self.level, SET_REPLACE, &request)? };

        let mut request = Heading {
            name,
            count: entries,
            _pad: 0,
        }
        .as_bytes()
        .to_vec();
        request.extend(kept(&counters, &survivors).flat_map(IntoBytes::as_bytes));
        // SAFETY: this request holds no pointer.
        unsafe { set(&self.socket, self.level, SET_ADD_COUNTERS, &request) }
    }
}

fn kept<'a, T>(items: &'a [T], survivors: &'a [bool]) -> impl Iterator<Item = &'a T> {
    items
        .iter()
        .zip(survivors)
        .filter_map(|(item, stays)| stays.then_some(item))
}

/// A chain of the user's starts with an `ERROR` target that holds its name, as does the table's end.
fn parse(block: &[u8], info: &Info, offsets: usize) -> Option<Vec<Entry>> {
    let text = |at: usize| {
        Some(
            CStr::from_bytes_until_nul(block.get(at..)?)
                .ok()?
                .to_string_lossy(),
        )
    };
    let starts_built_in = |at| {
        (0..5).any(|hook| info.valid_hooks & (1 << hook) != 0 && info.hooks[0][hook] as usize == at)
    };
    let (mut entries, mut start, mut chain) = (Vec::new(), 0, String::new());
    while start < block.len() {
        let ([target, length], _) =
            <[u16; 2]>::read_from_prefix(block.get(start + offsets..)?).ok()?;
        let (target, end) = (start + usize::from(target), start + usize::from(length));
        if end <= target || end > block.len() {
            return None;
        }
        if starts_built_in(start) {
            chain.clear();
        }
        let data = target + TARGET_DATA;
        let mut jump = None;
        match &*text(target + TARGET_NAME)? {
            "ERROR" => chain = text(data)?.into_owned(),
            "" => {
                let (verdict, _) = i32::read_from_prefix(block.get(data..end)?).ok()?;
                jump = usize::try_from(verdict).ok().map(|offset| (data, offset));
            }
            _ => {}
        }
        entries.push(Entry {
            bytes: start..end,
            chain: chain.clone(),
            jump,
        });
        start = end;
    }
    Some(entries)
}

fn get(socket: &Socket, level: i32, option: i32, buffer: &mut [u8]) -> io::Result<()> {
    let mut length = buffer.len() as libc::socklen_t;
    // SAFETY: the buffer is valid for `length` bytes, and these options follow no pointer in it.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            option,
            buffer.as_mut_ptr().cast(),
            &mut length,
        )
    };
    Ok(nix::errno::Errno::result(status).map(drop)?)
}

/// # Safety
///
/// Any pointer in `request` must be valid for what `option` writes through it.
unsafe fn set(socket: &Socket, level: i32, option: i32, request: &[u8]) -> io::Result<()> {
    let length = request.len() as libc::socklen_t;
    // SAFETY: the request is valid for `length` bytes, and the caller answers for its pointers.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            option,
            request.as_ptr().cast(),
            length,
        )
    };
    Ok(nix::errno::Errno::result(status).map(drop)?)
}
