//! Reads and writes bundles. A bundle holds releases and images in one tar file, for a site without internet access.
//!
//! Its first entry is `manifest-<sha256>.json`, and the rest are `store/<sha256>/<name>`, so every byte that is used is
//! checked against a hash.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use flate2::read::MultiGzDecoder;
use kubestead_spec::cluster::Source;
use kubestead_spec::lock::{Arch, Artifact, IMAGES, Package, Release};
use kubestead_spec::{BadInput, Diagnostic, Digest, Name, layout};
use kubestead_sys::files::{self, Record};
use kubestead_sys::store::{self, Store};
use kubestead_sys::{image, process, require};
use serde::{Deserialize, Serialize};

use super::{Cache, DEADLINE};

const MAX_MANIFEST: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Manifest {
    releases: Vec<Release>,
}

impl Record for Manifest {
    const FORMAT: u32 = 1;
}

fn manifest_name(bytes: &[u8]) -> String {
    format!("manifest-{}.json", Digest::of(bytes))
}

fn contents(releases: &[Release]) -> BTreeMap<String, (&Name, Artifact)> {
    let files = releases.iter().flat_map(Release::binaries);
    files
        .map(|(name, _, file)| (format!("store/{}", layout::stored(&file.sha256, name.as_str())), (name, file)))
        .collect()
}

/// Returns the releases in a bundle. Given a store, it also checks every file, and adds those that the store lacks.
pub fn read(path: &Path, store: Option<&Store>) -> Result<Vec<Release>> {
    let read = || {
        let mut archive = tar::Archive::new(BufReader::new(files::open_plain(path)?));
        let mut entries = archive.entries()?;
        let mut first = entries.next().and_then(Result::ok).context("it is not a bundle")?;
        let mut bytes = Vec::new();
        first.by_ref().take(MAX_MANIFEST).read_to_end(&mut bytes)?;
        ensure!(first.path()? == Path::new(&manifest_name(&bytes)), "it is not a bundle, or its manifest is damaged");
        let Manifest { releases } = Manifest::from_bytes("its manifest", &bytes)?;
        let Some(store) = store else { return Ok(releases) };
        let mut wanted = contents(&releases);
        for entry in entries {
            let entry = entry.context("it is damaged or cut short")?;
            let Some((name, file)) = wanted.remove(entry.path()?.to_string_lossy().as_ref()) else { continue };
            let found = if store.has(name, &file) {
                store::copy_hashing(entry, io::sink())?
            } else {
                store.add(name, entry)?
            };
            if found != file {
                files::remove(&store.path(name, &found))?;
                return Err(anyhow!(
                    "its {name} is damaged or cut short: it does not have the SHA-256 in the manifest"
                ));
            }
        }
        wanted.values().next().map_or(Ok(()), |(name, _)| Err(anyhow!("it is cut short, and lacks {name}")))?;
        Ok(releases)
    };
    let cure = "copy it again, or make it anew with `kubestead bundle`";
    read().map_err(|error: anyhow::Error| {
        anyhow!(Diagnostic::new(format!("cannot use the bundle {}: {error:#}", path.display()), cure))
    })
}

/// Writes a bundle. The same releases always give the same bytes.
pub fn write(path: &Path, mut releases: Vec<Release>, store: &Store) -> Result<Artifact> {
    for release in &mut releases {
        release.source = Source::Bundle;
    }
    let manifest = Manifest { releases };
    let bytes = manifest.to_bytes()?;
    files::write_with(path, files::PUBLIC, |file| {
        let mut archive = tar::Builder::new(io::BufWriter::new(file));
        let mut append = |name: &str, size: u64, content: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_size(size);
            header.set_mode(files::EXECUTABLE);
            archive.append_data(&mut header, name, content)
        };
        append(&manifest_name(&bytes), bytes.len() as u64, &mut bytes.as_slice())?;
        for (entry, (name, file)) in contents(&manifest.releases) {
            append(&entry, file.size, &mut File::open(store.path(name, &file))?)?;
        }
        io::Write::flush(&mut archive.into_inner()?)
    })?;
    store::measure(path)
}

/// Adds an image to a release, and returns the image's names. `image` is the path of an archive, or `docker://`
/// followed by a name to pull.
pub async fn add_image(cache: &Cache, release: &mut Release, image: &str) -> Result<Vec<String>> {
    let scratch = cache.scratch()?;
    let plain = scratch.path().join("image.tar");
    let unusable = |error: anyhow::Error| {
        let cure = "name a file from `docker save NAME:TAG`, or an image as docker://NAME:TAG";
        BadInput::new(format!("cannot use the image {image}: {error:#}"), cure)
    };
    let path = match image.strip_prefix("docker://") {
        Some(name) => pull(name, release.arch, &plain).await.map(|()| plain.as_path())?,
        None => uncompressed(image.as_ref(), &plain).map_err(unusable)?,
    };
    let names = image::names(path).map_err(unusable)?;
    let name: Name = format!("image-{}", store::measure(path)?.sha256.short()).parse()?;
    let file = cache.store().add(&name, File::open(path)?)?;
    let images = release
        .packages
        .entry(IMAGES.parse()?)
        .or_insert(Package { version: "archive".into(), binaries: BTreeMap::new() });
    images.binaries.insert(name, file);
    Ok(names)
}

fn uncompressed<'a>(path: &'a Path, scratch: &'a Path) -> Result<&'a Path> {
    if files::read_up_to(path, 1)? != [0x1f, 0x8b] {
        return Ok(path);
    }
    io::copy(&mut MultiGzDecoder::new(File::open(path)?), &mut File::create(scratch)?)?;
    Ok(scratch)
}

async fn pull(name: &str, arch: Arch, to: &Path) -> Result<()> {
    require("skopeo", "skopeo, or name an archive from `docker save`", "pulling an image")?;
    let mut command =
        process::command("skopeo", ["--override-os=linux", &format!("--override-arch={arch}"), "copy", "--quiet"]);
    // skopeo ends the path at its first colon, so it runs in the folder and is given only the file's name.
    let (folder, file) = to.parent().zip(to.file_name()).context("the path has no folder")?;
    command.current_dir(folder).args([format!("docker://{name}"), format!("docker-archive:{}:{name}", file.display())]);
    process::finish(&mut command, &[], DEADLINE).await.map(drop).with_context(|| format!("cannot pull {name}"))
}
