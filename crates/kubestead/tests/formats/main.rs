//! What each release has stored opens whole in this one, and damage to any of it is refused in good order.
#![allow(clippy::unwrap_used)]

mod fuzz;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kubestead_backup::Contents;
use kubestead_node::{Agent, Caller, Root, session};
use kubestead_pki::Secrets;
use kubestead_pki::sops::{self, Keyring};
use kubestead_protocol::{Channel, Request, Response};
use kubestead_spec::lock::Lock;
use kubestead_spec::{cluster, yaml};
use kubestead_testkit::shell;
use serde_json::{Value, json};

struct Fixture(PathBuf);

fn fixtures() -> Vec<Fixture> {
    let folders = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats")).unwrap();
    let mut folders: Vec<PathBuf> = folders.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty());
    folders.sort();
    folders.into_iter().map(Fixture).collect()
}

impl Fixture {
    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.join(name)).unwrap()
    }

    fn keyring(&self) -> Keyring {
        let mut keyring = Keyring::default();
        keyring.add(&self.read("age.key")).unwrap();
        keyring
    }

    fn secrets(&self) -> Secrets {
        let root = yaml::parse(str::from_utf8(&self.read("secrets.sops.yaml")).unwrap()).unwrap();
        Secrets::from_value(sops::decrypt(&root, &self.keyring()).unwrap()).unwrap()
    }

    fn cluster_files(&self) -> Vec<String> {
        let names = kubestead_sys::files::list(&self.0.join("files")).unwrap();
        names.iter().filter(|name| name.ends_with(".yaml")).map(|name| format!("files/{name}")).collect()
    }

    /// A host's root with a copy of the node's records.
    fn node(&self) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        shell(&format!("cd {:?}; mkdir -p var/lib; cp -r {:?} var/lib/kubestead", root.path(), self.0.join("node")))
            .ok();
        root
    }
}

/// Asserts that a value keeps all that an earlier release had. A later release may only add to it.
#[track_caller]
fn assert_kept(path: &str, now: &Value, then: &Value) {
    match then {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, old)| assert_kept(&format!("{path}.{key}"), &now[key], old))
        }
        Value::Array(items) if now.as_array().is_some_and(|new| new.len() == items.len()) => {
            items.iter().enumerate().for_each(|(index, old)| assert_kept(path, &now[index], old))
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

#[test]
fn cluster_files_mean_what_they_did() {
    for fixture in fixtures() {
        for name in fixture.cluster_files() {
            let now = cluster::load(&name, &fixture.read(&name)).unwrap().cluster;
            assert_kept(
                &name,
                &json!(now),
                &serde_json::from_slice(&fixture.read(&name.replace(".yaml", ".json"))).unwrap(),
            );
        }
    }
}

#[test]
fn the_secrets_the_lock_and_the_backup_open_and_agree() {
    for fixture in fixtures() {
        let secrets = fixture.secrets();
        let lock = fixture.read("cluster.lock");
        let mut snapshot = Vec::new();
        let (backup, _) =
            Contents::read("", fixture.read("saved.backup").as_slice(), &fixture.keyring(), &mut snapshot).unwrap();
        let stored: Value = serde_json::from_str(backup.secrets.expose()).unwrap();
        assert_kept("secrets", &secrets.to_value(), &stored);
        assert_eq!(Secrets::from_value(stored).unwrap(), secrets);

        let [own, saved] = [&lock, backup.lock.as_bytes()].map(|text| Lock::parse("", text).unwrap());
        let as_value =
            |text: &[u8]| yaml::typed::<Value>(&yaml::parse(str::from_utf8(text).unwrap()).unwrap()).unwrap();
        assert_kept("lock", &as_value(own.to_yaml().as_bytes())["releases"], &as_value(&lock)["releases"]);
        assert_eq!(Lock::parse("", own.to_yaml().as_bytes()).unwrap(), own);
        assert_eq!(own.format, kubestead_spec::lock::FORMAT);
        assert!(own.founded.as_ref().is_none_or(|founded| founded.id == secrets.cluster_id));
        assert!(own.releases == saved.releases && own.releases[0].kubernetes == backup.manifest.kubernetes);

        let [own, saved] = [&fixture.read("cluster.yaml"), backup.cluster.as_bytes()]
            .map(|text| cluster::load("", text).unwrap().cluster);
        assert_eq!(own, saved);
        assert!(String::from_utf8_lossy(&snapshot).contains("/registry/minions/fixture-w-1"));
    }
}

#[tokio::test]
async fn an_agent_goes_on_from_a_nodes_records() {
    for fixture in fixtures() {
        let root = fixture.node();
        let secrets = fixture.secrets();
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let agent = Agent::open(Root(root.path().into()), 0).unwrap();
        tokio::spawn(session(agent.clone(), theirs, Caller::Root));
        let mut channel = Channel::open(ours).await.unwrap();
        let ask = Request::Report { since: Some(u64::MAX) };
        let Ok((Response::Report(report), _)) = channel.call(&ask, &[], Duration::from_secs(60)).await else {
            panic!()
        };

        let Ok((Response::Applied(applied), _)) =
            channel.call(&Request::GetApplied, &[], Duration::from_secs(60)).await
        else {
            panic!()
        };
        let lock = Lock::parse("", &fixture.read("cluster.lock")).unwrap();
        let revision = applied.and_then(|applied| applied.revision);
        assert_eq!(revision.map(|revision| revision.id), lock.revision.map(|basis| basis.id));
        let roster = agent.roster().unwrap();
        let generation = agent.generation().unwrap();
        assert_eq!(agent.cluster_id(), Some(secrets.cluster_id));
        assert!(roster.members.len() == 2 && roster.members[&generation.spec.name].is(&report.identity));
        // The key for WireGuard is derived, and the other nodes know it from the roster.
        let tunnel = roster.members[&generation.spec.name].tunnel;
        assert!(tunnel.is_none_or(|tunnel| Some(tunnel.key) == report.tunnel_key));
        assert!(
            report.proven && report.had_etcd_data && report.founding.is_some() && report.generation.unwrap().confirmed
        );
        let rendered = kubestead_render::render(&generation.spec, &kubestead_sim::world::server_facts()).unwrap();
        assert_eq!(rendered.units.len(), 9);
    }
}
