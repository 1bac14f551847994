//! Where the cluster's objects are kept.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::ApiServer;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    /// A directory for `--from-files`, which is ready at once. kube-proxy cannot read it.
    #[default]
    Files,
    Api,
}

pub(crate) enum Store {
    Files(PathBuf),
    Api(Box<ApiServer>),
}

impl Store {
    /// The flag that points a proxy here.
    pub fn flag(&self) -> OsString {
        let (name, path) = match self {
            Self::Files(directory) => ("--from-files=", directory.clone()),
            Self::Api(api) => ("--kubeconfig=", api.kubeconfig()),
        };
        [name.into(), path.into_os_string()].into_iter().collect()
    }

    pub fn apply(&self, object: &Value) -> Result<()> {
        match self {
            Self::Files(directory) => replace(directory, &file_name(object)?, object),
            Self::Api(api) => api.apply(&collection(object)?, name(object)?, object),
        }
    }

    pub fn delete(&self, object: &Value) -> Result<()> {
        match self {
            // An agent lets a removed file linger in case an editor is saving it, which would
            // reorder changes.
            Self::Files(directory) => replace(
                directory,
                &file_name(object)?,
                &json!({"apiVersion": "v1", "kind": "List", "items": []}),
            ),
            Self::Api(api) => api
                .request(
                    "DELETE",
                    &format!("{}/{}", collection(object)?, name(object)?),
                    &Value::Null,
                )
                .map(drop),
        }
    }
}

/// Lays `patch` over `object` as a JSON merge patch does: `null` removes a field.
pub fn merge(object: &mut Value, patch: &Value) {
    let Some(changes) = patch.as_object() else {
        return object.clone_from(patch);
    };
    for (name, change) in changes {
        match (change, object.as_object_mut()) {
            (Value::Null, Some(fields)) => drop(fields.remove(name)),
            (Value::Null, None) => {}
            _ => merge(&mut object[name], change),
        }
    }
}

/// Writes the file elsewhere and moves it in, so that no agent reads half of it.
fn replace(directory: &Path, name: &str, content: &Value) -> Result<()> {
    let draft = directory.with_file_name(name);
    fs::write(&draft, content.to_string())?;
    Ok(fs::rename(draft, directory.join(name))?)
}

fn text<'a>(object: &'a Value, pointer: &str) -> Result<&'a str> {
    object
        .pointer(pointer)
        .and_then(Value::as_str)
        .with_context(|| format!("no {pointer} in {object}"))
}

fn name(object: &Value) -> Result<&str> {
    text(object, "/metadata/name")
}

fn file_name(object: &Value) -> Result<String> {
    let namespace = text(object, "/metadata/namespace").unwrap_or("cluster");
    Ok(format!(
        "{}.{namespace}.{}.json",
        text(object, "/kind")?,
        name(object)?
    ))
}

fn collection(object: &Value) -> Result<String> {
    let version = text(object, "/apiVersion")?;
    let root = if version == "v1" { "api" } else { "apis" };
    let scope = text(object, "/metadata/namespace").map_or(String::new(), |namespace| {
        format!("/namespaces/{namespace}")
    });
    let kind = text(object, "/kind")?.to_lowercase();
    Ok(format!("/{root}/{version}{scope}/{kind}s"))
}
