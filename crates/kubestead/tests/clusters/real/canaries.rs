//! Secrets of every kind go in, and no output, log or support bundle has one.

use kubestead_testkit::canaries::Canaries;
use kubestead_testkit::{Cluster, s3, shell};
use serde_json::json;

const KINDS: [&str; 7] = ["registry", "proxy", "bucket", "prepare", "file", "manifest", "values"];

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
    cluster.write("chart/templates/all.yaml", secret("charted", "{{ .Values.word }}"));
    cluster.write("values.yaml", format!("word: {}\n", canary("values")));
    // Nothing listens on that port, so the errors are searched too.
    let nowhere = "http://127.0.0.1:9";
    cluster.edit(json!({
        "registries": {"registry.test": {"username": "me", "passwordFile": "registry"}},
        "system": {"proxy": {"http": nowhere, "username": "me", "passwordFile": "proxy"}},
        "backup": {"s3": {"endpoint": nowhere, "bucket": "backups", "accessKeyId": "id", "secretKeyFile": "bucket"}},
        "prepare": [format!("echo {} >/root/prepared", canary("prepare"))],
        "files": {"token": {"from": "file"}},
        "addons": [{"name": "plain", "manifests": ["secret.yaml"]}, {"name": "chart", "helm": {"chart": "chart", "valuesFiles": ["values.yaml"]}}],
        "operator": {"enabled": true},
    }));
}

pub fn no_output_log_or_support_bundle_has_a_secret(cluster: &mut Cluster) {
    let (mut canaries, mut texts) = (Canaries::default(), Vec::new());
    KINDS.iter().for_each(|kind| canaries.add(kind, &canary(kind)));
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
    search(cluster, "apply --yes --timings").ok();
    cluster.on("cp-1", "systemctl kill -s KILL s3").ok();
    for words in commands {
        search(cluster, words);
    }
    texts.push(("the support bundle", shell(&format!("tar -xOf {:?}", cluster.path("support.tar.gz"))).ok()));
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
}
