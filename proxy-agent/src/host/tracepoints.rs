//! The kernel's tracepoints, for the calling thread alone. No program is attached, and no other thread's
//! events are recorded.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{fs, io};

use anyhow::{Context, Result};
use aya_obj::generated::perf_event_sample_format::PERF_SAMPLE_RAW;
use aya_obj::generated::perf_event_type::PERF_RECORD_SAMPLE;
use aya_obj::generated::perf_type_id::PERF_TYPE_TRACEPOINT;
use aya_obj::generated::{PERF_FLAG_FD_CLOEXEC, perf_event_attr, perf_event_mmap_page};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

/// The kernel discards what does not fit.
const PAGES: usize = 64;

const ENABLE: u32 = 0x2400;
const DISABLE: u32 = 0x2401;
const SET_OUTPUT: u32 = 0x2405;

pub struct Tracepoints {
    events: Vec<OwnedFd>,
    formats: Vec<Format>,
    buffer: Buffer,
}

/// What tracefs says of an event's records.
struct Format {
    event: &'static str,
    id: u64,
    /// Each one's offset and size.
    fields: HashMap<String, (usize, usize)>,
    /// The names by which it prints a number.
    symbols: HashMap<u64, String>,
}

pub struct Record<'a> {
    format: &'a Format,
    bytes: Vec<u8>,
}

/// The first event's ring. It is read once from its start to its end, so it never wraps.
struct Buffer {
    start: *mut libc::c_void,
    page: usize,
    read: usize,
}

impl Tracepoints {
    /// Each of `events` is named as in `skb/kfree_skb`.
    pub fn open(events: &[&'static str]) -> Result<Self> {
        // A container has none mounted. This mount is in no directory, and ends with its descriptor.
        let mount = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC).and_then(|context| {
            fsconfig_create(&context)?;
            fsmount(
                &context,
                FsMountFlags::FSMOUNT_CLOEXEC,
                MountAttrFlags::MOUNT_ATTR_RDONLY,
            )
        });
        let root = mount
            .as_ref()
            .map_or("/sys/kernel/tracing".into(), |mount| {
                format!("/proc/self/fd/{}", mount.as_raw_fd())
            });
        let read = |&event| {
            let text = fs::read_to_string(format!("{root}/events/{event}/format")).ok()?;
            Format::parse(event, &text)
        };
        let formats: Option<Vec<_>> = events.iter().map(read).collect();
        let formats = formats.context("tracefs cannot be read")?;
        let events: io::Result<Vec<_>> = formats.iter().map(|it| open_event(it.id)).collect();
        let events = events.context("perf_event_open")?;
        let (first, others) = events.split_first().context("no tracepoint is named")?;
        let buffer = Buffer::map(first).context("cannot map the events' buffer")?;
        for event in others {
            control(event, SET_OUTPUT, first.as_raw_fd())?;
        }
        Ok(Self {
            events,
            formats,
            buffer,
        })
    }

    /// What happens on this thread during `work`, with the interrupts that it serves meanwhile.
    pub fn record(&mut self, work: impl FnOnce()) -> io::Result<Vec<Record<'_>>> {
        let switch = |request| {
            self.events
                .iter()
                .try_for_each(|it| control(it, request, 0))
        };
        switch(ENABLE)?;
        work();
        switch(DISABLE)?;
        let (mut rest, mut records) = (self.buffer.take(), Vec::new());
        // A header has the kind, flags and the size. A sample then has its data's length.
        while let Some((kind, size @ 8..)) = number(rest, 0, 4).zip(number(rest, 6, 2))
            && let Some((record, later)) = rest.split_at_checked(size as usize)
        {
            let bytes = record.get(12..).unwrap_or_default();
            let format = self
                .formats
                .iter()
                .find(|it| Some(it.id) == number(bytes, 0, 2));
            if let Some(format) = format.filter(|_| kind == PERF_RECORD_SAMPLE as u64) {
                records.push(Record {
                    format,
                    bytes: bytes.into(),
                });
            }
            rest = later;
        }
        Ok(records)
    }
}

impl Format {
    fn parse(event: &'static str, text: &str) -> Option<Self> {
        let field = |line: &str| {
            let mut parts = line.trim().strip_prefix("field:")?.split(';');
            let name = parts.next()?.rsplit(' ').next()?.to_owned();
            let mut value = || parts.next()?.split_once(':')?.1.parse().ok();
            Some((name, (value()?, value()?)))
        };
        let symbol = |pair: &str| {
            let (value, name) = pair.split_once(',')?;
            Some((
                value.trim().parse().ok()?,
                name.split('"').nth(1)?.to_owned(),
            ))
        };
        Some(Self {
            event,
            id: text
                .lines()
                .find_map(|it| it.strip_prefix("ID: ")?.parse().ok())?,
            fields: text.lines().filter_map(field).collect(),
            symbols: text.split('{').filter_map(symbol).collect(),
        })
    }
}

