//! Add-ons of manifests and of Kustomize.

use std::fs;

use kubestead_testkit::{Cluster, eventually, workload};
use serde_json::{Value, json};

use super::{addon, encrypt};

const CANARY: &str = "canary-in-a-manifest";

fn settings(name: &str, colour: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\ndata: {{colour: {colour}}}\n")
}

pub fn definition(kind: &str) -> String {
    let plural = kind.to_lowercase() + "s";
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}]);
    let spec = json!({"group": "example.test", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions});
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.example.test")}, "spec": spec}).to_string()
}

fn write_secret(cluster: &Cluster, password: &str) {
    let secret =
        format!("apiVersion: v1\nkind: Secret\nmetadata: {{name: login}}\nstringData: {{password: {password}}}\n");
    cluster.write("shop/secret.sops.yaml", format!("{secret}---\n# A comment.\n{}", settings("sealed", password)));
    encrypt(cluster, "shop/secret.sops.yaml");
}

fn field(cluster: &Cluster, object: &str, path: &str) -> Result<String, String> {
    cluster.kubectl(&format!("get -n shop {object} -o jsonpath={{{path}}}")).result()
}

#[track_caller]
fn await_field(cluster: &Cluster, object: &str, path: &str, expected: &str) {
    eventually(object, || Some(field(cluster, object, path)?).filter(|found| found != expected).map_or(Ok(()), Err));
}

fn shop() -> Value {
    json!({"name": "shop", "manifests": ["shop"], "namespace": "shop", "wait": true})
}

fn overlay() -> Value {
    json!({"name": "overlay", "kustomize": "overlay", "dependsOn": ["shop"]})
}

