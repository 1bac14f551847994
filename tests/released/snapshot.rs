//! What releases offer, as files of one fact to a line. The agent's unit tests include this file
//! too, so it uses only `std`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Set this when making a release, to add what is new to the files.
const RECORD: &str = "LAB_RECORD_SNAPSHOTS";

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/released/{name}.txt"))
}

pub fn read(name: &str) -> BTreeSet<String> {
    let text = fs::read_to_string(path(name)).expect("each snapshot is in the repository");
    text.lines().map(str::to_owned).collect()
}

/// Passes if `offered` holds every released fact. It may hold more.
#[track_caller]
pub fn assert_kept(name: &str, offered: impl IntoIterator<Item = String>) {
    let (released, offered) = (read(name), BTreeSet::from_iter(offered));
    let gone = &released - &offered;
    assert!(
        gone.is_empty(),
        "released {name}, gone or changed: {gone:#?}"
    );
    if env::var_os(RECORD).is_some() {
        let text: String = offered.iter().map(|fact| format!("{fact}\n")).collect();
        fs::write(path(name), text).expect("the repository is writable");
    } else {
        assert!(!released.is_empty(), "the snapshot of {name} is empty");
    }
}