impl Record<'_> {
    pub fn event(&self) -> &'static str {
        self.format.event
    }

    pub fn number(&self, field: &str) -> Option<u64> {
        let &(offset, size) = self.format.fields.get(field)?;
        number(&self.bytes, offset, size)
    }

    pub fn symbol(&self, field: &str) -> Option<&str> {
        Some(self.format.symbols.get(&self.number(field)?)?)
    }

    /// The field holds the text's length and offset.
    pub fn text(&self, field: &str) -> Option<&str> {
        let place = self.number(field)? as usize;
        let bytes = self.bytes.get(place & 0xffff..)?.get(..place >> 16)?;
        Some(str::from_utf8(bytes).ok()?.trim_end_matches('\0'))
    }

    /// If not, it comes from the thread's own system call.
    pub fn is_in_interrupt(&self) -> bool {
        const HARD_OR_SOFT: u64 = 0x18;
        self.number("common_flags")
            .is_some_and(|flags| flags & HARD_OR_SOFT != 0)
    }
}

impl Buffer {
    fn map(event: &OwnedFd) -> io::Result<Self> {
        let page = procfs::page_size() as usize;
        // With leave to write, the kernel overwrites nothing that is unread.
        let (len, access) = ((1 + PAGES) * page, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let start = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                len,
                access,
                libc::MAP_SHARED,
                event.as_raw_fd(),
                0,
            )
        };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            start,
            page,
            read: 0,
        })
    }

    /// What has been written since the last call.
    fn take(&mut self) -> &[u8] {
        let header = self.start.cast::<perf_event_mmap_page>();
        // SAFETY: the mapping starts with this header.
        let head = unsafe { (&raw const (*header).data_head).read_volatile() };
        let end = (head as usize).min(PAGES * self.page);
        let from = std::mem::replace(&mut self.read, end);
        // SAFETY: the records follow the first page, and the kernel writes only behind `data_head`.
        let records =
            unsafe { std::slice::from_raw_parts(self.start.cast::<u8>().add(self.page), end) };
        records.get(from..).unwrap_or_default()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it is the whole mapping, and nothing borrows from it any more.
        unsafe { libc::munmap(self.start, (1 + PAGES) * self.page) };
    }
}

fn open_event(id: u64) -> io::Result<OwnedFd> {
    const THIS_THREAD: libc::pid_t = 0;
    const ANY_CPU: libc::c_int = -1;
    const NO_GROUP: libc::c_int = -1;
    // SAFETY: it holds only numbers.
    let mut event: perf_event_attr = unsafe { std::mem::zeroed() };
    (event.type_, event.config) = (PERF_TYPE_TRACEPOINT as u32, id);
    (event.size, event.sample_type) = (size_of_val(&event) as u32, PERF_SAMPLE_RAW as u64);
    event.__bindgen_anon_1.sample_period = 1;
    event.set_disabled(1);
    let flags = libc::c_ulong::from(PERF_FLAG_FD_CLOEXEC);
    // SAFETY: the only address is that of `event`, which states its own size.
    let descriptor = unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw mut event,
            THIS_THREAD,
            ANY_CPU,
            NO_GROUP,
            flags,
        )
    };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

fn control(event: &OwnedFd, request: u32, argument: i32) -> io::Result<()> {
    // SAFETY: these requests take a number, and no address.
    match unsafe {
        libc::ioctl(
            event.as_raw_fd(),
            request as _,
            libc::c_long::from(argument),
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn number(bytes: &[u8], offset: usize, size: usize) -> Option<u64> {
    Some(match *bytes.get(offset..)?.get(..size)? {
        [byte] => byte.into(),
        [a, b] => u16::from_ne_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_ne_bytes([a, b, c, d]).into(),
        ref word => u64::from_ne_bytes(word.try_into().ok()?),
    })
}

/// The kernel's function at this address. `None` where addresses are hidden, as they are without `CAP_SYSLOG`.
pub fn function_at(address: u64) -> Option<String> {
    let listing = fs::read_to_string("/proc/kallsyms").ok()?;
    let symbols = listing.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        Some((u64::from_str_radix(words.next()?, 16).ok()?, words.nth(1)?))
    });
    let (_, name) = symbols
        .filter(|(start, _)| (1..=address).contains(start))
        .max()?;
    Some(name.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_read_by_its_format() {
        let text = "name: drop\nID: 7\nformat:\n\
            \tfield:__data_loc char[] name;\toffset:0;\tsize:4;\tsigned:0;\n\
            \tfield:enum why reason;\toffset:4;\tsize:1;\tsigned:0;\n\
            \tfield:void * beyond;\toffset:8;\tsize:8;\tsigned:0;\n\n\
            print fmt: \"%s\", __print_symbolic(REC->reason, { 2, \"FULL\" }, { 3, \"LOST\" })";
        let format = &Format::parse("drop", text).unwrap();
        let bytes = [&(5u32 << 16 | 5).to_ne_bytes()[..], &[3], b"eth0\0"].concat();
        let record = Record { format, bytes };
        assert_eq!(format.id, 7);
        assert_eq!(
            (record.text("name"), record.symbol("reason")),
            (Some("eth0"), Some("LOST"))
        );
        assert_eq!(
            (record.number("beyond"), record.number("absent")),
            (None, None)
        );
    }
}