pub fn they_are_installed_changed_and_kept(cluster: &mut Cluster) {
    let mut pod = workload::pod("till", None, "exec busybox sleep 1d");
    pod["spec"]["volumes"] = json!([{"name": "login", "secret": {"secretName": "login", "defaultMode": "OCTAL"}}]);
    let template = json!({"metadata": {"labels": {"app": "till"}}, "spec": pod["spec"]});
    let till = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "till"}, "spec": {"selector": {"matchLabels": {"app": "till"}}, "template": template}});
    // What the others need comes last in the order of the files.
    cluster.write(
        "shop/a/widget.yml",
        "apiVersion: example.test/v1\nkind: Widget\nmetadata: {name: one}\nspec: {size: 1}\n",
    );
    cluster.write("shop/a/till.yaml", till.to_string().replace(r#""OCTAL""#, " 0440"));
    cluster.write("shop/settings.yaml", [settings("first", "red"), settings("second", "red")].join("---\n"));
    let claim = "apiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {name: stock}\nspec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}\n";
    cluster.write("shop/stock.yaml", claim);
    cluster.write("shop/y.json", definition("Widget"));
    cluster.write("shop/z.yaml", "apiVersion: v1\nkind: Namespace\nmetadata: {name: shop}\n");
    cluster.write("shop/README.md", "Not an object.");
    write_secret(cluster, CANARY);
    cluster.write("overlay/base.yaml", settings("base", "grey"));
    cluster.write("overlay/kustomization.yaml", "namespace: shop\nnamePrefix: my-\nresources: [base.yaml]\n");
    cluster.edit(json!({"addons": [overlay(), shop()]}));

    assert_eq!(cluster.apply(), ["publish-objects cluster", "apply-addon shop", "apply-addon overlay"]);
    assert_eq!(field(cluster, "deployment/till", ".status.availableReplicas").unwrap(), "1");
    assert_eq!(
        field(cluster, "deployment/till", ".spec.template.spec.volumes[0].secret.defaultMode").unwrap(),
        0o440.to_string()
    );
    assert_eq!(cluster.kubectl("get -n shop secret login -o go-template={{.data.password|base64decode}}").ok(), CANARY);
    assert_eq!(field(cluster, "configmap/my-base", ".data.colour").unwrap(), "grey");
    let managers = cluster.kubectl(
        "get -n shop widget one --show-managed-fields -o jsonpath={.metadata.managedFields[*]['manager','operation']}",
    );
    assert_eq!(managers.ok(), "kubestead-addons Apply");
    assert_eq!((cluster.plan(), addon(cluster, "shop").0), (Vec::new(), "ready".into()));

    cluster.write("shop/settings.yaml", [settings("first", "blue"), settings("second", "red")].join("---\n"));
    write_secret(cluster, "canary-the-second");
    let plan = cluster.run(&["plan", "-v"]);
    for line in [
        r#"~ ConfigMap/shop/first data.colour: "red" -> "blue""#,
        "~ Secret/shop/login data.password: a secret -> a new secret",
        "~ ConfigMap/shop/sealed data.colour: a secret",
    ] {
        assert!(plan.stdout.contains(line), "{plan:?}");
    }
    assert!(
        !format!("{plan:?}").contains("canary") && !plan.stdout.contains("Y2FuYXJ5") && !plan.stdout.contains("second"),
        "{plan:?}"
    );
    assert_eq!(cluster.apply(), ["apply-addon shop"]);

    // With no run, and beside a field that somebody else has added.
    cluster.kubectl(r#"patch -n shop configmap first -p {"data":{"colour":"green","theirs":"stays"}}"#).ok();
    cluster.kubectl("delete -n shop widget/one configmap/my-base").ok();
    await_field(cluster, "configmap/first", ".data", r#"{"colour":"blue","theirs":"stays"}"#);
    await_field(cluster, "widget/one", ".spec.size", "1");
    await_field(cluster, "configmap/my-base", ".data.colour", "grey");

    cluster
        .write("shop/broken.yaml", format!("apiVersion: v1\nkind: Secret\nstringData:\n  a: {CANARY}\n  a: again\n"));
    assert!(
        !cluster
            .run(&["apply", "--yes"])
            .fails(2, &["broken.yaml:5:3: the key `a` is repeated"])
            .stderr
            .contains(CANARY)
    );
    fs::remove_file(cluster.path("shop/broken.yaml")).unwrap();
}

pub fn only_what_is_ours_goes_and_data_only_by_name(cluster: &mut Cluster) {
    // One is borrowed, one is replaced by somebody's copy, one moves to another add-on, and one simply leaves.
    cluster.kubectl("create -n shop configmap borrowed --from-literal=own=theirs").ok();
    cluster.write("shop/more.yaml", ["borrowed", "replaced", "moving"].map(|name| settings(name, "red")).join("---\n"));
    cluster.apply();
    cluster.run(&["pause", "--yes", &cluster.node("cp-1")]).ok();
    let mut copy = cluster.kubectl("get -n shop configmap replaced -o json").json();
    copy["metadata"].as_object_mut().unwrap().retain(|key, _| !["uid", "resourceVersion"].contains(&key.as_str()));
    cluster.kubectl("delete -n shop configmap replaced").ok();
    cluster.kubectl_with(&["create", "-f", "-"], &copy.to_string()).ok();
    let uid = field(cluster, "configmap/moving", ".metadata.uid");
    fs::remove_file(cluster.path("shop/more.yaml")).unwrap();
    cluster.write("shop/settings.yaml", settings("first", "blue"));
    cluster.write("moved.yaml", settings("moving", "red"));
    cluster.edit(json!({"addons": [shop(), {"name": "moved", "manifests": ["moved.yaml"], "namespace": "shop"}]}));
    assert_eq!(
        cluster.apply(),
        [
            "publish-objects cluster",
            "apply-addon shop",
            "apply-addon moved",
            "remove-addon overlay",
            "prune-addon shop"
        ]
    );
    cluster.run(&["resume", "--yes", &cluster.node("cp-1")]).ok();
    let left =
        |kinds: &str| cluster.kubectl(&format!("get -n shop {kinds} -o jsonpath={{.items[*].metadata.name}}")).ok();
    assert_eq!(left("configmaps"), "borrowed first kube-root-ca.crt moving replaced sealed");
    assert_eq!(field(cluster, "configmap/moving", ".metadata.uid"), uid);

    cluster.edit(json!({"addons": null}));
    // As an operator's database has one.
    let owner = json!([{"apiVersion": "example.test/v1", "kind": "Widget", "name": "one", "uid": field(cluster, "widget/one", ".metadata.uid").unwrap()}]);
    cluster.kubectl(&format!("patch -n shop pvc stock -p {}", json!({"metadata": {"ownerReferences": owner}}))).ok();
    cluster.apply();
    let plan = cluster.run(&["plan", "--check"]).ok();
    assert!(plan.contains("and 1 more. To delete it with its data, pass --delete Addon/shop."), "{plan}");
    assert_eq!(plan.matches("--delete").count(), 1, "{plan}");
    let left =
        |kinds: &str| cluster.kubectl(&format!("get -n shop {kinds} -o jsonpath={{.items[*].metadata.name}}")).ok();
    assert_eq!(
        left("configmaps,secrets,deployments,widgets,pvc"),
        "borrowed first kube-root-ca.crt replaced sealed login till one stock"
    );
    assert_eq!([addon(cluster, "shop").0, addon(cluster, "moved").0], ["removed", ""]);

    cluster
        .run(&["apply", "--yes", "--delete", "PersistentVolumeClaim/shop/stock", "--delete", "Namespace/default"])
        .fails(0, &["--delete Namespace/default names nothing"]);
    cluster.kubectl("wait -n shop --for=delete pvc/stock --timeout=240s").ok();
    cluster.kubectl("get -n shop crd/widgets.example.test namespace/shop secret/login").ok();
    cluster.run(&["apply", "--yes", "--delete", "Addon/shop"]).ok();
    assert_eq!(addon(cluster, "shop").0, "");
    cluster.kubectl("wait --for=delete crd/widgets.example.test --timeout=240s").ok();
}

pub fn one_that_fails_holds_up_nothing_and_is_retried(cluster: &mut Cluster) {
    cluster.kubectl("create configmap taken --from-literal=colour=theirs").ok();
    cluster.write("gadget.yaml", "apiVersion: example.test/v1\nkind: Gadget\nmetadata: {name: one}\n");
    ["after", "apart", "taken"].iter().for_each(|name| cluster.write(&format!("{name}.yaml"), settings(name, "red")));
    let entry = |name: &str| json!({"name": name, "manifests": [format!("{name}.yaml")], "timeout": "1s"});
    let mut after = entry("after");
    let mut taken = entry("taken");
    after["dependsOn"] = json!(["gadget"]);
    cluster.edit(json!({"addons": [entry("gadget"), after, entry("apart"), taken]}));
    cluster.run(&["apply", "--yes"]).fails(
        1,
        &[
            "the add-on gadget: Gadget/default/one: the API has no such kind",
            "it waits for the add-on gadget",
            "`adopt: true`",
        ],
    );
    assert_eq!(
        ["gadget", "after", "apart", "taken"].map(|name| addon(cluster, name).0),
        ["failed", "pending", "ready", "failed"]
    );
    let status = cluster.status();
    let problems = status["problems"].as_array().unwrap();
    let is_of_addon = |problem: &serde_json::Value| problem["cause"].as_str().unwrap().starts_with("the add-on ");
    assert!(status["healthy"] == false && problems.len() == 3 && problems.iter().all(is_of_addon), "{status:#}");
    assert!(cluster.run(&["status"]).stdout.contains("the API has no such kind"));
    cluster.kubectl("get configmap after").fails(1, &["NotFound"]);

    cluster.kubectl_with(&["create", "-f", "-"], &definition("Gadget")).ok();
    eventually("the control plane to try again", || {
        Some(addon(cluster, "after")).filter(|(state, _)| state != "ready").map_or(Ok(()), |found| Err(found.1))
    });
    cluster.kubectl("get gadget/one configmap/after").ok();
    assert_eq!(cluster.kubectl("get configmap taken -o jsonpath={.data.colour}").ok(), "theirs");

    taken["adopt"] = true.into();
    cluster.edit(json!({"addons": [taken]}));
    cluster.apply();
    assert_eq!(cluster.kubectl("get configmap taken -o jsonpath={.data.colour}").ok(), "red");
    let findings = cluster.run(&["doctor"]).stdout;
    assert!(findings.contains("Found ") && !findings.contains("differs from the file"), "{findings}");
    cluster.edit(json!({"addons": null}));
    cluster.apply();
    assert_eq!(cluster.kubectl("get configmaps,gadgets -o name").ok(), "configmap/kube-root-ca.crt");
}
