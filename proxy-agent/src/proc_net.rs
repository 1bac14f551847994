//! The kernel's listings in `/proc/net`.

use std::fs;
use std::io::{self, ErrorKind};

/// A listing is absent, and so empty, where its module or IPv6 is. Any other failure must not read
/// as "no connections", or the takeover would cut them.
pub fn read(listing: &str) -> io::Result<String> {
    let path = format!("/proc/thread-self/net/{listing}");
    match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        result => result
            .map_err(|error| io::Error::new(error.kind(), format!("cannot read {path}: {error}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_absent_listing_reads_as_empty() {
        assert!(read("tcp").unwrap().contains("local_address"));
        assert_eq!(read("no_such_listing").unwrap(), "");

        let directory = read("stat").unwrap_err().to_string();
        assert!(directory.contains("net/stat"), "{directory}");
    }
}
