//! What keeps a cluster recoverable, as far as it shows before there is a node.

use std::fs::{self, File};
use std::net::TcpListener;

use jiff::Timestamp;
use kubestead_backup::{Contents, Manifest};
use kubestead_pki::Secrets;
use kubestead_pki::sops::{self, Keyring};
use kubestead_spec::Secret;
use kubestead_testkit::hetzner::Hetzner;
use kubestead_testkit::{Cluster, Output, Project, run};
use serde_json::{Value, json};

const PROGRAM: &str = env!("CARGO_BIN_EXE_kubestead");
const APPLY: &[&str] = &["apply", "--yes"];
const NAME: &str = "20260102T030405Z-before-destroy.tar.gz.age";

fn project(patch: Value) -> Project {
    Project::new(PROGRAM, Hetzner::start(), patch)
}

/// Runs a command as on a CI runner: with no terminal, an empty home, and no word of where the age key goes.
fn on_a_runner(user: &Cluster, arguments: &[&str]) -> Output {
    let mut command = user.command(arguments);
    run(command.env_remove("SOPS_AGE_KEY_FILE").env("XDG_CONFIG_HOME", user.path("config")), &[])
}

/// Runs a command that must be refused, and asserts that it has made nothing.
#[track_caller]
fn assert_refused(project: &Project, command: impl FnOnce(&Cluster) -> Output, words: &[&str]) {
    project.cloud.clear_calls();
    command(&project.cluster).fails(2, words);
    assert_eq!(project.writes(), []);
    for file in ["secrets.sops.yaml", "cluster.lock", "age.key", "config"] {
        assert!(!project.cluster.path(file).exists(), "{file}");
    }
}

#[test]
fn without_a_terminal_an_age_key_is_made_only_where_the_user_says() {
    let words = ["there is no age key", "SOPS_AGE_KEY_FILE"];
    assert_refused(&project(json!({})), |user| on_a_runner(user, APPLY), &words);

    let hosts = json!([{"name": "one", "address": "192.0.2.7"}]);
    let user =
        Cluster::new(PROGRAM, json!({"provider": {"local": null, "pull": {}}, "controlPlane": {"hosts": hosts}}));
    // This command reaches no host, and with the secrets gone again, nor does the harness after a failure.
    let create = |run: fn(&Cluster, &[&str]) -> Output| {
        let output = run(&user, &["secrets", "create", "--yes"]);
        let is_made = fs::remove_file(user.path("secrets.sops.yaml")).is_ok();
        assert_eq!(is_made, output.code == Some(0), "{output:?}");
        output
    };
    create(on_a_runner).fails(2, &words);
    assert!(!user.path("config").exists());
    create(Cluster::run).fails(0, &["Made a new age key"]);

    // A key that is in the default place already serves.
    user.write("config/sops/age/keys.txt", fs::read(user.path("age.key")).unwrap());
    create(on_a_runner).ok();
}

#[test]
fn no_cluster_is_founded_in_a_cloud_without_a_login_of_the_users_own() {
    let project = project(json!({"provider": {"hetzner": {"sshKeys": null}}}));
    assert!(project.cluster.run(&["plan"]).ok().contains("no login of your own"));
    assert_refused(&project, |user| user.run(APPLY), &["no login of your own", "sshKeys"]);
}

#[test]
fn a_bucket_that_does_not_answer_is_refused_before_anything_is_made() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let s3 = json!({"endpoint": endpoint, "bucket": "backups", "accessKeyId": "me", "secretKeyFile": "s3.key"});
    let project = project(json!({"backup": {"s3": s3}}));
    project.cluster.write("s3.key", "secret");
    let apply = |user: &Cluster| run(user.command(APPLY).env("NO_PROXY", "*"), &[]);
    assert_refused(&project, apply, &["cannot use the bucket backups", "nothing was changed"]);
}

/// Puts a backup with these secrets into the state folder, as `destroy` does.
fn save(user: &Cluster, secrets: &Secrets) -> String {
    let manifest = Manifest {
        taken_at: Timestamp::now(),
        node: "one".parse().unwrap(),
        kubernetes: "1.34.3".parse().unwrap(),
        etcd: "3.5.32".into(),
        revision: 1,
        recipients: vec![user.run(&["secrets", "recipients"]).ok()],
    };
    let path = format!("state/kubestead/backups/{}/{}/{NAME}", user.name, secrets.cluster_id.short());
    let secrets = Secret::new(secrets.to_value().to_string());
    let mut backup = Vec::new();
    let contents = Contents { manifest, secrets, cluster: String::new(), lock: String::new() };
    contents.write(&File::open(user.path("cluster.yaml")).unwrap(), &mut backup).unwrap();
    user.write(&path, backup);
    user.path(&path).display().to_string()
}

#[test]
fn saved_backups_are_found_by_name_and_one_with_foreign_keys_is_not_restored() {
    let project = project(json!({}));
    let user = &project.cluster;
    let generate = || Secrets::generate(&user.name.parse().unwrap(), Timestamp::now()).unwrap();
    let key = Keyring::generate();
    let mut keyring = Keyring::default();
    keyring.add(key.expose().as_bytes()).unwrap();
    let recipients = [keyring.recipient().unwrap()];
    let sealed = sops::encrypt(generate().to_value().as_object().unwrap(), &recipients, Timestamp::now()).unwrap();
    user.write("age.key", key.expose());
    user.write("secrets.sops.yaml", sealed);
    let places = || user.run(&["backup", "list", "-o", "json"]).json()["backups"][0]["places"].clone();

    let mut forged = generate();
    save(user, &forged);
    forged.cluster_id = user.secrets().cluster_id;
    assert_eq!(places(), Value::Null);
    let path = save(user, &forged);
    assert_eq!(places(), json!([path]));
    assert!(user.run(&["backup", "list"]).ok().contains("this machine"));
    user.run(&["restore", "--yes", NAME]).fails(2, &["no history in common"]);

    fs::remove_file(user.path("secrets.sops.yaml")).unwrap();
    assert_eq!(places().as_array().unwrap().len(), 2);
}
