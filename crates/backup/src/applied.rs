//! Reads the last applied cluster file and its lock directly from etcd, because a backup must not need the API server.

use anyhow::Result;
use kubestead_etcd::Client;
use kubestead_spec::applied::{Applied, COMPLETE};
use kubestead_spec::lock::Lock;
use kubestead_spec::{cluster, yaml};
use serde_json::Value;

const KEY: &str = "/registry/configmaps/kubestead-system/applied";

fn number(bytes: &mut &[u8]) -> Option<usize> {
    let digits = bytes.split_off(..=bytes.iter().take(8).position(|byte| byte & 0x80 == 0)?)?;
    Some(digits.iter().rev().fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f)))
}

/// Returns the contents of the length-delimited protobuf fields with the number `wanted`. The only other kind of field
/// in a ConfigMap is a boolean.
fn fields(mut message: &[u8], wanted: usize) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while let Some((tag, length)) = number(&mut message).zip(number(&mut message)) {
        let content = if tag & 7 == 2 { message.split_off(..length) } else { None };
        if tag >> 3 == wanted
            && let Some(content) = content
        {
            found.push(content);
        }
    }
    found
}

/// Returns the value of `key` in a ConfigMap, given the bytes that the API server has stored in etcd.
fn entry(stored: &[u8], key: &str) -> Option<String> {
    let Some(envelope) = stored.strip_prefix(b"k8s\0") else {
        return Some(serde_json::from_slice::<Value>(stored).ok()?["data"][key].as_str()?.into());
    };
    let entry =
        fields(fields(envelope, 2).first()?, 2).into_iter().find(|entry| fields(entry, 1) == [key.as_bytes()])?;
    String::from_utf8(fields(entry, 2).concat()).ok()
}

/// The contents of the `applied` ConfigMap. They are empty if someone has deleted the ConfigMap, because etcd's data is
/// still worth backing up.
pub struct Published {
    /// The cluster file. It is `None` if the ConfigMap lacks the file or the file's private parts.
    file: Option<Value>,
    pub lock: String,
}

impl Published {
    /// Reads the ConfigMap. A member answers only if it has a quorum and has caught up.
    pub async fn fetch(etcd: &Client) -> Result<Self> {
        Ok(Self::read(&etcd.get(KEY).await?.unwrap_or_default()))
    }

    fn read(stored: &[u8]) -> Self {
        let is_complete = entry(stored, COMPLETE).is_none_or(|said| said != "false");
        let file = if is_complete { entry(stored, "cluster.json") } else { None };
        Self {
            file: file.and_then(|text| serde_json::from_str(&text).ok()),
            lock: entry(stored, "cluster.lock").unwrap_or_default(),
        }
    }

    /// Returns the whole cluster file, from the node's own record where the ConfigMap does not have it.
    ///
    /// If neither has the file, the result is empty. A file that lacks its charts' values would look right, but
    /// applying it would do harm.
    pub fn cluster_file(&self, recorded: Option<&Applied>) -> String {
        if let Some(file) = &self.file {
            return yaml::to_string(file);
        }
        let Some(recorded) = recorded else { return String::new() };
        let Ok(loaded) = cluster::load("", recorded.file.to_string().as_bytes()) else {
            return yaml::to_string(&recorded.file);
        };
        let mut cluster = loaded.cluster;
        cluster.name_hosts(&Lock::parse("", self.lock.as_bytes()).map(|lock| lock.hosts).unwrap_or_default());
        yaml::to_string(&serde_json::json!(cluster))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn file(prepare: &[&str]) -> Value {
        let spec = json!({
            "version": "1.34.3", "provider": {"ssh": {}}, "controlPlane": {"hosts": [{"address": "a"}]}, "prepare": prepare,
        });
        json!({"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "metadata": {"name": "demo"}, "spec": spec})
    }

    #[test]
    fn a_backup_gets_the_whole_file_or_none() {
        let read = |data: Value| Published::read(json!({"data": data}).to_string().as_bytes());
        let older = read(json!({"cluster.json": file(&["login x"]).to_string()}));
        assert!(older.cluster_file(None).contains("login x"));

        let mut lock = Lock::default();
        lock.hosts.insert("demo-cp-7".parse().unwrap(), serde_json::from_value(json!({"address": "a"})).unwrap());
        let partial =
            read(json!({"cluster.json": file(&[]).to_string(), "cluster.lock": lock.to_yaml(), COMPLETE: "false"}));
        let recorded = Applied { serial: 1, file: file(&["login x"]), former: None, revision: None };
        let whole = cluster::load("", partial.cluster_file(Some(&recorded)).as_bytes()).unwrap().cluster;
        assert_eq!(whole.spec.prepare, ["login x"]);
        assert_eq!(whole.nodes()[0].name.as_str(), "demo-cp-7");
        assert_eq!(partial.cluster_file(None), "");
    }
}
