//! Edits that the API does not take as they are: of Jobs, of immutable fields, and beyond a limit.

use kubestead_spec::Digest;
use kubestead_testkit::{Cluster, eventually, workload};
use serde_json::{Value, json};

use super::addon;

/// Returns a Job. Each run of it appends `word` to a file on the first node, and then runs the script `rest`.
fn job(cluster: &Cluster, name: &str, word: &str, rest: &str) -> Value {
    let script = format!("echo {word} >>/runs/{name}; {rest}");
    let mut pod = workload::pod(name, Some(&cluster.node("cp-1")), &script)["spec"].take();
    pod["restartPolicy"] = "Never".into();
    pod["volumes"] = json!([{"name": "runs", "hostPath": {"path": "/var/runs", "type": "DirectoryOrCreate"}}]);
    pod["containers"][0]["volumeMounts"] = json!([{"name": "runs", "mountPath": "/runs"}]);
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": {"template": {"spec": pod}}})
}

fn expiring(mut job: Value, seconds: u32) -> Value {
    job["spec"]["ttlSecondsAfterFinished"] = seconds.into();
    job
}

fn runs(cluster: &Cluster, name: &str) -> String {
    cluster.on("cp-1", &format!("xargs </var/runs/{name}")).ok()
}

fn await_gone(cluster: &Cluster, name: &str) {
    cluster.kubectl(&format!("wait --for=delete job/{name} --timeout=240s")).ok();
}

fn clear(cluster: &mut Cluster) {
    cluster.edit(json!({"addons": null}));
    cluster.apply();
}

pub fn a_changed_job_runs_once(cluster: &mut Cluster) {
    cluster.edit(json!({"addons": [{"name": "jobs", "manifests": ["jobs.json"], "wait": true}]}));
    for word in ["one", "two"] {
        let [plain, lasting, brief] = ["plain", "lasting", "brief"].map(|name| job(cluster, name, word, ""));
        let items = [plain, expiring(lasting, 3600), expiring(brief, 0)];
        cluster.write("jobs.json", json!({"kind": "List", "items": items}).to_string());
        cluster.apply();
        await_gone(cluster, "brief");
    }
    assert_eq!(cluster.plan(), [""; 0]);
    assert_eq!(["plain", "lasting", "brief"].map(|name| runs(cluster, name)), ["one two"; 3]);
    clear(cluster);
}

pub fn a_changed_job_runs_once_after_a_killed_run(cluster: &mut Cluster) {
    let write = |cluster: &Cluster, job: Value| cluster.write("slow.json", expiring(job, 0).to_string());
    write(cluster, job(cluster, "slow", "one", "exec busybox sleep 1d"));
    cluster.edit(json!({"addons": [{"name": "slow", "manifests": ["slow.json"]}]}));
    cluster.apply();
    cluster.await_on("cp-1", "test -s /var/runs/slow");

    // The run is killed while it waits for the former Job to end, and the control plane does the rest.
    cluster.kubectl(r#"patch job slow --type=merge -p {"metadata":{"finalizers":["example.test/hold"]}}"#).ok();
    write(cluster, job(cluster, "slow", "two", ""));
    assert!(cluster.run(&["plan"]).ok().contains("Job/default/slow: as it was -> made anew, and run once"));
    let run = cluster.start(&["apply", "--yes"]);
    cluster.kubectl("wait job/slow --for=jsonpath={.metadata.deletionTimestamp} --timeout=240s").ok();
    drop(run);
    cluster.kubectl(r#"patch job slow --type=merge -p {"metadata":{"finalizers":null}}"#).ok();
    eventually("the control plane to start the Job", || match addon(cluster, "slow") {
        (state, _) if state == "ready" => Ok(()),
        (_, message) => Err(message),
    });
    await_gone(cluster, "slow");

    // Nor does it run again because its add-on has a new name.
    cluster.edit(json!({"addons": [{"name": "renamed", "manifests": ["slow.json"], "wait": true}]}));
    cluster.apply();
    assert_eq!((runs(cluster, "slow"), cluster.plan()), ("one two".into(), Vec::new()));
    clear(cluster);
}

pub fn an_immutable_field_gets_a_short_error_and_a_charts_job_is_made_anew(cluster: &mut Cluster) {
    let write = |cluster: &Cluster, word: &str, label: &str| {
        let deployment = |name: &str| {
            let template =
                json!({"metadata": {"labels": {name: label}}, "spec": workload::pod(name, None, "")["spec"]});
            let spec = json!({"replicas": 0, "selector": {"matchLabels": {name: label}}, "template": template});
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}).to_string()
        };
        cluster.write("fixed.json", deployment("listed"));
        cluster.write("charts/fixed/templates/deployment.yaml", deployment("charted"));
        cluster.write("charts/fixed/templates/job.yaml", job(cluster, "charted", word, "").to_string());
    };
    cluster.write("charts/fixed/Chart.yaml", "apiVersion: v2\nname: fixed\nversion: 1.0.0\n");
    cluster.edit(json!({"addons": [
        {"name": "listed", "manifests": ["fixed.json"]},
        {"name": "charted", "helm": {"chart": "charts/fixed"}, "wait": true},
    ]}));
    for word in ["one", "two"] {
        write(cluster, word, "old");
        cluster.apply();
    }

    write(cluster, "two", "new");
    let cures = ["listed", "charted"].map(|name| {
        format!(
            "spec.selector (field is immutable). Undo that edit, or run `kubectl delete deployment {name} -n default`"
        )
    });
    let run = cluster.run(&["apply", "--yes"]).fails(1, &[&cures[0], &cures[1]]);
    assert!(!run.stderr.contains("Invalid value"), "{run:?}");
    cluster.kubectl("delete deployment listed charted").ok();
    eventually("the lease", || cluster.run(&["apply", "--yes"]).result());
    assert_eq!(runs(cluster, "charted"), "one two");
    clear(cluster);
}

pub fn an_add_on_over_its_limit_changes_nothing(cluster: &mut Cluster) {
    cluster.write("charts/large/Chart.yaml", "apiVersion: v2\nname: large\nversion: 1.0.0\n");
    for name in ["a", "b", "c", "d"] {
        let noise: String = (0..9000).map(|at| Digest::of(format!("{name}{at}").as_bytes()).to_string()).collect();
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"a": noise}});
        cluster.write(&format!("charts/large/files/{name}.json"), object.to_string());
    }
    let mut unfounded = crate::cluster(json!({}));
    for (mut source, limit) in [
        (json!({"manifests": [cluster.path("charts/large/files")]}), "an add-on's record holds at most 1024 KiB"),
        (json!({"helm": {"chart": cluster.path("charts/large")}}), "Secret for a release holds at most 1024 KiB"),
    ] {
        source["name"] = "large".into();
        for user in [&mut *cluster, &mut unfounded] {
            user.edit(json!({"addons": [source]}));
            user.run(&["apply", "--yes"]).fails(2, &[limit]);
        }
    }
    cluster.edit(json!({"addons": null}));
    assert_eq!(cluster.plan(), [""; 0]);
    assert!(!unfounded.path("secrets.sops.yaml").exists());
}
