//! Reading an add-on's files. Files that sops has encrypted are decrypted in memory.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use kubestead_pki::sops::{self, Keyring};
use kubestead_spec::yaml::{MAX_FILE_BYTES, Node, decode, parse_all, parse_generated};
use kubestead_spec::{BadInput, Diagnostic, Digest, Problem, Problems};
use kubestead_sys::{files, process, store};
use serde_json::{Map, Value};

use crate::walk::{require_plain, walk};
use crate::{Object, diff, kustomization, yaml};

const ENCRYPTED: &str = "ENC[AES256_GCM,";

/// A function that loads the decryption keys. It is called only when a file turns out to be encrypted.
pub type Keys<'a> = &'a dyn Fn() -> Result<Keyring>;

struct File {
    title: String,
    text: String,
    /// The value of each YAML document, with the node that gives its position in `text`.
    documents: Vec<(Node, Value)>,
    was_encrypted: bool,
}

/// Returns an error that gives a problem's line and column, but quotes no lines, since they may hold a secret.
fn located(title: &str, text: &str, problem: Problem) -> anyhow::Error {
    let problems = Problems::new(title, text, vec![problem]);
    let problem = &problems.list[0];
    let (line, column) = problems.position(&problems.list[0]);
    BadInput::new(format!("{title}:{line}:{column}: {}", problem.cause), &problem.cure).into()
}

impl File {
    fn read(path: &Path, keys: Keys<'_>) -> Result<Self> {
        let title = path.display().to_string();
        let bytes = files::read_plain_up_to(path, MAX_FILE_BYTES).with_context(|| format!("cannot read {title}"))?;
        let text = decode(&bytes).map_err(|(good, problem)| located(&title, &good, problem))?;
        let nodes = parse_all(&text).map_err(|problem| located(&title, &text, problem))?;
        let was_encrypted =
            nodes.iter().any(|node| node.entry("sops").is_some_and(|(_, block)| block.entry("mac").is_some()));
        let mut values = if was_encrypted {
            sops::decrypt_all(&nodes, &keys()?).with_context(|| format!("cannot decrypt {title}"))?
        } else {
            nodes.iter().map(yaml::value).collect()
        };
        // `sops --input-type binary` wraps the whole text in a JSON object with the one key `data`. The checks are
        // narrow, because a values file may have a `data` key of its own.
        if was_encrypted
            && text.starts_with('{')
            && let [only] = values.as_slice()
            && only.as_object().is_some_and(|map| map.len() == 1)
            && let Some(inner) = only["data"].as_str()
        {
            let inner = decode(inner.as_bytes()).ok().and_then(|text| parse_all(&text).ok());
            values =
                inner.with_context(|| format!("what {title} holds is not YAML"))?.iter().map(yaml::value).collect();
        }
        let documents = nodes.into_iter().cycle().zip(values).collect();
        Ok(Self { title, text, documents, was_encrypted })
    }

    fn problem(&self, node: &Node, invalid: Diagnostic) -> anyhow::Error {
        located(&self.title, &self.text, invalid.at(node.span.clone()))
    }
}

/// Reads the objects in `paths`. A path is a file, or a folder that is searched for YAML and JSON files.
pub fn manifests(paths: &[PathBuf], namespace: &str, keys: Keys<'_>) -> Result<Vec<Object>> {
    let mut objects = Vec::new();
    for given in paths {
        let is_data = |path: &PathBuf| {
            path.extension()
                .is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end.eq_ignore_ascii_case(known)))
        };
        let before = objects.len();
        for path in walk(given)?.iter().filter(|path| *path == given || is_data(path)) {
            let is_kustomization = path.file_stem().is_some_and(|stem| stem.eq_ignore_ascii_case("kustomization"));
            ensure!(!is_kustomization, "{} is for Kustomize; name its folder in `kustomize`", path.display());
            let file = File::read(path, keys)?;
            for (node, value) in &file.documents {
                objects.extend(
                    Object::read(value.clone(), namespace, file.was_encrypted)
                        .map_err(|invalid| file.problem(node, invalid))?,
                );
            }
        }
        // An empty folder may be a Git submodule that was not fetched. Accepting it would delete all its former
        // objects.
        ensure!(
            objects.len() > before,
            "{} holds no objects; to delete those that it had, take it out of the file",
            given.display()
        );
    }
    Ok(objects)
}

