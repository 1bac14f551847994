//! Reads a long file of YAML documents, or a long List, in parts, so that a change costs only the parts that it touches.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::mem;
use std::path::Path;

use super::content::Content;
use crate::document::Text;

/// On average.
const OBJECTS_IN_A_PART: u64 = 64;

/// Of what is before and after a List's items, which each part repeats.
const LONGEST_FRAME: usize = 4096;

/// What a file's parts held when it was last read, by the hash of their text.
#[derive(Default)]
pub struct Parts(HashMap<u64, Content>);

impl Parts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A file with a problem is read whole, so that each message has the right line.
    pub fn read(&mut self, path: &Path, node_name: &str) -> Content {
        Content::read_with(path, |text| {
            self.join(text.as_str(), node_name)
                .unwrap_or_else(|| Content::of(text, node_name))
        })
    }

    fn join(&mut self, text: &str, node_name: &str) -> Option<Content> {
        let mut known = mem::take(&mut self.0);
        let [head, items, tail] = around_items(text).unwrap_or(["", text, ""]);
        let parts = split(
            items,
            if head.is_empty() {
                "---"
            } else {
                marker_of(items)
            },
        );
        // The limits on anchors are for the whole file, and a run of JSON objects is no YAML.
        if parts.len() < 2 || text.contains('&') || text.trim_start().starts_with('{') {
            return None;
        }
        let mut whole = Content::default();
        for part in parts {
            // As a List of its own, it has the kind of the whole.
            let key = hash([head, part, tail]);
            let content = match known.remove(&key) {
                Some(content) => content,
                None => Content::of(
                    &Text::new([head, part, tail].concat().as_bytes()).ok()?,
                    node_name,
                ),
            };
            whole.append(self.0.entry(key).or_insert(content))?;
        }
        Some(whole)
    }
}

/// What comes before the items of a List in block style, those, and what follows them.
fn around_items(text: &str) -> Option<[&str; 3]> {
    let mut lines = text.split_inclusive('\n').scan(0, |end, line| {
        let start = mem::replace(end, *end + line.len());
        Some((start, line.trim_end()))
    });
    let mut head = lines
        .by_ref()
        .take_while(|(start, _)| *start <= LONGEST_FRAME);
    head.find(|(_, line)| *line == "items:")?;
    let (first, _) = lines.next()?;
    let marker = marker_of(&text[first..]);
    let is_of_items =
        |line: &str| line.is_empty() || line.starts_with([' ', '#']) || begins(line, marker);
    let end = lines
        .find(|(_, line)| !is_of_items(line))
        .map_or(text.len(), |(start, _)| start);
    (marker.ends_with('-') && text.len() - end <= LONGEST_FRAME)
        .then(|| [&text[..first], &text[first..end], &text[end..]])
}

/// The indentation and the dash by which each of these items begins.
fn marker_of(items: &str) -> &str {
    let indentation = items.len() - items.trim_start_matches(' ').len();
    items.get(..=indentation).unwrap_or_default()
}

fn begins(text: &str, marker: &str) -> bool {
    text.strip_prefix(marker)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '\r', '\n']))
}

/// At lines that begin with `marker`. An object's own text says whether a part ends with it, so one that comes or
/// goes moves no other end.
fn split<'a>(text: &'a str, marker: &str) -> Vec<&'a str> {
    let lines = text.match_indices('\n').map(|(at, _)| at + 1);
    let (mut parts, mut part, mut object) = (Vec::new(), 0, 0);
    for next in lines.filter(|&at| begins(&text[at..], marker)) {
        if hash(&text[object..next]).is_multiple_of(OBJECTS_IN_A_PART) {
            parts.push(&text[part..next]);
            part = next;
        }
        object = next;
    }
    parts.push(&text[part..]);
    parts
}

fn hash(text: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(text)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::fs;

    use super::*;

    fn services() -> String {
        let service = |number: u32| {
            let (high, low) = (number / 256, number % 256);
            format!(
                "---\nkind: Service\nmetadata: {{name: s{number}}}\nspec: {{clusterIP: 10.96.{high}.{low}, ports: [{{port: 80}}]}}\n"
            )
        };
        (1..400).map(service).collect()
    }

    #[test]
    fn a_new_document_changes_one_part() {
        let before = services();
        let after = format!("kind: Secret\n{before}");
        let known: HashSet<_> = split(&before, "---").into_iter().collect();
        let new = split(&after, "---")
            .into_iter()
            .filter(|part| !known.contains(part));
        assert!(known.len() > 2);
        assert_eq!(new.count(), 1);
    }

    #[test]
    fn every_version_reads_as_the_whole_file_does() {
        let items = services()
            .replace("---\n", "- ")
            .replace("\nm", "\n  m")
            .replace("\ns", "\n  s");
        let indented = String::from_iter(items.lines().map(|line| format!("  {line}\n")));
        for clean in [
            services(),
            format!("apiVersion: v1\nitems:\n{items}kind: List\n"),
            format!("kind: ServiceList\nitems:\n{indented}")
                .replace("kind: Service\n", "# a comment\n"),
        ] {
            assert_reads_as_a_whole(&clean);
        }
    }

    fn assert_reads_as_a_whole(clean: &str) {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut parts = Parts::default();
        for (old, new, problems) in [
            ("s300}", "s300}", 0),
            ("s300}", "renamed}", 0),
            ("s300}", "s1}", 1),
            ("s300}", "s300, label: {}}", 1),
            ("s300}", "s300", 1),
            ("10.96.1.44,", "none-such,", 1),
            ("\n", "\r\n", 0),
        ] {
            fs::write(&file, clean.replace(old, new)).unwrap();
            let (found, whole) = (
                parts.read(file.path(), "n"),
                Content::read(file.path(), "n"),
            );
            assert!(found.objects == whole.objects, "{new}");
            assert_eq!(
                (found.broken, &found.problems),
                (whole.broken, &whole.problems)
            );
            assert_eq!(found.problems.len(), problems, "{new}");
            assert!(!parts.is_empty());
        }
    }
}
