//! What keeps the cost of reading YAML in proportion to the file's size.

use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{Error, Options};

pub const MAX_DEPTH: usize = 64;
/// The YAML nodes that a document's aliases may stand for. In a whole file, nodes may outnumber
/// bytes by as many.
pub const MAX_ALIASED_NODES: usize = 250_000;
/// By how much a file's keys and values, with aliases expanded, may exceed its size.
const MAX_ALIASED_MIB: usize = 4;
/// For each byte of the mean document. The parser goes through all anchors so far at each document.
const ANCHORS_PER_BYTE: usize = 256;

pub fn options(text: &str) -> Options {
    let nodes = text.len() + MAX_ALIASED_NODES;
    let bytes = text.len() + (MAX_ALIASED_MIB << 20);
    let is_boundary = |line: &&str| line.starts_with("---") || line.starts_with("...");
    let documents = 1 + text.split(['\n', '\r']).filter(is_boundary).count();
    serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        leading_zero_numbers_as_strings: true,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIASED_NODES },
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_aliases: MAX_ALIASED_NODES,
            max_anchors: MAX_ALIASED_NODES.min(ANCHORS_PER_BYTE * text.len() / documents),
            max_merge_keys: MAX_ALIASED_NODES,
            enforce_alias_anchor_ratio: false,
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: nodes,
            max_recorded_anchor_events: nodes.min(4 * MAX_ALIASED_NODES),
            max_total_scalar_bytes: bytes,
            max_recorded_anchor_bytes: bytes,
        },
    }
}

pub fn describe(error: &Error) -> String {
    let mut cause = error;
    while let Error::AliasError { error, .. } = cause {
        cause = error;
    }
    let too_far = |limit| format!("anchors and aliases expand past the limit of {limit}");
    let limit = match cause {
        Error::Budget { breach, .. } => match breach {
            BudgetBreach::Depth { .. } => {
                format!("nesting is deeper than the limit of {MAX_DEPTH}")
            }
            BudgetBreach::Anchors { anchors } => {
                format!(
                    "there are more anchors than this file's limit of {}",
                    anchors - 1
                )
            }
            BudgetBreach::ScalarBytes { .. } | BudgetBreach::RecordedAnchorBytes { .. } => {
                too_far(format!("{MAX_ALIASED_MIB} MiB"))
            }
            _ => too_far(format!("{MAX_ALIASED_NODES} nodes")),
        },
        Error::AliasReplayLimitExceeded { .. } => too_far(format!("{MAX_ALIASED_NODES} nodes")),
        _ => return error.render_with_formatter(&serde_saphyr::UserMessageFormatter),
    };
    match error.location() {
        Some(at) => format!("{limit} at line {}, column {}", at.line(), at.column()),
        None => limit,
    }
}
