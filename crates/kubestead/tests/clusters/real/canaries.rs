//! Secrets of every kind go in, and no output, log, support bundle or object other than a Secret has one.

use kubestead_testkit::canaries::Canaries;
use kubestead_testkit::{Cluster, s3, shell};
use serde_json::{Value, json};

const KINDS: [&str; 9] = ["registry", "proxy", "bucket", "prepare", "file", "manifest", "values", "inline", "env"];

fn canary(kind: &str) -> String {
    if kind == "bucket" { s3::LOGIN[1].into() } else { format!("canary{kind}0e7b51c9") }
}

fn plant(cluster: &mut Cluster) {
    KINDS.iter().for_each(|kind| cluster.write(kind, canary(kind)));
    let secret = |name: &str, word: &str| {
        format!("apiVersion: v1\nkind: Secret\nmetadata: {{name: {name}}}\nstringData: {{word: {word}}}\n")
    };
    cluster.write("secret.yaml", secret("plain", &canary("manifest")));
    cluster.write("chart/Chart.yaml", "apiVersion: v2\nname: chart\nversion: 1.0.0\n");
    cluster.write(
        "chart/templates/all.yaml",
        secret("charted", "'{{ .Values.word }} {{ .Values.apiKey }} {{ (first .Values.env).value }}'"),
    );
    cluster.write("values.yaml", format!("word: {}\n", canary("values")));
    let inline = json!({"apiKey": canary("inline"), "env": [{"name": "DATABASE", "value": canary("env")}]});
    // Nothing listens on that port, so the errors are searched too.
    let nowhere = "http://127.0.0.1:9";
    cluster.edit(json!({
        "registries": {"registry.test": {"username": "me", "passwordFile": "registry"}},
        "system": {"proxy": {"http": nowhere, "username": "me", "passwordFile": "proxy"}},
        "backup": {"s3": {"endpoint": nowhere, "bucket": "backups", "accessKeyId": "id", "secretKeyFile": "bucket"}},
        "prepare": [format!("echo {} >/root/prepared", canary("prepare"))],
        "files": {"token": {"from": "file"}},
        "addons": [{"name": "plain", "manifests": ["secret.yaml"]}, {"name": "chart", "helm": {"chart": "chart", "valuesFiles": ["values.yaml"], "values": inline}}],
        "operator": {"enabled": true},
    }));
}

/// Returns every object that is no Secret. The Cluster resource is the cluster file itself, so only its status counts.
fn objects(cluster: &Cluster) -> String {
    let kinds = cluster.kubectl("api-resources --verbs=list -o name").ok();
    let kinds: Vec<&str> = kinds.lines().filter(|kind| *kind != "secrets").collect();
    let mut list = cluster.kubectl(&format!("get {} -A --show-managed-fields -o json", kinds.join(","))).json();
    for resource in list["items"].as_array_mut().unwrap().iter_mut().filter(|object| object["kind"] == "Cluster") {
        *resource = resource["status"].take();
    }
    cluster.kubectl("create clusterrolebinding viewer --clusterrole=view --user=viewer").ok();
    cluster.kubectl("--as=viewer -n kubestead-system get configmap applied").ok();
    cluster.kubectl("--as=viewer get clusters").fails(1, &["Forbidden"]);
    list.to_string()
}

/// Returns the cluster file that a backup holds.
fn file_in_backup(cluster: &Cluster, name: &str) -> Value {
    let mut keyring = kubestead_pki::sops::Keyring::default();
    keyring.add(&std::fs::read(cluster.path("age.key")).unwrap()).unwrap();
    let backup = std::fs::File::open(cluster.path(name)).unwrap();
    let (contents, _) = kubestead_backup::Contents::read(name, backup, &keyring, std::io::sink()).unwrap();
    json!(kubestead_spec::cluster::load(name, contents.cluster.as_bytes()).unwrap().cluster)
}

pub fn no_output_log_or_support_bundle_has_a_secret(cluster: &mut Cluster) {
    let mut canaries = Canaries::default();
    let mut texts = Vec::new();
    KINDS.iter().chain(&["output"]).for_each(|kind| canaries.add(kind, &canary(kind)));
    plant(cluster);
    let commands = [
        "status",
        "status -o json",
        "export inventory",
        "secrets recipients",
        "backup create --to saved",
        "backup list",
        "backup verify saved",
        "restore saved",
        "rotate all",
        "doctor --to support.tar.gz",
        "destroy",
        "kubectl -- get events -A -o json",
        "kubectl -- get clusters -o jsonpath={..status}",
    ];
    canaries.add_keys_of(cluster);
    let mut search = |cluster: &Cluster, words: &'static str| {
        let said = cluster.run(&["--verbose"].into_iter().chain(words.split(' ')).collect::<Vec<_>>());
        texts.push((words, format!("{}{}", said.stdout, said.stderr)));
        said
    };
    for words in ["plan", "plan -o json"] {
        search(cluster, words);
    }
    // A bucket must work to be accepted. It is stopped afterwards, so that its errors are searched too.
    search(cluster, "apply --yes").fails(2, &["cannot use the bucket"]);
    let bucket = super::recovering::backups::serve_a_bucket(cluster, "cp-1");
    cluster.edit(json!({"backup": {"s3": bucket}}));
    let failing =
        json!({"prepare": [format!("echo {}; exit 3", canary("output"))], "rollout": {"healthTimeout": "3s"}});
    cluster.with_edit(failing, |cluster| {
        search(cluster, "apply --yes").fails(1, &["command 1 of `prepare` failed", "prepare.log"]);
        search(cluster, "doctor --to failing.tar.gz");
        assert_eq!(cluster.on("cp-1", "cat /var/lib/kubestead/prepare.log").ok(), canary("output"));
    });
    search(cluster, "apply --yes --timings").ok();
    cluster.on("cp-1", "systemctl kill -s KILL s3").ok();
    for words in commands {
        search(cluster, words);
    }
    for bundle in ["failing.tar.gz", "support.tar.gz"] {
        texts.push((bundle, shell(&format!("tar -xOf {:?}", cluster.path(bundle))).ok()));
    }
    texts.push(("the objects", objects(cluster)));
    let scripts = [
        "journalctl --all --no-pager",
        "cat /var/log/kubernetes/audit.log",
        "cat /proc/[0-9]*/cmdline 2>/dev/null || true",
        "systemctl show 'kubestead-*'",
        "curl -fsS --noproxy '*' 127.0.0.1:6448/metrics",
        "find /etc/kube* /etc/systemd/system /var/lib/kubestead /var/log/kubernetes /run/kubestead -xdev -type f -size -1024k -perm -o=r -exec cat {} +",
    ];
    texts.extend(scripts.map(|script| (script, cluster.on("cp-1", script).ok())));
    let leaks: Vec<_> = texts
        .iter()
        .map(|(place, text)| (place, canaries.found_in(text)))
        .filter(|(_, found)| !found.is_empty())
        .collect();
    assert!(leaks.is_empty() && texts.iter().all(|(_, text)| !text.is_empty()), "{leaks:#?}");

    // They have all arrived, and the search finds them where they belong.
    let held = cluster
        .on("cp-1", "find /etc/kubestead /root -type f -exec cat {} +; cat /var/lib/kubestead/generations/*")
        .ok()
        + &cluster.kubectl("get secrets plain charted -o json").ok();
    assert_eq!(canaries.found_in(&held)[..KINDS.len()], KINDS);
    assert_eq!(canaries.found_in(&file_in_backup(cluster, "saved").to_string()), ["prepare", "inline", "env"]);
}
