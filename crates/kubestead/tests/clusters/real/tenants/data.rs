//! Add-ons that have data, when they are renamed, cut down or taken out of the file.

use kubestead_testkit::{Cluster, eventually, workload};
use serde_json::{Value, json};

use super::addon;
use super::charts::releases;
use super::manifests::definition;

const NAME: &str = "{{ .Release.Name }}";

/// Returns a StatefulSet. Its controller makes the claim, though no volume is ever bound to it.
fn stateful_set(name: &str) -> Value {
    let pod = workload::pod(name, None, "exec busybox sleep 1d");
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": {
        "serviceName": name,
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": pod["spec"]},
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    }})
}

fn empty(kind: &str, name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}})
}

fn documents(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

fn write_chart(cluster: &Cluster, objects: &[Value]) {
    cluster.write("charts/db/Chart.yaml", "apiVersion: v2\nname: db\nversion: 1.0.0\n");
    cluster.write("charts/db/templates/all.yaml", documents(objects));
}

fn listing(name: &str, namespace: &str) -> Value {
    json!({"addons": [{"name": name, "helm": {"chart": "charts/db", "namespace": namespace}}]})
}

/// The kinds and names of what is in a namespace and is not being deleted, without Kubernetes's and Helm's own.
fn contents(cluster: &Cluster, namespace: &str) -> Vec<String> {
    let list = cluster.kubectl(&format!("get -n {namespace} statefulsets,secrets,pvc,configmaps -o json")).json();
    let is_shown = |item: &&Value| {
        let metadata = &item["metadata"];
        metadata["deletionTimestamp"].is_null()
            && metadata["labels"]["owner"] != "helm"
            && metadata["name"] != "kube-root-ca.crt"
    };
    let title = |item: &Value| [&item["kind"], &item["metadata"]["name"]].map(|word| word.as_str().unwrap()).join("/");
    list["items"].as_array().unwrap().iter().filter(is_shown).map(title).collect()
}

fn await_claim(cluster: &Cluster, namespace: &str, name: &str) {
    eventually("the claim", || cluster.kubectl(&format!("get -n {namespace} pvc {name}")).result());
}

#[track_caller]
fn delete(cluster: &Cluster, title: &str) {
    let run = cluster.run(&["apply", "--yes", "--delete", title]).fails(0, &[]);
    assert!(!run.stderr.contains("names nothing"), "{run:?}");
}

pub fn a_chart_with_data_is_not_renamed_and_stays_whole(cluster: &mut Cluster) {
    let mut hook = empty("ConfigMap", "hook-has-run");
    hook["metadata"]["annotations"] = json!({"helm.sh/hook": "pre-delete"});
    write_chart(cluster, &[stateful_set(NAME), empty("Secret", NAME), hook]);
    cluster.edit(listing("db", "store"));
    cluster.apply();
    await_claim(cluster, "store", "data-db-0");

    for mistake in [listing("database", "store"), listing("db", "elsewhere")] {
        cluster.edit(mistake);
        let words = ["would start empty", "PersistentVolumeClaim/store/data-db-0", "--delete Addon/db"];
        cluster.run(&["apply", "--yes"]).fails(1, &words);
    }
    cluster.edit(json!({"addons": null}));
    let plan = cluster.run(&["plan"]).ok();
    assert!(plan.matches("--delete").count() == 1 && plan.contains("the delete hook ConfigMap/hook-has-run"), "{plan}");
    cluster.apply();
    assert_eq!(contents(cluster, "store"), ["StatefulSet/db", "Secret/db", "PersistentVolumeClaim/data-db-0"]);
    assert_eq!(addon(cluster, "db").0, "removed");

    cluster.edit(listing("db", "store"));
    cluster.apply();
    assert_eq!(releases(cluster), ["store db 1 deployed db-1.0.0"]);

    cluster.edit(json!({"addons": null}));
    delete(cluster, "Addon/db");
    assert_eq!(contents(cluster, "store"), ["ConfigMap/hook-has-run"]);
    assert_eq!((releases(cluster), addon(cluster, "db").0), (Vec::new(), String::new()));
}

pub fn data_that_leaves_an_add_on_keeps_its_secret(cluster: &mut Cluster) {
    cluster.kubectl("create namespace cut").ok();
    let of_manifests = json!({"addons": [{"name": "db", "manifests": ["db.yaml"], "namespace": "cut"}]});
    for (file, source) in [("charts/db/templates/all.yaml", listing("db", "cut")), ("db.yaml", of_manifests)] {
        write_chart(cluster, &[]);
        let mut set = stateful_set("db");
        set["spec"]["persistentVolumeClaimRetentionPolicy"] = json!({"whenScaled": "Delete"});
        let write = |cluster: &Cluster, set: &Value| {
            cluster.write(file, documents(&[set.clone(), empty("Secret", "db"), empty("ConfigMap", "rest")]));
        };
        write(cluster, &set);
        cluster.edit(source);
        cluster.apply();
        await_claim(cluster, "cut", "data-db-0");

        set["spec"]["replicas"] = 0.into();
        write(cluster, &set);
        cluster.run(&["apply", "--yes"]).fails(1, &["would lose PersistentVolumeClaim/cut/data-db-0"]);

        cluster.write(file, documents(&[empty("ConfigMap", "rest")]));
        cluster.apply();
        cluster.apply();
        assert_eq!(contents(cluster, "cut"), ["Secret/db", "PersistentVolumeClaim/data-db-0", "ConfigMap/rest"]);
        delete(cluster, "PersistentVolumeClaim/cut/data-db-0");
        assert_eq!(contents(cluster, "cut"), ["ConfigMap/rest"]);
        cluster.edit(json!({"addons": null}));
        cluster.apply();
        eventually("the claim to go", || cluster.kubectl("wait -n cut --for=delete pvc/data-db-0").result());
    }
}

pub fn a_finalizer_runs_before_its_controller_goes(cluster: &mut Cluster) {
    let metadata = json!({"name": "photos", "finalizers": ["example.test/empty"]});
    let bucket = json!({"apiVersion": "example.test/v1", "kind": "Bucket", "metadata": metadata});
    // A first install has no dry run that knows the kinds in this folder.
    cluster.write("charts/db/crds/bucket.json", definition("Bucket"));
    write_chart(cluster, &[bucket, empty("ConfigMap", "controller")]);
    cluster.edit(listing("db", "final"));
    cluster.apply();
    cluster.edit(json!({"addons": null}));
    cluster.run(&["apply", "--yes"]).ok();
    assert!(cluster.run(&["plan"]).ok().contains("since it has Bucket/final/photos."));

    std::thread::scope(|scope| {
        scope.spawn(|| delete(cluster, "Addon/db"));
        cluster.kubectl("wait -n final bucket/photos --for=jsonpath={.metadata.deletionTimestamp} --timeout=240s").ok();
        assert_eq!(contents(cluster, "final"), ["ConfigMap/controller"]);
        cluster.kubectl(r#"patch -n final bucket/photos --type=merge -p {"metadata":{"finalizers":null}}"#).ok();
    });
    assert_eq!((contents(cluster, "final"), releases(cluster)), (Vec::new(), Vec::new()));
}
