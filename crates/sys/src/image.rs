//! Image archives, made and read with no registry and no daemon.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kubestead_spec::Digest;
use kubestead_spec::lock::Arch;
use serde_json::{Value, json};

fn pack(files: &[(&str, &[u8])]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, path.trim_start_matches('/'), *content)?;
    }
    archive.into_inner()
}

/// An archive as `docker save` writes one. `config` is the image's `Entrypoint`, `User`, `Env` and so on.
/// The same input gives the same bytes.
pub fn archive(name: &str, files: &[(&str, &[u8])], config: &Value) -> io::Result<Vec<u8>> {
    let layer = pack(files)?;
    let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{}", Digest::of(&layer))]});
    let config = json!({"architecture": Arch::OURS, "os": "linux", "config": config, "rootfs": rootfs}).to_string();
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]).to_string();
    pack(&[("manifest.json", manifest.as_bytes()), ("config.json", config.as_bytes()), ("layer.tar", &layer)])
}

/// A name as the runtime stores it: `nginx:1` is `docker.io/library/nginx:1`.
fn full_name(name: &str) -> String {
    match name.split_once('/') {
        Some((host, _)) if host == "localhost" || host.contains(['.', ':']) => name.to_owned(),
        Some(_) => format!("docker.io/{name}"),
        None => format!("docker.io/library/{name}"),
    }
}

/// The names that importing an archive gives. It is an error if there are none.
pub fn names(path: &Path) -> Result<Vec<String>> {
    let (mut docker, mut oci) = (Value::Null, Value::Null);
    let mut read = || -> Result<()> {
        for entry in tar::Archive::new(File::open(path)?).entries_with_seek()? {
            let entry = entry?;
            match entry.path()?.to_string_lossy().trim_start_matches("./") {
                "manifest.json" => docker = serde_json::from_reader(io::BufReader::new(entry))?,
                "index.json" => oci = serde_json::from_reader(io::BufReader::new(entry))?,
                _ => {}
            }
        }
        Ok(())
    };
    read().ok().context("it is not an image archive")?;
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let annotated = |manifest: &Value| {
        let [name, reference] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"]
            .map(|key| manifest["annotations"][key].as_str());
        name.or(reference.filter(|reference| reference.contains('/'))).map(str::to_owned)
    };
    let names: Vec<String> = match oci.is_null() {
        true => items(&docker)
            .iter()
            .flat_map(|image| items(&image["RepoTags"]))
            .filter_map(|tag| tag.as_str().map(full_name))
            .collect(),
        false => items(&oci["manifests"]).iter().filter_map(annotated).collect(),
    };
    ensure!(!names.is_empty(), "it names no image");
    Ok(names)
}

/// The names in what `ctr images import --local` has printed.
pub fn imported(said: &str) -> Vec<String> {
    said.lines().filter_map(|line| Some(line.trim().strip_prefix("unpacking ")?.split(' ').next()?.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_the_runtime_stores_them() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let names_in = |bytes: Vec<u8>| {
            std::fs::write(&file, bytes).unwrap();
            names(file.path()).map_err(|error| error.to_string())
        };
        for (given, stored) in
            [("web:1", "docker.io/library/web:1"), ("me/web:1", "docker.io/me/web:1"), ("r:5000/web:1", "r:5000/web:1")]
        {
            assert_eq!(names_in(archive(given, &[], &json!({})).unwrap()).unwrap(), [stored]);
        }
        let index = |name: &str| {
            json!({"manifests": [{"annotations": {"org.opencontainers.image.ref.name": name}}]}).to_string()
        };
        let layout = |name: &str| pack(&[("index.json", index(name).as_bytes())]).unwrap();
        assert_eq!(names_in(layout("r.example/web:1")).unwrap(), ["r.example/web:1"]);
        assert_eq!(names_in(layout("latest")).unwrap_err(), "it names no image");
        assert_eq!(names_in(b"text".repeat(200)).unwrap_err(), "it is not an image archive");
    }
}
