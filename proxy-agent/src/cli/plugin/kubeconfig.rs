//! Finding and reading kubeconfigs as kubectl does.
//!
//! kube's loader fails on a file in `KUBECONFIG` that is not there, on an empty string, and on any context
//! that has no cluster.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;

use crate::document;

const MAX_MIB: u64 = 16;
const FILES: [&str; 5] = [
    "/certificate-authority",
    "/client-certificate",
    "/client-key",
    "/tokenFile",
    COMMAND,
];
const COMMAND: &str = "/exec/command";

pub async fn load(given: Option<PathBuf>, context: Option<String>) -> Result<Config> {
    let paths = given.map_or_else(usual_paths, |path| vec![path]);
    if paths.is_empty() {
        return Config::incluster()
            .ok()
            .context("none is found: set KUBECONFIG, or give --kubeconfig");
    }
    let mut merged = Kubeconfig::default();
    for path in paths {
        for document in document::read(&path, MAX_MIB)? {
            let one = serde_json::from_value(mend(document, &path));
            merged = merged.merge(one.with_context(|| path.display().to_string())?)?;
        }
    }
    let options = KubeConfigOptions {
        context,
        ..Default::default()
    };
    Ok(Config::from_custom_kubeconfig(merged, &options).await?)
}

fn usual_paths() -> Vec<PathBuf> {
    let mut paths = match env::var_os("KUBECONFIG").filter(|it| !it.is_empty()) {
        Some(list) => Vec::from_iter(env::split_paths(&list)),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    };
    paths.retain(|it| it.exists());
    paths
}

/// Leaves out what is empty, and has the names of files start at `path`.
fn mend(mut document: Value, path: &Path) -> Value {
    let drop_empty = |value: &mut Value| {
        if let Some(fields) = value.as_object_mut() {
            fields.retain(|_, it| !it.is_null() && *it != "");
        }
    };
    drop_empty(&mut document);
    for kind in ["cluster", "user", "context"] {
        let list = document
            .get_mut(format!("{kind}s"))
            .and_then(Value::as_array_mut);
        for entry in list.into_iter().flatten().filter_map(|it| it.get_mut(kind)) {
            drop_empty(entry);
            if let Some(fields) = entry.as_object_mut().filter(|_| kind == "context") {
                fields.entry("cluster").or_insert("".into());
            }
            for place in FILES {
                // A bare command is looked up in PATH.
                if let Some(Value::String(file)) = entry.pointer_mut(place)
                    && (place != COMMAND || file.contains('/'))
                {
                    *file = path.with_file_name(&*file).display().to_string();
                }
            }
        }
    }
    document
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_kubectl_takes_is_taken() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "
current-context: ''
contexts: [{name: half, context: {namespace: a}}, {name: c, context: {cluster: k, user: u, namespace: ''}}]
clusters: [{name: k, cluster: {server: 'https://api', tls-server-name: '', certificate-authority: ''}}]
users: [{name: u, user: {tokenFile: t, client-key: null}}]";
        std::fs::write(&file, text).unwrap();
        let config = load(Some(file.path().into()), Some("c".into()))
            .await
            .unwrap();
        assert_eq!(
            (config.tls_server_name, &*config.default_namespace),
            (None, "default")
        );
        assert_eq!(
            PathBuf::from(config.auth_info.token_file.unwrap()),
            file.path().with_file_name("t")
        );
    }
}
