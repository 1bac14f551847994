//! One entry of a table: a rule, a chain's policy, or the name with which a chain starts.

use std::ffi::CStr;

use proxy_common::Family;
use zerocopy::{FromBytes, IntoBytes};

use crate::netfilter::xt;
use crate::netfilter::xt::{Extension, Target};

/// In a match or a target: after its size comes its name, and after that its verdict or the chain's name.
const TARGET_NAME: usize = 2;
const TARGET_DATA: usize = 32;

pub struct Entry {
    /// The chain that it jumps to.
    pub jump: Option<String>,
    pub family: Family,
    pub(super) bytes: Vec<u8>,
    /// Where its target starts.
    target: usize,
    /// Its place in the table that was read, which is that of its counters too.
    pub(super) index: usize,
}

/// Places in `ipt_entry` or `ip6t_entry`.
struct Layout {
    /// Of its target, and of the next entry.
    offsets: usize,
    len: usize,
}

impl Layout {
    fn of(family: Family) -> Self {
        let (offsets, len) = match family {
            Family::V4 => (88, 112),
            Family::V6 => (140, 168),
        };
        Self { offsets, len }
    }
}

fn standard_target(verdict: i32) -> Extension {
    Extension::new("", 0, verdict.as_bytes(), size_of::<i32>())
}

impl Entry {
    pub const DROP: i32 = -1;
    pub const ACCEPT: i32 = -2;
    pub const RETURN: i32 = -5;

    pub fn new(family: Family, rule: &xt::Rule) -> Self {
        let (target, jump) = match &rule.target {
            Target::Accept => (standard_target(Self::ACCEPT), None),
            Target::Drop => (standard_target(Self::DROP), None),
            Target::Return => (standard_target(Self::RETURN), None),
            Target::Jump(chain) => (standard_target(0), Some((*chain).to_owned())),
            Target::Extension(target) => (target.clone(), None),
        };
        let matches = [&rule.matches[..], &[Extension::comment(&rule.comment)]].concat();
        Self {
            jump,
            ..Self::of(family, &matches, &target)
        }
    }

    /// The entry at the start of `bytes`.
    pub(super) fn read(family: Family, bytes: &[u8], index: usize) -> Option<Self> {
        let ([target, len], _) =
            <[u16; 2]>::read_from_prefix(bytes.get(Layout::of(family).offsets..)?).ok()?;
        Some(Self {
            jump: None,
            family,
            bytes: bytes.get(..len.into())?.into(),
            target: target.into(),
            index,
        })
    }

    /// The `ERROR` target with which a chain of the user's starts, and the `RETURN` that ends it.
    pub(super) fn around_chain(family: Family, name: &str) -> [Self; 2] {
        let head = Extension::new("ERROR", 0, name.as_bytes(), 30);
        [head, standard_target(Self::RETURN)].map(|target| Self::of(family, &[], &target))
    }

    /// The name of the chain, if this starts one of the user's, or ends the table.
    pub(super) fn starts_chain(&self) -> Option<String> {
        self.text(TARGET_NAME).filter(|name| name == "ERROR")?;
        self.text(TARGET_DATA)
    }

    /// Where in its bytes the standard target has its verdict.
    pub(super) fn verdict_place(&self) -> usize {
        self.target + TARGET_DATA
    }

    fn of(family: Family, matches: &[Extension], target: &Extension) -> Self {
        let layout = Layout::of(family);
        let (mut bytes, mut start) = (vec![0; layout.len], 0);
        for extension in matches.iter().chain([target]) {
            start = bytes.len();
            bytes.extend(((TARGET_DATA + extension.data.len()) as u16).as_bytes());
            bytes.extend(extension.name.as_bytes());
            bytes.resize(start + TARGET_DATA - 1, 0);
            bytes.push(extension.revision);
            bytes.extend(&extension.data);
        }
        let offsets = [start as u16, bytes.len() as u16];
        bytes[layout.offsets..][..4].copy_from_slice(offsets.as_bytes());
        Self {
            jump: None,
            family,
            bytes,
            target: start,
            index: usize::MAX,
        }
    }

    /// Its matches, and last its target.
    pub fn extensions(&self) -> impl Iterator<Item = Extension> {
        let mut rest = self
            .bytes
            .get(Layout::of(self.family).len..)
            .unwrap_or_default();
        std::iter::from_fn(move || {
            let (len, _) = u16::read_from_prefix(rest).ok()?;
            let whole;
            (whole, rest) = rest.split_at_checked(len.into())?;
            let (head, data) = whole.split_at_checked(TARGET_DATA)?;
            let name = CStr::from_bytes_until_nul(&head[TARGET_NAME..]).ok()?;
            Some(Extension::new(
                &name.to_string_lossy(),
                head[TARGET_DATA - 1],
                data,
                data.len(),
            ))
        })
    }

    pub fn comment(&self) -> String {
        let comment = self.extensions().find(|found| found.name == "comment");
        let text = comment.map(|comment| String::from_utf8_lossy(&comment.data).into_owned());
        text.unwrap_or_default().trim_end_matches('\0').to_owned()
    }

    pub fn drops(&self) -> bool {
        self.verdict() == Some(Self::DROP)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Its bytes before and after the two counters with which its header ends.
    pub(super) fn around_counters(&self) -> [Option<&[u8]>; 2] {
        let len = Layout::of(self.family).len;
        [
            self.bytes.get(..len - 2 * size_of::<u64>()),
            self.bytes.get(len..),
        ]
    }

    pub(super) fn len(&self) -> u32 {
        self.bytes.len() as u32
    }

    fn text(&self, in_target: usize) -> Option<String> {
        let text = CStr::from_bytes_until_nul(self.bytes.get(self.target + in_target..)?).ok()?;
        Some(text.to_string_lossy().into_owned())
    }

    /// The verdict of the standard target, if that is a place in the block as it was read.
    pub(super) fn offset(&self) -> Option<usize> {
        self.verdict()?.try_into().ok()
    }

    /// `None` for any target but the standard one.
    pub fn verdict(&self) -> Option<i32> {
        self.text(TARGET_NAME).filter(String::is_empty)?;
        Some(
            i32::read_from_prefix(self.bytes.get(self.target + TARGET_DATA..)?)
                .ok()?
                .0,
        )
    }
}