pub async fn kustomize(kubectl: &Path, folder: &Path, namespace: &str) -> Result<Vec<Object>> {
    kustomization::require_plain_files(folder)?;
    let mut command = tokio::process::Command::new(kubectl);
    let built =
        process::finish(command.arg("kustomize").arg(std::path::absolute(folder)?), &[], process::QUICK * 4).await;
    let built = built.map_err(|error| {
        error.downcast::<process::Failed>().map_or_else(|error| error, |failed| anyhow!("kustomize: {}", failed.said))
    })?;
    let mut objects = Vec::new();
    for document in
        parse_generated(&built).map_err(|problem| anyhow!("cannot read what kustomize has built: {}", problem.cause))?
    {
        objects
            .extend(Object::read(yaml::value(&document), namespace, false).map_err(|invalid| anyhow!(invalid.cause))?);
    }
    let is_sealed = |text: &String| {
        text.starts_with(ENCRYPTED)
            || BASE64_STANDARD.decode(text).is_ok_and(|plain| String::from_utf8_lossy(&plain).contains(ENCRYPTED))
    };
    if let Some(object) =
        objects.iter().find(|object| object.id.rank() == 1 && diff::texts(&object.body).iter().any(is_sealed))
    {
        bail!(
            "{} is still encrypted, since Kustomize opens no SOPS files; put it in an add-on of `manifests`",
            object.id
        );
    }
    ensure!(
        !objects.is_empty(),
        "{} builds no objects; to delete those that it had, take it out of the file",
        folder.display()
    );
    Ok(objects)
}

/// Reads a Helm values file, and returns its values and whether it was encrypted.
pub fn values(path: &Path, keys: Keys<'_>) -> Result<(Map<String, Value>, bool)> {
    let file = File::read(path, keys)?;
    let mut all = Map::new();
    for (node, value) in &file.documents {
        let block = value.as_object().ok_or_else(|| {
            file.problem(node, Diagnostic::new("values are a block of keys", "write them as `key: value`"))
        })?;
        kubestead_spec::cluster::merge(&mut all, block);
    }
    Ok((all, file.was_encrypted))
}

/// Returns the files in a chart's folder, without the hidden ones. For an archive it returns the archive itself.
fn chart_paths(path: &Path) -> Result<Vec<PathBuf>> {
    let found = walk(path)?;
    // Helm opens this hidden file too.
    let rules = Some(path.join(".helmignore")).filter(|rules| rules.exists());
    found.iter().chain(&rules).try_for_each(|file| require_plain(file))?;
    Ok(found)
}

/// Returns the hash of a chart's folder or archive.
pub fn chart(path: &Path) -> Result<Digest> {
    let found = chart_paths(path)?;
    ensure!(!path.is_dir() || path.join("Chart.yaml").exists(), "{} has no Chart.yaml", path.display());
    let entry =
        |file: &PathBuf| Ok(format!("{} {}\n", store::measure(file)?.sha256, file.strip_prefix(path)?.display()));
    Ok(Digest::of(found.iter().map(entry).collect::<Result<String>>()?.as_bytes()))
}

/// Returns the content of a chart's files in base64, keyed by their paths in its folder. An archive has an empty key.
pub fn chart_files(path: &Path) -> Result<std::collections::BTreeMap<String, String>> {
    let found = chart_paths(path)?.into_iter().chain(Some(path.join(".helmignore")).filter(|rules| rules.is_file()));
    found
        .map(|file| Ok((file.strip_prefix(path)?.display().to_string(), BASE64_STANDARD.encode(std::fs::read(&file)?))))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{make_fifo, write};

    fn no_keys() -> Result<Keyring> {
        bail!("no file is encrypted")
    }

    #[track_caller]
    fn assert_refused<T>(read: Result<T>, file: &str) {
        let error = format!("{:#}", read.err().unwrap());
        assert!(error.contains(&format!("{file}: it is a FIFO")), "{error}");
    }

    #[test]
    fn a_fifo_is_refused_where_it_would_be_read() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let read = || manifests(&[root.into()], "default", &no_keys);
        write(&root.join("a.yaml"), "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}");
        make_fifo(&root.join("control"));
        assert_eq!(read().unwrap().len(), 1);
        make_fifo(&root.join("pipe.yaml"));
        assert_refused(read(), "pipe.yaml");
        assert_refused(values(&root.join("pipe.yaml"), &no_keys), "pipe.yaml");
    }

    #[test]
    fn a_fifo_in_a_chart_is_refused() {
        for name in ["templates/pipe", ".helmignore"] {
            let folder = tempfile::tempdir().unwrap();
            write(&folder.path().join("Chart.yaml"), "name: site");
            make_fifo(&folder.path().join(name));
            assert_refused(chart(folder.path()), name);
            assert_refused(chart_files(folder.path()), name);
            assert_refused(chart(&folder.path().join(name)), name);
        }
    }
}
