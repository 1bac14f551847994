//! The good objects of a file whose syntax is sound, but which holds a bad value.

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::document::Text;
use crate::source::wire::Manifest;

pub fn salvage(text: &Text) -> Vec<Manifest> {
    let documents = text.parse::<Salvaged>().unwrap_or_default();
    documents.into_iter().flat_map(|good| good.0).collect()
}

struct Salvaged(Vec<Manifest>);

impl<'de> Deserialize<'de> for Salvaged {
    /// A reader cannot go on after a fault, so each object is read from a copy. That is text,
    /// since a tree of values takes many times the memory.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct List<'a> {
            #[serde(borrow)]
            items: Vec<&'a RawValue>,
        }

        let mut json = Vec::new();
        serde_transcode::transcode(deserializer, &mut serde_json::Serializer::new(&mut json))
            .map_err(serde::de::Error::custom)?;
        let read = |json: &[u8]| serde_json::from_slice(json).ok();
        Ok(Self(match serde_json::from_slice::<List>(&json) {
            Ok(List { items }) => (items.iter())
                .filter_map(|item| read(item.get().as_bytes()))
                .collect(),
            Err(_) => Vec::from_iter(read(&json)),
        }))
    }
}
