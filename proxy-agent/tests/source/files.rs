//! A real directory and real inotify. Where a step must change nothing, the next one shows it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use proxy_agent::source::files::Files;
use proxy_agent::source::{self, Update};
use tokio::sync::mpsc::Receiver;

use crate::{NODE, next, service};

fn follow(directory: &Path) -> Receiver<Update> {
    let (sink, updates) = source::channel();
    tokio::spawn(Files::open(directory, NODE).unwrap().follow(sink));
    updates
}

fn write(path: impl AsRef<Path>, name: &str, port: u32) {
    fs::write(path, service(name, port).to_string()).unwrap();
}

/// A directory whose `web.yaml` has been read.
async fn with_web() -> (tempfile::TempDir, Receiver<Update>) {
    let directory = tempfile::tempdir().unwrap();
    write(directory.path().join("web.yaml"), "web", 80);
    let mut updates = follow(directory.path());
    assert_eq!(next(&mut updates).await, "web:80");
    assert_eq!(next(&mut updates).await, "listed");
    (directory, updates)
}

#[tokio::test]
async fn files_come_and_go_and_others_are_skipped() {
    let (directory, mut updates) = with_web().await;
    let path = |name| directory.path().join(name);
    for name in [".hidden.yaml", "web.yaml~", "notes.txt"] {
        write(path(name), "skipped", 1);
    }
    fs::create_dir(path("folder.yaml")).unwrap();
    nix::unistd::mkfifo(&path("pipe.yaml"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    write(path("db.JSON"), "db", 5432);
    assert_eq!(next(&mut updates).await, "db:5432");
    fs::remove_file(path("web.yaml")).unwrap();
    assert_eq!(next(&mut updates).await, "no web");
    fs::write(path("db.JSON"), "").unwrap();
    assert_eq!(next(&mut updates).await, "no db");
}

#[tokio::test]
async fn a_renamed_file_keeps_its_objects() {
    let (directory, mut updates) = with_web().await;
    let path = |name| directory.path().join(name);
    fs::rename(path("web.yaml"), path("web.yaml~")).unwrap();
    write(path("web.yaml"), "web", 81);
    assert_eq!(next(&mut updates).await, "web:81");
    fs::rename(path("web.yaml"), path("site.yaml")).unwrap();
    assert_eq!(next(&mut updates).await, "web:81");
}

#[tokio::test]
async fn a_file_is_not_read_while_it_is_being_written() {
    let (directory, mut updates) = with_web().await;
    let text = service("web", 81).to_string();
    let (head, tail) = text.as_bytes().split_at(20);
    let mut file = File::create(directory.path().join("web.yaml")).unwrap();
    file.write_all(head).unwrap();
    write(directory.path().join("db.yaml"), "db", 5432);
    assert_eq!(next(&mut updates).await, "db:5432");
    file.write_all(tail).unwrap();
    drop(file);
    assert_eq!(next(&mut updates).await, "web:81");
}

#[tokio::test]
async fn a_config_map_swaps_all_its_files_at_once() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    let publish = |version: &str, port| {
        fs::create_dir(path(version)).unwrap();
        write(path(version).join("a.yaml"), "a", port);
        write(path(version).join("b.yaml"), "b", port);
        symlink(version, path("..data_tmp")).unwrap();
        fs::rename(path("..data_tmp"), path("..data")).unwrap();
    };
    publish("..1", 80);
    symlink("..data/a.yaml", path("a.yaml")).unwrap();
    symlink("..data/b.yaml", path("b.yaml")).unwrap();
    let mut updates = follow(directory.path());
    assert_eq!(next(&mut updates).await, "a:80, b:80");
    assert_eq!(next(&mut updates).await, "listed");
    publish("..2", 81);
    assert_eq!(next(&mut updates).await, "a:81, b:81");
}

#[tokio::test]
async fn a_replaced_directory_is_followed() {
    let (directory, mut updates) = with_web().await;
    let old = tempfile::tempdir().unwrap();
    fs::rename(&directory, old.path().join("old")).unwrap();
    fs::create_dir(&directory).unwrap();
    write(directory.path().join("web.yaml"), "web", 81);
    assert_eq!(next(&mut updates).await, "web:81");
}

#[tokio::test]
async fn the_list_is_incomplete_until_a_broken_file_is_mended() {
    let directory = tempfile::tempdir().unwrap();
    let broken = directory.path().join("broken.yaml");
    fs::write(&broken, "kind: Service\nmetadata:\n  name: a\n name: b\n").unwrap();
    let mut updates = follow(directory.path());
    let report = next(&mut updates).await;
    assert!(
        report.contains("broken.yaml") && report.contains("line 4"),
        "{report}"
    );
    assert_eq!(next(&mut updates).await, "listed in part");
    fs::write(&broken, "kind: Service\nmetadata: {name: web}\n").unwrap();
    assert!(next(&mut updates).await.contains("no spec.clusterIP"));
    assert_eq!(next(&mut updates).await, "listed, but for web");
    write(&broken, "web", 80);
    assert_eq!(next(&mut updates).await, "web:80");
    assert_eq!(next(&mut updates).await, "listed");
}
