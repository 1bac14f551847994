//! Notices which manifests of a directory have changed, and when each is safe to read.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use futures::{FutureExt, StreamExt};
use inotify::{EventMask, EventOwned, EventStream, Inotify, WatchMask};
use tokio::time::Instant;

/// An editor that saves by renaming or emptying a file has this long to write the new one.
const REMOVAL_GRACE: Duration = Duration::from_millis(300);
/// A file that is written to but not closed is read once it has been left alone for this long.
const WRITE_GRACE: Duration = Duration::from_secs(10);
/// For what inotify cannot see: a link's target elsewhere, or a network file system.
const SCAN_PERIOD: Duration = Duration::from_secs(1);

pub struct Directory {
    path: PathBuf,
    events: EventStream<Vec<u8>>,
    /// Each file as it was when it was last read.
    seen: HashMap<Arc<Path>, Stamp>,
    /// Files to look at, and when.
    due: HashMap<Arc<Path>, Due>,
    next_scan: Instant,
    unreadable: bool,
}

#[derive(Clone, Copy)]
struct Due {
    at: Instant,
    /// It was missing or empty at the last look.
    vanished: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut directory = Self {
            path: path.to_owned(),
            events: Inotify::init()?.into_event_stream(vec![0; 16 << 10])?,
            seen: HashMap::new(),
            due: HashMap::new(),
            next_scan: Instant::now(),
            unreadable: false,
        };
        directory.scan()?;
        Ok(directory)
    }

    /// Returns when [`Self::take_changed`] may have something.
    pub async fn wait(&mut self) {
        let deadline = self
            .due
            .values()
            .map(|due| due.at)
            .fold(self.next_scan, Instant::min);
        if let Ok(Some(event)) = tokio::time::timeout_at(deadline, self.events.next()).await {
            self.note(event);
        }
        self.drain();
        if self.next_scan <= Instant::now() {
            let scan = self.scan();
            if let (Err(error), false) = (&scan, self.unreadable) {
                let path = self.path.display();
                tracing::warn!("cannot read {path}, so its last content stays in force: {error}");
            }
            self.unreadable = scan.is_err();
        }
    }

    /// The files to read now, each with whether it exists.
    pub fn take_changed(&mut self) -> Vec<(Arc<Path>, bool)> {
        let now = Instant::now();
        let ripe: Vec<_> = self.due.extract_if(|_, due| due.at <= now).collect();
        let mut changed = Vec::new();
        for (path, due) in ripe {
            let stamp = Stamp::of(&path);
            let has_vanished = self.seen.contains_key(&path) && stamp.is_none_or(|s| s.size == 0);
            if has_vanished && !due.vanished {
                let at = now + REMOVAL_GRACE;
                self.due.insert(path, Due { at, vanished: true });
            } else if let Some(stamp) = stamp {
                self.seen.insert(path.clone(), stamp);
                changed.push((path, true));
            } else if self.path.is_dir() && self.seen.remove(&path).is_some() {
                changed.push((path, false));
            }
        }
        changed.sort();
        changed
    }

    /// Whether the file was written to while it was read. If so, it will come up again.
    pub fn was_disturbed(&mut self, path: &Path) -> bool {
        self.drain();
        self.due.contains_key(path) || Stamp::of(path) != self.seen.get(path).copied()
    }

    fn drain(&mut self) {
        while let Some(Some(event)) = self.events.next().now_or_never() {
            self.note(event);
        }
    }

    fn note(&mut self, event: io::Result<EventOwned>) {
        let now = Instant::now();
        let named = event
            .ok()
            .and_then(|event| Some((self.path.join(event.name?), event.mask)));
        match named {
            Some((path, mask)) if is_manifest(&path) => {
                let is_open = mask.contains(EventMask::MODIFY);
                // A new file is empty until it is written and closed, but a link is complete.
                if !mask.contains(EventMask::CREATE) || path.is_symlink() {
                    let at = if is_open { now + WRITE_GRACE } else { now };
                    self.due.insert(
                        path.into(),
                        Due {
                            at,
                            vanished: false,
                        },
                    );
                }
            }
            Some((_, mask)) if mask.intersects(EventMask::MODIFY | EventMask::CLOSE_WRITE) => {}
            // Lost events, or a swapped link that manifests lead through, as in a ConfigMap.
            _ => self.next_scan = now,
        }
    }

    fn scan(&mut self) -> io::Result<()> {
        let started = Instant::now();
        self.next_scan = started + SCAN_PERIOD;
        // Each time, since the path may lead to another directory by now.
        let writes = WatchMask::MODIFY | WatchMask::CLOSE_WRITE;
        let names = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE;
        self.events
            .watches()
            .add(&self.path, writes | names | WatchMask::ONLYDIR)?;
        let mut paths: BTreeSet<Arc<Path>> = self.seen.keys().cloned().collect();
        for entry in fs::read_dir(&self.path)? {
            paths.insert(entry?.path().into());
        }
        for path in paths {
            if is_manifest(&path) && Stamp::of(&path) != self.seen.get(&path).copied() {
                self.due.entry(path).or_insert(Due {
                    at: started,
                    vanished: false,
                });
            }
        }
        // However many files there are, scanning takes at most a hundredth of the time.
        self.next_scan = self.next_scan.max(started + started.elapsed() * 100);
        Ok(())
    }
}

impl Stamp {
    /// `None` for anything but a regular file, or a link to one.
    fn of(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some(Self {
            inode: (file.dev(), file.ino()),
            size: file.size(),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }
}

fn is_manifest(path: &Path) -> bool {
    let hidden = path
        .file_name()
        .is_none_or(|name| name.as_encoded_bytes().starts_with(b"."));
    let extension = path.extension().unwrap_or_default();
    !hidden
        && ["yaml", "yml", "json"]
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known))
}
