//! A device's offloads. The numbers and layouts are those of `ethtool.h`.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use zerocopy::IntoBytes;

/// The kernel keeps a device's features in 64 bits.
const MOST_FEATURES: usize = 256;

/// One of those that `ethtool --show-offload` lists.
pub struct Feature<'a> {
    device: &'a str,
    index: usize,
    /// How many words all of them take.
    words: usize,
}

pub fn has_tso(device: &str) -> io::Result<bool> {
    const GET_TSO: u32 = 0x1e;
    let mut value = [GET_TSO, 0];
    // SAFETY: that is an `ethtool_value`.
    unsafe { ask(device, &mut value) }?;
    Ok(value[1] != 0)
}

impl<'a> Feature<'a> {
    /// By the kernel's name for it.
    pub fn of(device: &'a str, name: &str) -> io::Result<Self> {
        const GET_STRINGS: u32 = 0x1b;
        const OF_FEATURES: u32 = 4;
        const NAME_WORDS: usize = 8;
        let mut strings = vec![GET_STRINGS, OF_FEATURES, 0];
        strings.resize(3 + NAME_WORDS * MOST_FEATURES, 0);
        // SAFETY: that is an `ethtool_gstrings` with room for every name.
        unsafe { ask(device, &mut strings) }?;
        let wanted = [name.as_bytes(), &[0]].concat();
        let mut names = strings[3..].chunks(NAME_WORDS);
        let index = names.position(|name| name.as_bytes().starts_with(&wanted));
        Ok(Self {
            device,
            index: index.ok_or(io::ErrorKind::Unsupported)?,
            words: (strings[2] as usize).div_ceil(32),
        })
    }

    pub fn is_on(&self) -> io::Result<bool> {
        const GET_FEATURES: u32 = 0x3a;
        const ACTIVE: usize = 2;
        let blocks = self.with_blocks::<4>(GET_FEATURES, [0; _])?;
        Ok(blocks[ACTIVE] & self.bit() != 0)
    }

    /// It is no error that the driver keeps it as it is.
    pub fn request(&self, is_on: bool) -> io::Result<()> {
        const SET_FEATURES: u32 = 0x3b;
        let (valid, requested) = (self.bit(), self.bit() * u32::from(is_on));
        self.with_blocks(SET_FEATURES, [valid, requested]).map(drop)
    }

    fn bit(&self) -> u32 {
        1 << (self.index % 32)
    }

    /// For a command that has a block of `N` words for each 32 features. Takes and returns this one's.
    fn with_blocks<const N: usize>(&self, command: u32, block: [u32; N]) -> io::Result<[u32; N]> {
        let mut request = vec![command, self.words as u32];
        request.resize(2 + N * MOST_FEATURES / 32, 0);
        let start = 2 + N * (self.index / 32);
        request[start..start + N].copy_from_slice(&block);
        // SAFETY: both commands take their number, a count and so many blocks, and there is room for all.
        unsafe { ask(self.device, &mut request) }?;
        Ok(std::array::from_fn(|word| request[start + word]))
    }
}

/// # Safety
///
/// `data` must be as large as the structure of the command that it starts with.
unsafe fn ask(device: &str, data: &mut [u32]) -> io::Result<()> {
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_data: data.as_mut_ptr().cast(),
        },
    };
    let name = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
    name.zip(device.bytes())
        .for_each(|(to, from)| *to = from as _);
    let socket = UnixDatagram::unbound()?;
    // SAFETY: `data` outlives the call, and the caller answers for its size.
    let result =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
