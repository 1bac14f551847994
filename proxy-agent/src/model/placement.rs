//! Whether a Pod could run on a node, by the scheduler's rules that depend on the node alone.

use serde::Deserialize;

use super::{Labels, Node, Requirement};
use crate::document::or_default;

/// What cordoning puts on a node. Entry nodes have their own rule for a cordon.
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub node_selector: Labels,
    /// The required node affinity, of which one term must match.
    pub terms: Option<Vec<Term>>,
    pub tolerations: Vec<Toleration>,
}

#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Term {
    #[serde(deserialize_with = "or_default")]
    match_expressions: Vec<Requirement>,
    #[serde(deserialize_with = "or_default")]
    match_fields: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    #[serde(deserialize_with = "or_default")]
    value: String,
    effect: String,
}

#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Toleration {
    #[serde(deserialize_with = "or_default")]
    key: String,
    #[serde(deserialize_with = "or_default")]
    operator: String,
    #[serde(deserialize_with = "or_default")]
    value: String,
    #[serde(deserialize_with = "or_default")]
    effect: String,
}

impl Placement {
    pub fn allows(&self, node: &Node) -> bool {
        let has_affinity = |terms: &Vec<Term>| terms.iter().any(|term| term.matches(node));
        let tolerated = |taint| self.tolerations.iter().any(|t| t.covers(taint));
        selects(&self.node_selector, &node.labels)
            && self.terms.as_ref().is_none_or(has_affinity)
            && node
                .taints
                .iter()
                .filter(|taint| taint.repels())
                .all(tolerated)
    }
}

/// Whether `labels` holds every pair of `selector`.
pub fn selects(selector: &Labels, labels: &Labels) -> bool {
    selector
        .iter()
        .all(|(key, value)| labels.get(key) == Some(value))
}

impl Term {
    fn matches(&self, node: &Node) -> bool {
        let by_name = |r: &Requirement| r.key == "metadata.name" && r.accepts(Some(&node.name));
        let empty = self.match_expressions.is_empty() && self.match_fields.is_empty();
        !empty
            && self
                .match_expressions
                .iter()
                .all(|r| r.matches(&node.labels))
            && self.match_fields.iter().all(by_name)
    }
}

impl Taint {
    fn repels(&self) -> bool {
        let is = |effect| self.effect.eq_ignore_ascii_case(effect);
        (is("NoSchedule") || is("NoExecute")) && self.key != CORDON_TAINT
    }
}

impl Toleration {
    fn covers(&self, taint: &Taint) -> bool {
        (self.effect.is_empty() || self.effect.eq_ignore_ascii_case(&taint.effect))
            && (self.key.is_empty() || self.key == taint.key)
            && (self.operator.eq_ignore_ascii_case("Exists") || self.value == taint.value)
    }
}
