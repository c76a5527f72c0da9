//! Image archives, made and read with no registry and no daemon.

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kubestead_spec::Digest;
use kubestead_spec::lock::{Arch, Artifact};
use serde_json::{Value, json};

fn append(archive: &mut tar::Builder<impl io::Write>, path: &str, size: u64, content: impl io::Read) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, path.trim_start_matches('/'), content)
}

fn pack(files: &[(&str, &[u8])]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    files.iter().try_for_each(|(path, content)| append(&mut archive, path, content.len() as u64, *content))?;
    archive.into_inner()
}

fn wrap<W: io::Write>(name: &str, config: &Value, (layer, content): (Artifact, impl io::Read), to: W) -> io::Result<W> {
    let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{}", layer.sha256)]});
    let config = json!({"architecture": Arch::OURS, "os": "linux", "config": config, "rootfs": rootfs}).to_string();
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]).to_string();
    let mut archive = tar::Builder::new(to);
    for (path, text) in [("manifest.json", manifest), ("config.json", config)] {
        append(&mut archive, path, text.len() as u64, text.as_bytes())?;
    }
    append(&mut archive, "layer.tar", layer.size, content)?;
    archive.into_inner()
}

/// Returns an image archive in the format of `docker save`. `config` is the image's `Entrypoint`, `User`, `Env` and so
/// on. The same input gives the same bytes.
pub fn archive(name: &str, files: &[(&str, &[u8])], config: &Value) -> io::Result<Vec<u8>> {
    let layer = pack(files)?;
    wrap(
        name,
        config,
        (Artifact { sha256: Digest::of(&layer), size: layer.len() as u64 }, layer.as_slice()),
        Vec::new(),
    )
}

/// Like [`archive`], but reads the files from disk. Each item of `files` is a path in the image and the source of its
/// content. Returns an unnamed temporary file on the file system of `folder`.
pub fn archive_of(name: &str, files: &[(String, PathBuf)], config: &Value, folder: &Path) -> io::Result<File> {
    let mut layer = tar::Builder::new(tempfile::tempfile_in(folder)?);
    for (path, source) in files {
        let source = File::open(source)?;
        append(&mut layer, path, source.metadata()?.len(), source)?;
    }
    let mut layer = layer.into_inner()?;
    layer.rewind()?;
    let measured = crate::store::copy_hashing(&layer, io::sink())?;
    layer.rewind()?;
    let mut archive = wrap(name, config, (measured, layer), tempfile::tempfile_in(folder)?)?;
    archive.rewind().map(|()| archive)
}

/// Returns an image's name as the container runtime stores it: `nginx:1` becomes `docker.io/library/nginx:1`.
fn full_name(name: &str) -> String {
    match name.split_once('/') {
        Some((host, _)) if host == "localhost" || host.contains(['.', ':']) => name.to_owned(),
        Some(_) => format!("docker.io/{name}"),
        None => format!("docker.io/library/{name}"),
    }
}

/// Returns the names of the images that importing an archive would create. Fails if there are none.
pub fn names(path: &Path) -> Result<Vec<String>> {
    let mut docker = Value::Null;
    let mut oci = Value::Null;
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
    let names: Vec<String> = if oci.is_null() {
        items(&docker)
            .iter()
            .flat_map(|image| items(&image["RepoTags"]))
            .filter_map(|tag| tag.as_str().map(full_name))
            .collect()
    } else {
        items(&oci["manifests"]).iter().filter_map(annotated).collect()
    };
    ensure!(!names.is_empty(), "it names no image");
    Ok(names)
}

/// Returns the names of the images in the output of `ctr images import --local`.
pub fn imported(said: &str) -> Vec<String> {
    said.lines().filter_map(|line| Some(line.trim().strip_prefix("unpacking ")?.split(' ').next()?.into())).collect()
}

/// Returns whether an archive is compressed, as by `docker save | gzip`.
pub fn is_gzipped(path: &Path) -> io::Result<bool> {
    Ok(crate::files::read_up_to(path, 2)?.starts_with(&[0x1f, 0x8b]))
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
