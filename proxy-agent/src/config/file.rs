//! A `KubeProxyConfiguration`, read into settings.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::note::Note;
use super::setting::{Kind, Setting};
use super::table;
use crate::document;

/// A ConfigMap holds no more.
pub const MAX_MIB: u64 = 1;
pub const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
pub const KIND: &str = "KubeProxyConfiguration";
/// The fields that the `nftables` section has too, and that `mode` chooses between.
const PER_MODE: [(&str, &str); 4] = [
    ("iptables.masqueradeAll", "nftables.masqueradeAll"),
    ("iptables.masqueradeBit", "nftables.masqueradeBit"),
    ("iptables.minSyncPeriod", "nftables.minSyncPeriod"),
    ("iptables.syncPeriod", "nftables.syncPeriod"),
];

/// A field that is neither null nor empty.
pub struct Field {
    pub setting: &'static Setting,
    /// As the file spells it.
    pub path: String,
    pub text: String,
}

pub fn read(path: &Path, notes: &mut Vec<Note>) -> Result<Vec<Field>> {
    let documents = document::read(path, MAX_MIB)?;
    fields(documents, notes).with_context(|| path.display().to_string())
}

fn fields(documents: Vec<Value>, notes: &mut Vec<Note>) -> Result<Vec<Field>> {
    let mut root = choose(documents)?;
    root.remove("kind");
    let version = root.remove("apiVersion").unwrap_or_default();
    ensure!(
        is_text(&version, API_VERSION),
        "apiVersion: {version} must be {API_VERSION}"
    );

    let nftables = root
        .get("mode")
        .is_some_and(|mode| is_text(mode, "nftables"));
    let mut reader = Reader {
        nftables,
        fields: Vec::new(),
        notes,
    };
    reader.section("", root)?;
    Ok(reader.fields)
}

fn is_text(value: &Value, text: &str) -> bool {
    (value.as_str()).is_some_and(|value| value.trim().eq_ignore_ascii_case(text))
}

/// kubeadm's own file holds this document among others.
fn choose(documents: Vec<Value>) -> Result<Map<String, Value>> {
    let (mut ours, others): (Vec<_>, Vec<_>) = documents
        .into_iter()
        .partition(|document| is_text(&document["kind"], KIND));
    match (ours.pop(), others.first()) {
        (Some(Value::Object(root)), _) if ours.is_empty() => Ok(root),
        (Some(_), _) => bail!("the file holds more than one {KIND}"),
        (None, Some(other)) => bail!("kind: {} must be {KIND}", other["kind"]),
        (None, None) => bail!("the file is empty; it must hold a {KIND}"),
    }
}

struct Reader<'a> {
    nftables: bool,
    fields: Vec<Field>,
    notes: &'a mut Vec<Note>,
}

impl Reader<'_> {
    fn section(&mut self, prefix: &str, section: Map<String, Value>) -> Result<()> {
        for (key, value) in section {
            let path = format!("{prefix}{key}");
            if let Some(setting) = setting_at(&path) {
                self.field(setting, path, value)?;
            } else if is_section(&path) {
                match value {
                    Value::Object(inner) => self.section(&format!("{path}."), inner)?,
                    empty if empty.is_null() || is_text(&empty, "") => {}
                    other => bail!("{path}: {other} must be a section with fields"),
                }
            } else {
                let mut known = table::all().map(|setting| setting.field);
                let similar = known.find(|field| field.eq_ignore_ascii_case(&path));
                self.notes.push(Note::UnknownField { path, similar });
            }
        }
        Ok(())
    }

    fn field(&mut self, setting: &'static Setting, path: String, value: Value) -> Result<()> {
        let text = match (value, setting.kind) {
            (Value::Array(items), Kind::List(_)) => {
                items.into_iter().map(text).collect::<Vec<_>>().join(",")
            }
            (Value::Object(gates), _) if setting.field == "featureGates" => gates
                .into_iter()
                .map(|(name, on)| format!("{name}={}", text(on)))
                .collect::<Vec<_>>()
                .join(","),
            (value @ (Value::Array(_) | Value::Object(_)), _) => {
                bail!("{path}: {value} must be a single value")
            }
            (value, _) => text(value),
        };
        if text.is_empty() {
            return Ok(());
        }
        if let Err(allowed) = setting.kind.check(&text) {
            bail!("{path}: {text:?} {allowed}");
        }
        if setting.has_meaning() && path == path_of(setting, self.nftables) {
            self.fields.push(Field {
                setting,
                path,
                text,
            });
        } else if !setting.is_neutral(&text) {
            self.notes.push(if setting.has_meaning() {
                Note::OtherMode(path)
            } else {
                Note::NoMeaning(path)
            });
        }
        Ok(())
    }
}

fn text(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.trim().to_owned(),
        // Tools that pass numbers through floating point write 131072.0.
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}

/// Where the file holds `setting`, given its mode.
pub fn path_of(setting: &Setting, nftables: bool) -> &'static str {
    let twin = PER_MODE
        .iter()
        .find(|(field, _)| nftables && *field == setting.field);
    twin.map_or(setting.field, |(_, twin)| twin)
}

fn setting_at(path: &str) -> Option<&'static Setting> {
    let mut in_file = table::all().filter(|setting| !setting.field.is_empty());
    in_file.find(|setting| setting.field == path || path_of(setting, true) == path)
}

fn is_section(path: &str) -> bool {
    let below = |setting: &Setting| {
        setting
            .field
            .strip_prefix(path)
            .is_some_and(|rest| rest.starts_with('.'))
    };
    path == "nftables" || table::all().any(below)
}
