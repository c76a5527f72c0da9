//! Editing the user's own kubeconfig. Every entry but ours stays as it is.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use kubestead_spec::yaml;
use kubestead_sys::files;
use serde_json::{Value, json};

const LISTS: [&str; 3] = ["clusters", "users", "contexts"];

/// The file that kubectl would write to.
pub(super) fn users_file() -> Result<PathBuf> {
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let listed: Vec<PathBuf> = std::env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty()).collect();
    let path = listed.iter().find(|path| path.exists()).or(listed.last()).cloned();
    path.or_else(|| Some(std::env::home_dir()?.join(".kube/config")))
        .context("there is no home folder\nhelp: set KUBECONFIG")
}

fn load(path: &Path) -> Result<Value> {
    let bytes = files::read(path)?.unwrap_or_default();
    if bytes.trim_ascii().is_empty() {
        return Ok(json!({"apiVersion": "v1", "kind": "Config"}));
    }
    // Not quoted with its lines, which hold the user's keys.
    let unreadable = |problems: kubestead_spec::Problems| anyhow!("{problems}");
    let config: Value =
        yaml::Document::read(&path.display().to_string(), &bytes).and_then(|file| file.typed()).map_err(unreadable)?;
    let sound = config.is_object() && LISTS.iter().all(|list| config[list].is_array() || config[list].is_null());
    ensure!(
        sound,
        "{} is not a kubeconfig, so it was left alone\nhelp: name another file in KUBECONFIG",
        path.display()
    );
    Ok(config)
}

fn save(path: &Path, config: &Value) -> Result<()> {
    // A link stays a link.
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    files::write(&path, yaml::to_string(config), files::PRIVATE)?;
    files::hand_over(&path)
}

pub(super) fn add(path: &Path, ours: &Value) -> Result<()> {
    let mut config = load(path)?;
    for list in LISTS {
        let (mut entries, mut entry) = (config[list].as_array().cloned().unwrap_or_default(), ours[list][0].clone());
        match entries.iter_mut().find(|old| old["name"] == entry["name"]) {
            Some(old) => {
                if let Some(namespace) = old["context"]["namespace"].as_str() {
                    entry["context"]["namespace"] = namespace.into();
                }
                *old = entry;
            }
            None => entries.push(entry),
        }
        config[list] = entries.into();
    }
    config["current-context"] = ours["current-context"].clone();
    save(path, &config)
}

pub(super) fn server(path: &Path, name: &str) -> Option<String> {
    let config = load(path).ok()?;
    Some(
        config["clusters"].as_array()?.iter().find(|entry| entry["name"] == name)?["cluster"]["server"]
            .as_str()?
            .to_owned(),
    )
}

pub(super) fn point_at(path: &Path, name: &str, url: &str) -> Result<()> {
    let mut config = load(path)?;
    let ours = config["clusters"].as_array_mut().into_iter().flatten().filter(|entry| entry["name"] == name);
    ours.filter_map(|entry| entry.pointer_mut("/cluster/server")).for_each(|server| *server = url.into());
    save(path, &config)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ours(server: &str) -> Value {
        json!({
            "clusters": [{"name": "k", "cluster": {"server": server}}], "users": [{"name": "k", "user": {}}],
            "contexts": [{"name": "k", "context": {"cluster": "k"}}], "current-context": "k",
        })
    }

    #[test]
    fn merging_keeps_other_entries_the_chosen_namespace_and_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let (real, link) = (folder.path().join("real"), folder.path().join("config"));
        let theirs = "clusters:\n- {name: '007', cluster: {insecure-skip-tls-verify: yes}}\nusers: null\ncontexts:\n- {name: k, context: {namespace: web}}\n";
        std::fs::write(&real, theirs).unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        add(&link, &ours("a")).unwrap();
        add(&link, &ours("b")).unwrap();
        let merged = load(&real).unwrap();
        assert_eq!(
            merged["clusters"],
            json!([{"name": "007", "cluster": {"insecure-skip-tls-verify": true}}, ours("b")["clusters"][0]])
        );
        assert_eq!(merged["contexts"][0]["context"], json!({"cluster": "k", "namespace": "web"}));
        assert!(link.is_symlink());
    }

    #[test]
    fn a_file_that_is_no_kubeconfig_is_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in ["just words", "clusters: 3", "a: [unclosed"] {
            std::fs::write(&file, text).unwrap();
            assert!(add(file.path(), &ours("a")).is_err());
            assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
        }
    }
}
