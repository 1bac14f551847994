//! Label selectors, in the syntax of `kubectl --selector`.

use std::str::FromStr;

use serde::Deserialize;

use super::Labels;

/// Matches when all its requirements do, so an empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Requirement {
    pub key: String,
    #[serde(deserialize_with = "crate::document::choice")]
    pub operator: Operator,
    #[serde(default, deserialize_with = "crate::document::or_default")]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.matches(labels))
    }
}

impl Requirement {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.accepts(labels.get(&self.key).map(String::as_str))
    }

    /// Whether the key may have this value, or be absent.
    pub fn accepts(&self, value: Option<&str>) -> bool {
        let listed = || self.values.iter().any(|v| Some(v.as_str()) == value);
        let order = || match self.values.as_slice() {
            [bound] => Some(value?.parse::<i64>().ok()?.cmp(&bound.parse().ok()?)),
            _ => None,
        };
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => order().is_some_and(|order| order.is_gt()),
            Operator::Lt => order().is_some_and(|order| order.is_lt()),
        }
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_list = false;
        let requirements = text.split(|character| {
            in_list = character == '(' || (in_list && character != ')');
            character == ',' && !in_list
        });
        requirements
            .map(str::parse)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl FromStr for Requirement {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (key, operator, values) = match text.strip_prefix('!') {
            Some(key) => (key.trim(), Operator::DoesNotExist, vec![]),
            None => {
                let ends_key = |c: char| c.is_whitespace() || "=!<>(".contains(c);
                let (key, rest) = text.split_at(text.find(ends_key).unwrap_or(text.len()));
                let (operator, values) = comparison(rest.trim())
                    .ok_or_else(|| format!("{text:?} is not a requirement"))?;
                (key, operator, values)
            }
        };
        if !is_key(key) {
            return Err(format!("{key:?} is not a label's key"));
        }
        if let Some(value) = values.iter().find(|v| !v.is_empty() && !is_name(v)) {
            return Err(format!("{value:?} is not a label's value"));
        }
        Ok(Self {
            key: key.to_owned(),
            operator,
            values: values.into_iter().map(str::to_owned).collect(),
        })
    }
}

/// Reads what follows a key.
fn comparison(text: &str) -> Option<(Operator, Vec<&str>)> {
    use Operator::{Exists, Gt, In, Lt, NotIn};

    if text.is_empty() {
        return Some((Exists, vec![]));
    }
    let signs = [("==", In), ("=", In), ("!=", NotIn), (">", Gt), ("<", Lt)];
    for (sign, operator) in signs {
        if let Some(value) = text.strip_prefix(sign).map(str::trim) {
            let fits = !matches!(operator, Gt | Lt) || value.parse::<i64>().is_ok();
            return fits.then(|| (operator, vec![value]));
        }
    }
    let (word, list) = text.strip_suffix(')')?.split_once('(')?;
    let operator = match word.trim() {
        "in" => In,
        "notin" => NotIn,
        _ => return None,
    };
    Some((operator, list.split(',').map(str::trim).collect()))
}

fn is_key(text: &str) -> bool {
    let is_part =
        |part: &str| is_name(part) && !part.contains(|c: char| c == '_' || c.is_uppercase());
    match text.split_once('/') {
        Some((domain, name)) => {
            domain.len() <= 253 && domain.split('.').all(is_part) && is_name(name)
        }
        None => is_name(text),
    }
}

fn is_name(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_works() {
        let labels = [
            ("example.com/zone", "a"),
            ("cores", "8"),
            ("edge", ""),
            ("in", "in"),
        ];
        let labels = labels.map(|(k, v)| (k.to_owned(), v.to_owned())).into();
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        for text in [
            " ",
            "example.com/zone=a",
            "example.com/zone == a , edge",
            "example.com/zone in(b, a),! batch,cores notin (1,2)",
            "batch!=yes,batch notin (yes)",
            "cores>7,cores < 9",
            "edge=,edge in ()",
            "in in (in)",
        ] {
            assert!(matches(text), "{text}");
        }
        for text in [
            "batch",
            "!edge",
            "edge!=",
            "cores>8",
            "edge<1",
            "batch in (a,)",
            "edge,cores=9",
        ] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn bad_syntax_is_refused() {
        for text in [
            "a,",
            ",a",
            "a in (b",
            "a in b",
            "a b",
            "=b",
            "!a=b",
            "a=b=c",
            "a>x",
            "a in ((b))",
            "a/b/c",
            "a=b c",
            "A.com/b",
            "a: b",
            "é",
        ] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
