//! An OCI image of one layer, as a tar file that containerd, Podman, skopeo and Docker read.

use anyhow::Result;
use serde_json::{Value, json};

use super::archive::{Archive, gzip, sha256};

const BIN: &str = "usr/local/bin";

pub struct Image<'a> {
    /// With its tag.
    pub name: &'a str,
    /// As Rust names it.
    pub architecture: &'a str,
    /// A static binary.
    pub program: &'a [u8],
    /// Its name, and then other names for it.
    pub commands: &'a [&'a str],
    /// What it gets when the container gives it no arguments.
    pub arguments: &'a [&'a str],
}

impl Image<'_> {
    pub fn build(&self) -> Result<Vec<u8>> {
        let layer = self.layer()?;
        let platform = json!({"os": "linux", "architecture": match self.architecture {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        }});
        let mut config = json!({
            "config": {"Entrypoint": [self.commands[0]], "Cmd": self.arguments, "Env": [format!("PATH=/{BIN}")]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
        });
        proxy_lab::merge(&mut config, &platform);

        let mut layout = Archive::new();
        let (layer, layer_path) = add_blob(&mut layout, "layer.v1.tar+gzip", &gzip(&layer)?)?;
        let (config, config_path) =
            add_blob(&mut layout, "config.v1+json", config.to_string().as_bytes())?;
        let kind = "manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type(kind), "config": config, "layers": [layer]});
        let (mut manifest, _) = add_blob(&mut layout, kind, manifest.to_string().as_bytes())?;
        manifest["platform"] = platform;
        manifest["annotations"] = json!({"io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": self.name});
        let indexes = [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            (
                "index.json",
                json!({"schemaVersion": 2, "manifests": [manifest]}),
            ),
            // Docker's own index.
            (
                "manifest.json",
                json!([{"Config": config_path, "RepoTags": [self.name], "Layers": [layer_path]}]),
            ),
        ];
        for (path, index) in indexes {
            layout.file(path, index.to_string().as_bytes())?;
        }
        layout.finish()
    }

    fn layer(&self) -> Result<Vec<u8>> {
        let mut layer = Archive::new();
        for directory in ["usr", "usr/local", BIN] {
            layer.directory(directory)?;
        }
        layer.program(&format!("{BIN}/{}", self.commands[0]), self.program)?;
        for alias in &self.commands[1..] {
            layer.link(&format!("{BIN}/{alias}"), self.commands[0])?;
        }
        layer.finish()
    }
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

/// Returns the blob's descriptor and its path.
fn add_blob(layout: &mut Archive, kind: &str, content: &[u8]) -> Result<(Value, String)> {
    let digest = sha256(content);
    let path = format!("blobs/sha256/{digest}");
    layout.file(&path, content)?;
    Ok((
        json!({"mediaType": media_type(kind), "digest": format!("sha256:{digest}"), "size": content.len()}),
        path,
    ))
}
