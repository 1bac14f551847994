//! The limits that the YAML reader itself is given, and its faults in our words.

use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{Error, Options};

use super::aliases::{MAX_ALIASED_NODES, too_many_nodes};

pub const MAX_DEPTH: usize = 64;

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
