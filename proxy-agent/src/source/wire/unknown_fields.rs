//! The fields of a manifest that Kubernetes does not have, each with its line.

use std::{array, fmt};

use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::manifest::is_foreign;
use super::schema::{KINDS, SCHEMAS, Schema};
use crate::document::{Fault, Text};

/// Longer than any real field's name.
const KEY_BYTES: usize = 80;
/// For each kind that an object may turn out to have.
const MAX_PER_OBJECT: usize = 128;
/// In letters that are added, dropped, changed or swapped.
const NEAR: usize = 2;

/// A message for each of the first `limit`.
pub fn unknown_fields(text: &Text, limit: usize) -> Result<Vec<String>, Fault> {
    let documents = text.parse::<Document>()?.into_iter();
    let mut found: Vec<_> = documents.flat_map(|found| found.0).take(limit).collect();
    found.sort_by_key(|unknown| unknown.key.address);
    let (text, mut line, mut counted) = (text.as_str(), 1, 0);
    let describe = |unknown: Unknown| {
        let offset = unknown.key.address.wrapping_sub(text.as_ptr().addr());
        let place = text.get(counted..offset).map_or(String::new(), |between| {
            (line, counted) = (line + between.matches('\n').count(), offset);
            format!(" at line {line}")
        });
        unknown.describe(&place)
    };
    Ok(found.into_iter().map(describe).collect())
}

struct Unknown {
    key: Key,
    within: &'static Schema,
}

impl Unknown {
    fn describe(&self, place: &str) -> String {
        let path = [&self.within.path[..], &[&self.key.name]]
            .concat()
            .join(".");
        let written = self.key.name.to_lowercase();
        let distance = |name: &&str| strsim::osa_distance(&name.to_lowercase(), &written);
        let nearest = self.within.fields.keys().copied().min_by_key(distance);
        let advice = nearest.filter(|name| distance(name) <= NEAR);
        let advice = advice.map_or(String::new(), |name| format!("; did you mean {name}?"));
        format!("ignoring the unknown field {path:?}{place}{advice}")
    }
}

struct Document(Vec<Unknown>);

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut found = Vec::new();
        Walk::Objects("", &mut found).deserialize(deserializer)?;
        Ok(Self(found))
    }
}

/// An object's kind may come last, so its fields are held against the schema of every kind.
type PerKind<T> = [T; KINDS];

/// Takes a value of any type: a wrong one is for the reader of manifests to report.
enum Walk<'a> {
    /// An object or a list's items, with the kind that the list implies.
    Objects(&'a str, &'a mut Vec<Unknown>),
    Fields(
        PerKind<Option<&'static Schema>>,
        &'a mut PerKind<Vec<Unknown>>,
    ),
}

impl Walk<'_> {
    fn item(&mut self) -> Walk<'_> {
        match self {
            Self::Objects(kind, found) => Walk::Objects(kind, found),
            Self::Fields(schemas, found) => Walk::Fields(*schemas, found),
        }
    }
}

fn object<'de, A: MapAccess<'de>>(implied: &str, mut map: A) -> Result<Vec<Unknown>, A::Error> {
    let (mut kind, mut api_version) = (Value::from(implied), Value::Null);
    let (mut own, mut of_items) = (PerKind::default(), Vec::new());
    let schemas = SCHEMAS.each_ref().map(|(_, schema)| Some(schema));
    while let Some(key) = map.next_key::<Key>()? {
        let inner = key.look_up(schemas, &mut own);
        match &*key.name {
            "kind" => kind = map.next_value()?,
            "apiVersion" => api_version = map.next_value()?,
            "items" => {
                let implied = kind.as_str().and_then(|kind| kind.strip_suffix("List"));
                map.next_value_seed(Walk::Objects(implied.unwrap_or_default(), &mut of_items))?;
            }
            _ => map.next_value_seed(Walk::Fields(inner, &mut own))?,
        }
    }
    let kind = match kind.as_str().unwrap_or_default() {
        _ if api_version.as_str().is_some_and(is_foreign) => return Ok(vec![]),
        list if list.ends_with("List") => "List",
        kind => {
            of_items.clear();
            kind
        }
    };
    let own = SCHEMAS
        .iter()
        .zip(own)
        .filter(|((name, _), _)| *name == kind);
    Ok(own.flat_map(|(_, found)| found).chain(of_items).collect())
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        match self {
            Self::Fields(schemas, _) if schemas.iter().all(Option::is_none) => {
                IgnoredAny::deserialize(deserializer).map(drop)
            }
            _ => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        match self {
            Self::Objects(implied, found) => found.extend(object(implied, map)?),
            Self::Fields(schemas, found) => {
                while let Some(key) = map.next_key::<Key>()? {
                    map.next_value_seed(Walk::Fields(key.look_up(schemas, found), found))?;
                }
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(self.item())?.is_some() {}
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }
}

#[derive(Clone)]
struct Key {
    name: Box<str>,
    /// Where the text holds it, which gives its line in YAML and JSON alike. 0 if it has escapes.
    address: usize,
}

impl Key {
    /// The schemas of its value. It is added to `found` for each kind that lacks it.
    fn look_up(
        &self,
        schemas: PerKind<Option<&'static Schema>>,
        found: &mut PerKind<Vec<Unknown>>,
    ) -> PerKind<Option<&'static Schema>> {
        array::from_fn(|kind| {
            let within = schemas[kind]?;
            let inner = within.fields.get(&*self.name);
            if inner.is_none() && found[kind].len() < MAX_PER_OBJECT {
                let key = self.clone();
                found[kind].push(Unknown { key, within });
            }
            inner.filter(|schema| !schema.fields.is_empty())
        })
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(KeyVisitor)
    }
}

struct KeyVisitor;

impl<'de> Visitor<'de> for KeyVisitor {
    type Value = Key;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a field's name")
    }

    fn visit_str<E: Error>(self, name: &str) -> Result<Key, E> {
        let name = name[..name.floor_char_boundary(KEY_BYTES)].into();
        Ok(Key { name, address: 0 })
    }

    fn visit_borrowed_str<E: Error>(self, name: &'de str) -> Result<Key, E> {
        let address = name.as_ptr().addr();
        self.visit_str(name).map(|key| Key { address, ..key })
    }
}
