//! What keeps the cost of reading YAML in proportion to the file's size.

use std::collections::HashMap;

use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::granit_parser::{self, Event, Parser};
use serde_saphyr::{Error, Options};

pub const MAX_DEPTH: usize = 64;
/// The YAML nodes that a file's aliases may stand for, in all.
pub const MAX_ALIASED_NODES: usize = 250_000;
/// Likewise, the text in those nodes.
const MAX_ALIASED_MIB: usize = 4;
/// At each document the reader goes through the anchors of all earlier ones.
const ANCHOR_VISITS_PER_BYTE: usize = 256;

#[derive(Clone, Copy, Default)]
struct Size {
    nodes: usize,
    bytes: usize,
}

impl Size {
    fn add(&mut self, other: Self) {
        self.nodes += other.nodes;
        self.bytes += other.bytes;
    }
}

/// Measures the aliases without expanding them. The reader itself has no limit on their bytes,
/// counts each document apart, and finds out only after it has spent the memory.
pub fn check_aliases(text: &str) -> Result<(), String> {
    if !text.contains('&') {
        return Ok(());
    }
    let parser =
        Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false });
    let mut anchors = HashMap::new();
    // The collections that have begun, each with its anchor.
    let mut open: Vec<(Option<usize>, Size)> = Vec::new();
    let (mut copied, mut visits) = (Size::default(), 0);
    // Bad syntax is for the reader to report.
    for (event, span) in parser.map_while(Result::ok) {
        let tag = event
            .tag()
            .map_or(0, |tag| tag.handle().len() + tag.suffix().len());
        let bytes = tag + event.scalar().map_or(0, |(value, _)| value.len());
        let own = (event.anchor_id(), Size { nodes: 1, bytes });
        let finished = match event {
            Event::SequenceStart(..) | Event::MappingStart(..) => {
                open.push(own);
                None
            }
            Event::SequenceEnd | Event::MappingEnd => open.pop(),
            Event::Scalar(..) => Some(own),
            Event::Alias(anchor) => {
                let size = anchors.get(&anchor).copied().unwrap_or_default();
                copied.add(size);
                Some((None, size))
            }
            Event::DocumentStart(..) => {
                visits += anchors.len();
                None
            }
            _ => None,
        };
        if let Some((anchor, size)) = finished {
            anchors.extend(anchor.map(|anchor| (anchor, size)));
            // Each anchor keeps a copy of its own, even within another.
            if anchor.is_some() && open.iter().any(|(outer, _)| outer.is_some()) {
                copied.add(size);
            }
            if let Some((_, parent)) = open.last_mut() {
                parent.add(size);
            }
        }
        let excess = if copied.nodes > MAX_ALIASED_NODES || anchors.len() > MAX_ALIASED_NODES {
            too_many_nodes()
        } else if copied.bytes > MAX_ALIASED_MIB << 20 {
            format!("anchors and aliases expand past the limit of {MAX_ALIASED_MIB} MiB")
        } else if visits > ANCHOR_VISITS_PER_BYTE * text.len() {
            format!(
                "anchors times later documents pass the limit of {ANCHOR_VISITS_PER_BYTE} for each byte"
            )
        } else {
            continue;
        };
        let at = span.start;
        return Err(format!(
            "{excess} at line {}, column {}",
            at.line(),
            at.col() + 1
        ));
    }
    Ok(())
}

fn too_many_nodes() -> String {
    format!("anchors and aliases expand past the limit of {MAX_ALIASED_NODES} nodes")
}

/// The file's size bounds whatever grows with it, which leaves only nesting and aliases to limit.
pub fn options() -> Options {
    serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        leading_zero_numbers_as_strings: true,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_aliases: MAX_ALIASED_NODES,
            max_anchors: MAX_ALIASED_NODES,
            max_merge_keys: MAX_ALIASED_NODES,
            enforce_alias_anchor_ratio: false,
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: 1 << 29,
        },
    }
}

pub fn describe(error: &Error) -> String {
    let mut cause = error;
    while let Error::AliasError { error, .. } = cause {
        cause = error;
    }
    let limit = match cause {
        Error::Budget {
            breach: BudgetBreach::Depth { .. },
            ..
        } => format!("nesting is deeper than the limit of {MAX_DEPTH}"),
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => too_many_nodes(),
        _ => return error.render_with_formatter(&serde_saphyr::UserMessageFormatter),
    };
    match error.location() {
        Some(at) => format!("{limit} at line {}, column {}", at.line(), at.column()),
        None => limit,
    }
}
