//! The one reader of YAML and JSON that people write: `--config`, `--kubeconfig` and `--from-files`.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, Read};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::de::{self, DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::budget::BudgetBreach;

pub const MAX_DEPTH: usize = 64;
/// The YAML nodes that a file's aliases may stand for, in all.
pub const MAX_ALIASED_NODES: usize = 250_000;

#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Unreadable(#[from] io::Error),
    #[error("the file is larger than the limit of {0} MiB")]
    TooLarge(u64),
    /// The message ends with the line and column.
    #[error("{0}")]
    Invalid(String),
}

/// Reads every document of a file that holds at most `max_mib` MiB. Empty ones are skipped.
pub fn read<T: DeserializeOwned>(path: &Path, max_mib: u64) -> Result<Vec<T>, Error> {
    load(path, max_mib)
        .and_then(|bytes| parse(&bytes))
        .map_err(|fault| Error {
            path: path.to_owned(),
            fault,
        })
}

pub(crate) fn read_text(path: &Path, max_mib: u64) -> Result<String, Error> {
    load(path, max_mib)
        .map(|bytes| decode(&bytes).into_owned())
        .map_err(|fault| Error {
            path: path.to_owned(),
            fault,
        })
}

/// UTF-8 or, after a byte-order mark, UTF-16.
pub(crate) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

fn load(path: &Path, max_mib: u64) -> Result<Vec<u8>, Fault> {
    let max_bytes = max_mib << 20;
    let file = File::open(path)?;
    let mut bytes = Vec::new();
    // A pipe or a device has no length, so the read is bounded too.
    if file.metadata()?.len() > max_bytes
        || file.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes
    {
        return Err(Fault::TooLarge(max_mib));
    }
    Ok(bytes)
}

/// Parses YAML documents or a run of JSON objects, in UTF-8 or, after a byte-order mark, UTF-16.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<Vec<T>, Fault> {
    let text = decode(bytes);
    let mut json_error = None;
    if text.trim_start().starts_with('{') {
        let objects = serde_json::Deserializer::from_str(&text).into_iter();
        match objects.collect() {
            Ok(documents) => return Ok(documents),
            Err(error) => json_error = Some(error),
        }
    }
    serde_saphyr::from_str_multiple_with_options(&text, yaml_options()).map_err(|error| {
        // YAML's flow style also starts with a brace. The parser that got further is the right one.
        let line = error.location().map_or(u64::MAX, |at| at.line());
        Fault::Invalid(match json_error {
            Some(json) if json.line() as u64 > line => json.to_string(),
            _ => describe(&error),
        })
    })
}

/// The file's size bounds whatever grows with it, which leaves only nesting and aliases to limit.
fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        leading_zero_numbers_as_strings: true,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIASED_NODES },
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

fn describe(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error::{AliasError, AliasReplayLimitExceeded, Budget};

    let mut cause = error;
    while let AliasError { error, .. } = cause {
        cause = error;
    }
    let limit = match cause {
        Budget {
            breach: BudgetBreach::Depth { .. },
            ..
        } => format!("nesting is deeper than the limit of {MAX_DEPTH}"),
        Budget { .. } | AliasReplayLimitExceeded { .. } => {
            format!("anchors and aliases expand past the limit of {MAX_ALIASED_NODES} nodes")
        }
        _ => return error.render_with_formatter(&serde_saphyr::UserMessageFormatter),
    };
    match error.location() {
        Some(at) => format!("{limit} at line {}, column {}", at.line(), at.column()),
        None => limit,
    }
}

/// For `deserialize_with`: `null` reads as the default.
pub fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// A number, a boolean or a string, quoted or not, read by its [`FromStr`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scalar<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Scalar<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor(PhantomData))
    }
}

struct ScalarVisitor<T>(PhantomData<T>);

impl<T: FromStr<Err: Display>> Visitor<'_> for ScalarVisitor<T> {
    type Value = Scalar<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a single value")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        let value = text.trim().parse().map(Scalar);
        value.map_err(|cause| E::custom(format_args!("bad value {text:?}: {cause}")))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Self::Value, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Self::Value, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Self::Value, E> {
        self.visit_str(&value.to_string())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[derive(Debug, Deserialize, PartialEq)]
    struct Sample {
        port: Scalar<u16>,
        ready: Scalar<bool>,
        #[serde(default, deserialize_with = "or_default")]
        names: Vec<String>,
    }

    fn fault(text: &str) -> String {
        parse::<Value>(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn every_spelling_reads_the_same() {
        let clean = "port: 80\nready: true\n";
        let utf16 = format!("\u{feff}{clean}");
        let utf16: Vec<u8> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let spellings: [&[u8]; 7] = [
            clean.as_bytes(),
            &utf16,
            b"\xef\xbb\xbf# caf\xe9\r\nport: \"80\"\r\nready: 'true'\r\nnames:\r\n",
            b"---\n# nothing\n---\nport: 80\nready: yes\n---\n",
            b"\xef\xbb\xbf{\r\n\t\"port\": \"80\", \"ready\": true, \"names\": null\r\n}",
            b"{port: 80, ready: true} # flow style",
            b"base: &base {port: 80}\n<<: *base\nready: true",
        ];
        let expected = [Sample {
            port: Scalar(80),
            ready: Scalar(true),
            names: vec![],
        }];
        for bytes in spellings {
            assert_eq!(parse::<Sample>(bytes).unwrap(), expected);
        }
    }

    #[test]
    fn a_fault_names_its_line() {
        assert!(fault("a: 1\nb: 2\n c: 3\n").contains("line 3"));
        assert!(fault("{\"a\": 1}\n{\"b\": 2}\n{\"c\" 3}").contains("line 3"));
        let message = parse::<Sample>(b"ready: true\nport: 70000").unwrap_err();
        let message = message.to_string();
        assert!(
            message.contains("70000") && message.contains("line 2"),
            "{message}"
        );
    }

    #[test]
    fn nesting_and_aliases_are_limited() {
        let nested = format!("a: {}{}", "[".repeat(100), "]".repeat(100));
        assert!(fault(&nested).contains("nesting"), "{}", fault(&nested));
        let mut bomb = "a0: &a0 [x, x]\n".to_owned();
        for level in 1..30 {
            let below = level - 1;
            bomb += &format!("a{level}: &a{level} [*a{below}, *a{below}]\n");
        }
        let message = fault(&bomb);
        assert!(
            message.contains("alias") && message.contains("250000"),
            "{message}"
        );
    }

    #[test]
    fn size_is_limited() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(2 << 20).unwrap();
        let error = read::<Value>(file.path(), 1).unwrap_err();
        assert!(matches!(error.fault, Fault::TooLarge(1)));
    }
}
