//! An OCI image index, as a tar file that containerd, Podman, skopeo and Docker read.

use anyhow::Result;
use serde_json::{Value, json};

use super::archive::{Archive, gzip, sha256};
use crate::architecture::Architecture;

const BIN: &str = "usr/local/bin";

pub struct Image<'a> {
    /// With its tag.
    pub name: &'a str,
    /// A static binary for each architecture, which is all that its image holds.
    pub programs: &'a [(Architecture, Vec<u8>)],
    /// The program's name, and then other names for it.
    pub commands: &'a [&'a str],
}

impl Image<'_> {
    pub fn build(&self) -> Result<Vec<u8>> {
        let mut layout = Archive::new();
        let mut manifests = Vec::new();
        for (architecture, program) in self.programs {
            manifests.push(self.add_manifest(&mut layout, *architecture, program)?);
        }
        // `index.json` only lists what the file holds. The name must be that of one blob.
        let mut index = add_document(
            &mut layout,
            "index.v1+json",
            json!({"manifests": manifests}),
        )?;
        index["annotations"] = json!({"io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": self.name});
        for (path, content) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            (
                "index.json",
                json!({"schemaVersion": 2, "manifests": [index]}),
            ),
        ] {
            layout.file(path, content.to_string().as_bytes())?;
        }
        layout.finish()
    }

    fn add_manifest(
        &self,
        layout: &mut Archive,
        architecture: Architecture,
        program: &[u8],
    ) -> Result<Value> {
        let layer = self.layer(program)?;
        let platform = json!({"os": "linux", "architecture": architecture.debian()});
        let mut config = json!({
            "config": {"Entrypoint": [self.commands[0]], "Env": [format!("PATH=/{BIN}")]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
        });
        proxy_lab::merge(&mut config, &platform);

        let layer = add_blob(layout, "layer.v1.tar+gzip", &gzip(&layer)?)?;
        let config = add_blob(layout, "config.v1+json", config.to_string().as_bytes())?;
        // Docker's own index, which has no place for a second architecture.
        if self.programs.len() == 1 {
            let index = json!([{"Config": path(&config), "RepoTags": [self.name], "Layers": [path(&layer)]}]);
            layout.file("manifest.json", index.to_string().as_bytes())?;
        }
        let manifest = json!({"config": config, "layers": [layer]});
        let mut manifest = add_document(layout, "manifest.v1+json", manifest)?;
        manifest["platform"] = platform;
        Ok(manifest)
    }

    fn layer(&self, program: &[u8]) -> Result<Vec<u8>> {
        let mut layer = Archive::new();
        for directory in ["usr", "usr/local", BIN] {
            layer.directory(directory)?;
        }
        layer.program(&format!("{BIN}/{}", self.commands[0]), program)?;
        for alias in &self.commands[1..] {
            layer.link(&format!("{BIN}/{alias}"), self.commands[0])?;
        }
        layer.finish()
    }
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

/// Adds a manifest or an index, which state their own type.
fn add_document(layout: &mut Archive, kind: &str, mut document: Value) -> Result<Value> {
    document["schemaVersion"] = 2.into();
    document["mediaType"] = media_type(kind).into();
    add_blob(layout, kind, document.to_string().as_bytes())
}

/// Returns the blob's descriptor.
fn add_blob(layout: &mut Archive, kind: &str, content: &[u8]) -> Result<Value> {
    let digest = format!("sha256:{}", sha256(content));
    let descriptor =
        json!({"mediaType": media_type(kind), "digest": digest, "size": content.len()});
    layout.file(&path(&descriptor), content)?;
    Ok(descriptor)
}

fn path(descriptor: &Value) -> String {
    let digest = descriptor["digest"].as_str().unwrap_or_default();
    format!("blobs/{}", digest.replace(':', "/"))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::io::Read;

    use flate2::read::GzDecoder;

    use super::*;

    fn files(archive: impl Read) -> Result<HashMap<String, Vec<u8>>> {
        let mut files = HashMap::new();
        for entry in tar::Archive::new(archive).entries()? {
            let (mut entry, mut content) = (entry?, Vec::new());
            entry.read_to_end(&mut content)?;
            files.insert(entry.path()?.display().to_string(), content);
        }
        Ok(files)
    }

    #[test]
    fn one_name_leads_to_each_architectures_program() -> Result<()> {
        let image = Image {
            name: "localhost/tool:1",
            programs: &[
                (Architecture::X86_64, b"amd64".into()),
                (Architecture::Aarch64, b"arm64".into()),
            ],
            commands: &["tool"],
        };
        let layout = files(&image.build()?[..])?;
        let follow = |descriptor| serde_json::from_slice::<Value>(&layout[&path(descriptor)]);

        let names: Value = serde_json::from_slice(&layout["index.json"])?;
        assert_eq!(names["manifests"].as_array().map(Vec::len), Some(1));
        let index = follow(&names["manifests"][0])?;
        for (place, architecture) in ["amd64", "arm64"].into_iter().enumerate() {
            let descriptor = &index["manifests"][place];
            assert_eq!(descriptor["platform"]["architecture"], architecture);
            let layer = &layout[&path(&follow(descriptor)?["layers"][0])];
            let layer = files(GzDecoder::new(&layer[..]))?;
            assert_eq!(layer["usr/local/bin/tool"], architecture.as_bytes());
        }
        Ok(())
    }
}
