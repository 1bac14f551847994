//! What a YAML text's anchors, aliases and merge keys would cost, found without expanding them.
//!
//! The reader has no limit on their bytes, counts each document apart, and refuses a text only
//! after it has spent the memory.

use std::collections::HashMap;

use serde_saphyr::granit_parser::{self, Event, Parser};

/// The YAML nodes that a file's aliases may stand for, in all.
pub const MAX_ALIASED_NODES: usize = 250_000;
/// Likewise, the text in those nodes.
const MAX_ALIASED_MIB: usize = 4;
/// Into a mapping and those around it. The reader holds about a kilobyte for each.
const MAX_MERGED_NODES: usize = 10_000;
/// At each document the reader goes through the anchors of all earlier ones.
const ANCHOR_VISITS_PER_BYTE: usize = 256;

/// Fails with the limit and the place where it is passed. Bad syntax is for the reader to report.
pub fn check(text: &str) -> Result<(), String> {
    if !["&", "<<", "merge"].iter().any(|sign| text.contains(sign)) {
        return Ok(());
    }
    let options = granit_parser::options! { emit_comments: false };
    let mut cost = Cost::default();
    for (event, span) in Parser::new_from_str_with_options(text, options).map_while(Result::ok) {
        cost.count(&event);
        if let Some(excess) = cost.excess(text.len()) {
            let (line, column) = (span.start.line(), span.start.col() + 1);
            return Err(format!("{excess} at line {line}, column {column}"));
        }
    }
    Ok(())
}

pub fn too_many_nodes() -> String {
    format!("anchors and aliases expand past the limit of {MAX_ALIASED_NODES} nodes")
}

/// A node with all that is in it.
#[derive(Clone, Copy)]
struct Tree {
    nodes: usize,
    bytes: usize,
    /// Those under merge keys, once for each such key.
    merged_nodes: usize,
    is_merge_key: bool,
}

/// A collection that has begun.
struct Open {
    anchor: Option<usize>,
    tree: Tree,
    next: Next,
    merged_nodes: usize,
}

enum Next {
    Item,
    Key,
    Value,
    Merge,
}

#[derive(Default)]
struct Cost {
    anchors: HashMap<usize, Tree>,
    open: Vec<Open>,
    copied_nodes: usize,
    copied_bytes: usize,
    anchor_visits: usize,
}

impl Cost {
    fn count(&mut self, event: &Event) {
        match event {
            Event::SequenceStart(..) | Event::MappingStart(..) => {
                let tree = self.begin(event);
                self.open.push(Open {
                    anchor: event.anchor_id(),
                    tree,
                    next: if matches!(event, Event::MappingStart(..)) {
                        Next::Key
                    } else {
                        Next::Item
                    },
                    merged_nodes: 0,
                });
            }
            Event::SequenceEnd | Event::MappingEnd => {
                if let Some(Open { anchor, tree, .. }) = self.open.pop() {
                    self.end(anchor, tree);
                }
            }
            Event::Scalar(..) | Event::Alias(_) => {
                let tree = self.begin(event);
                self.end(event.anchor_id(), tree);
            }
            Event::DocumentStart(..) => self.anchor_visits += self.anchors.len(),
            _ => {}
        }
    }

    fn begin(&mut self, event: &Event) -> Tree {
        let (handle, tag) = event.tag().map_or(("", ""), |tag| tag.parts());
        let value = event.scalar().map_or("", |(value, _)| value);
        let aliased = event
            .alias_id()
            .and_then(|anchor| self.anchors.get(&anchor));
        let tree = aliased.copied().unwrap_or(Tree {
            nodes: 1,
            bytes: handle.len() + tag.len() + value.len(),
            merged_nodes: 0,
            is_merge_key: value == "<<" || tag.ends_with("merge"),
        });
        // An alias makes a copy, and so does each anchor that is inside another.
        let anchors = self.open.iter().filter_map(|open| open.anchor);
        let copies =
            anchors.chain(event.anchor_id()).skip(1).count() + usize::from(event.is_alias());
        self.copied_nodes += copies * tree.nodes;
        self.copied_bytes += copies * tree.bytes;
        tree
    }

    fn end(&mut self, anchor: Option<usize>, tree: Tree) {
        self.anchors.extend(anchor.map(|anchor| (anchor, tree)));
        if let Some(parent) = self.open.last_mut() {
            parent.tree.nodes += tree.nodes;
            parent.tree.bytes += tree.bytes;
            parent.tree.merged_nodes += tree.merged_nodes;
            // A collection that serves as a key is held in the same way.
            if matches!(
                (&parent.next, tree.nodes),
                (Next::Merge, _) | (Next::Key, 2..)
            ) {
                parent.tree.merged_nodes += tree.nodes;
                parent.merged_nodes += tree.nodes + tree.merged_nodes;
            }
            parent.next = match parent.next {
                Next::Item => Next::Item,
                Next::Key if tree.is_merge_key => Next::Merge,
                Next::Key => Next::Value,
                Next::Value | Next::Merge => Next::Key,
            };
        }
    }

    fn excess(&self, file_bytes: usize) -> Option<String> {
        let merged_nodes: usize = self.open.iter().map(|open| open.merged_nodes).sum();
        Some(
            if self.copied_nodes.max(self.anchors.len()) > MAX_ALIASED_NODES {
                too_many_nodes()
            } else if self.copied_bytes > MAX_ALIASED_MIB << 20 {
                format!("anchors and aliases expand past the limit of {MAX_ALIASED_MIB} MiB")
            } else if merged_nodes > MAX_MERGED_NODES {
                format!("merge keys and their aliases pass the limit of {MAX_MERGED_NODES} nodes")
            } else if self.anchor_visits > ANCHOR_VISITS_PER_BYTE * file_bytes {
                format!(
                    "anchors times later documents pass the limit of {ANCHOR_VISITS_PER_BYTE} for each byte"
                )
            } else {
                return None;
            },
        )
    }
}
