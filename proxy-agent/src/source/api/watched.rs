//! Decoding straight into our own small structs, one object at a time.

use k8s_openapi::api::{core, discovery};
use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::source::wire::{self, Convert};

/// Ties one of our structs to the API's type, which knows its URL.
pub trait Kind: Convert + DeserializeOwned + Send + Sync + 'static {
    type Api: Resource<DynamicType = ()>;
}

impl Kind for wire::Service {
    type Api = core::v1::Service;
}

impl Kind for wire::Slice {
    type Api = discovery::v1::EndpointSlice;
}

impl Kind for wire::Node {
    type Api = core::v1::Node;
}

impl Kind for wire::AnyNode {
    type Api = core::v1::Node;
}

impl Kind for wire::Pod {
    type Api = core::v1::Pod;
}

/// An object that always decodes, so that a bad one does not fail the list that it is in.
pub struct Watched<K> {
    /// Only what identifies the object and its version.
    pub identity: ObjectMeta,
    object: Result<K, String>,
}

impl<K: Kind> Watched<K> {
    pub fn convert(self, node_name: &str) -> Result<Option<K::Model>, String> {
        self.object?.convert(node_name)
    }
}

impl<'de, K: Kind> Deserialize<'de> for Watched<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Header {
            metadata: ObjectMeta,
        }

        let text = Box::<RawValue>::deserialize(deserializer)?;
        Ok(match serde_json::from_str::<K>(text.get()) {
            Ok(object) => Self {
                identity: identity(object.metadata()),
                object: Ok(object),
            },
            Err(cause) => Self {
                identity: serde_json::from_str::<Header>(text.get())
                    .map_err(D::Error::custom)?
                    .metadata,
                object: Err(cause.to_string()),
            },
        })
    }
}

fn identity(metadata: &wire::Metadata) -> ObjectMeta {
    ObjectMeta {
        name: metadata.name.clone(),
        namespace: metadata.namespace.clone(),
        uid: metadata.uid.clone(),
        resource_version: metadata.resource_version.clone(),
        ..ObjectMeta::default()
    }
}
