//! The `bpf` system call, for what aya does not offer. Every raw call is here.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

const MAP_LOOKUP_ELEM: libc::c_int = 1;
const MAP_UPDATE_ELEM: libc::c_int = 2;
const MAP_DELETE_ELEM: libc::c_int = 3;
const MAP_GET_NEXT_KEY: libc::c_int = 4;
const MAP_LOOKUP_BATCH: libc::c_int = 24;
const LINK_UPDATE: libc::c_int = 29;

#[repr(C)]
#[derive(Default)]
struct ElementAttr {
    map: u32,
    _pad: u32,
    key: u64,
    value: u64,
    flags: u64,
}

#[repr(C)]
#[derive(Default)]
struct BatchAttr {
    from: u64,
    next: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
    element_flags: u64,
    flags: u64,
}

/// # Safety
///
/// `attr` must be what `command` expects, and each address in it must stay valid for as many bytes
/// as the kernel reads or writes there.
unsafe fn bpf<T>(command: libc::c_int, attr: &mut T) -> io::Result<()> {
    // SAFETY: `attr` is valid for its size, and the caller answers for its contents.
    match unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            std::ptr::from_mut(attr),
            size_of::<T>(),
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Turns "no such entry" into `false`.
fn found(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(false),
        other => other.map(|()| true),
    }
}

/// A map as bytes. Each call checks its buffers against the sizes that the kernel reported.
#[derive(Clone, Copy)]
pub struct RawMap<'a> {
    fd: BorrowedFd<'a>,
    key_size: usize,
    value_size: usize,
}

impl<'a> RawMap<'a> {
    /// # Safety
    ///
    /// The sizes must be the map's own, and the map must not be per-CPU.
    pub unsafe fn new(fd: BorrowedFd<'a>, key_size: usize, value_size: usize) -> Self {
        Self {
            fd,
            key_size,
            value_size,
        }
    }

    fn element(
        self,
        command: libc::c_int,
        key: Option<&[u8]>,
        value: u64,
        flags: u64,
    ) -> io::Result<()> {
        assert!(key.is_none_or(|key| key.len() == self.key_size));
        let key = key.map_or(0, |key| key.as_ptr() as u64);
        let mut attr = ElementAttr {
            map: self.fd.as_raw_fd() as u32,
            key,
            value,
            flags,
            _pad: 0,
        };
        // SAFETY: the key's size is checked above, and each caller checks the size of `value`.
        unsafe { bpf(command, &mut attr) }
    }

    pub fn lookup(self, key: &[u8], value: &mut [u8]) -> io::Result<bool> {
        assert_eq!(value.len(), self.value_size);
        found(self.element(MAP_LOOKUP_ELEM, Some(key), value.as_mut_ptr() as u64, 0))
    }

    pub fn update(self, key: &[u8], value: &[u8], flags: u64) -> io::Result<()> {
        assert_eq!(value.len(), self.value_size);
        self.element(MAP_UPDATE_ELEM, Some(key), value.as_ptr() as u64, flags)
    }

    pub fn delete(self, key: &[u8]) -> io::Result<bool> {
        found(self.element(MAP_DELETE_ELEM, Some(key), 0, 0))
    }

    pub fn next_key(self, after: Option<&[u8]>, next: &mut [u8]) -> io::Result<bool> {
        assert_eq!(next.len(), self.key_size);
        found(self.element(MAP_GET_NEXT_KEY, after, next.as_mut_ptr() as u64, 0))
    }

    /// Visits every entry of a hash map or an array, many to a call. Unlike a walk by
    /// [`Self::next_key`], it does not start over when an entry is deleted meanwhile.
    pub fn scan(self, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        const BATCH: usize = 1024;
        let mut keys = vec![0_u8; BATCH * self.key_size];
        let mut values = vec![0_u8; BATCH * self.value_size];
        // The position is a bucket's number in a hash map, and a key elsewhere.
        let mut position = vec![0_u8; self.key_size.max(size_of::<u32>())];
        let mut started = false;
        loop {
            let next = position.as_mut_ptr() as u64;
            let mut attr = BatchAttr {
                from: if started { next } else { 0 },
                next,
                keys: keys.as_mut_ptr() as u64,
                values: values.as_mut_ptr() as u64,
                count: BATCH as u32,
                map: self.fd.as_raw_fd() as u32,
                ..BatchAttr::default()
            };
            // SAFETY: the buffers hold `BATCH` keys and values, and a position.
            let more = found(unsafe { bpf(MAP_LOOKUP_BATCH, &mut attr) })?;
            let entries = keys
                .chunks(self.key_size)
                .zip(values.chunks(self.value_size));
            entries
                .take(attr.count as usize)
                .for_each(|(key, value)| visit(key, value));
            if !more {
                return Ok(());
            }
            started = true;
        }
    }
}

/// Swaps the program behind a link of any kind, with no gap.
pub fn update_link(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    let mut attr = [link.as_raw_fd() as u32, program.as_raw_fd() as u32, 0, 0];
    // SAFETY: the attribute is two descriptors and two zeroed options; it holds no address.
    unsafe { bpf(LINK_UPDATE, &mut attr) }
}
