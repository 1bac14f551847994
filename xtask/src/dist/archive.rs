//! Tar archives that depend on nothing but their contents.

use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

pub struct Archive(Builder<Vec<u8>>);

impl Archive {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    pub fn file(&mut self, path: &str, content: &[u8]) -> Result<()> {
        Ok(self.0.append_data(
            &mut header(EntryType::Regular, 0o644, content),
            path,
            content,
        )?)
    }

    pub fn program(&mut self, path: &str, content: &[u8]) -> Result<()> {
        Ok(self.0.append_data(
            &mut header(EntryType::Regular, 0o755, content),
            path,
            content,
        )?)
    }

    pub fn directory(&mut self, path: &str) -> Result<()> {
        Ok(self
            .0
            .append_data(&mut header(EntryType::Directory, 0o755, &[]), path, &[][..])?)
    }

    pub fn link(&mut self, path: &str, target: &str) -> Result<()> {
        Ok(self
            .0
            .append_link(&mut header(EntryType::Symlink, 0o777, &[]), path, target)?)
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.into_inner()?)
    }
}

fn header(kind: EntryType, mode: u32, content: &[u8]) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(content.len() as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes)
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
