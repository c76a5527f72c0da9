//! Charts, as real Helm sees them.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use kubestead_testkit::mirror::Mirror;
use kubestead_testkit::{Background, Cluster, eventually, workload};
use serde_json::{Value, json};

use super::{addon, encrypt};

const TEMPLATES: &str = r#"apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .Release.Name }}}
data: {colour: {{ .Values.colour | quote }}, password: {{ .Values.password | quote }}}
{{- range .Values.claims }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: {{ . }}}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
{{- end }}
{{- with .Values.hook }}
---
{{ toJson . }}
{{- end }}
"#;

fn write_chart(cluster: &Cluster) {
    cluster.write("charts/site/Chart.yaml", "apiVersion: v2\nname: site\nversion: 1.2.3\n");
    cluster.write("charts/site/values.yaml", "colour: plain\npassword: none\n");
    cluster.write("charts/site/templates/all.yaml", TEMPLATES);
}

fn chart_addon(values: Value) -> Value {
    json!({"name": "site", "helm": {"chart": "charts/site", "namespace": "site", "values": values}})
}

/// Returns a line for each release that `helm list` shows.
pub fn releases(cluster: &Cluster) -> Vec<String> {
    let line = |release: &Value| {
        ["namespace", "name", "revision", "status", "chart"].map(|field| release[field].as_str().unwrap()).join(" ")
    };
    cluster.helm("list --all-namespaces -o json").json().as_array().unwrap().iter().map(line).collect()
}

fn colour(cluster: &Cluster, name: &str) -> String {
    cluster.kubectl(&format!("get -n site configmap {name} -o jsonpath={{.data.colour}}")).ok()
}

pub fn a_chart_is_installed_changed_repaired_and_removed(cluster: &mut Cluster) {
    write_chart(cluster);
    cluster.edit(json!({"addons": [chart_addon(json!({"colour": "red", "claims": ["old", "lasting"]}))]}));
    assert_eq!(cluster.apply(), ["lock-artifacts cluster.lock", "publish-objects cluster", "apply-addon site"]);
    assert_eq!((releases(cluster), cluster.plan()), (vec!["site site 1 deployed site-1.2.3".into()], Vec::new()));

    cluster.edit(json!({"addons": [chart_addon(json!({"colour": "blue", "claims": ["lasting"]}))]}));
    let plan = cluster.run(&["plan"]).ok();
    assert!(
        plan.contains(r#"~ ConfigMap/site/site data.colour: "red" -> "blue""#)
            && plan.contains("PersistentVolumeClaim/site/old: in the chart -> no longer in it, and kept"),
        "{plan}"
    );
    cluster.apply();
    assert_eq!(
        (releases(cluster), colour(cluster, "site")),
        (vec!["site site 2 deployed site-1.2.3".into()], "blue".into())
    );

    cluster.kubectl(r#"patch -n site configmap site -p {"data":{"colour":"green"}}"#).ok();
    assert!(cluster.run(&["plan"]).ok().contains("its objects have drifted from its release"));
    assert_eq!(cluster.apply(), ["apply-addon site"]);
    assert_eq!(
        (releases(cluster), colour(cluster, "site")),
        (vec!["site site 3 deployed site-1.2.3".into()], "blue".into())
    );

    cluster.write("values.sops.yaml", "password: canary-in-values\ncolour: overridden\n");
    encrypt(cluster, "values.sops.yaml");
    let mut sealed = chart_addon(json!({"colour": "blue", "claims": ["lasting"]}));
    sealed["helm"]["valuesFiles"] = json!(["values.sops.yaml"]);
    cluster.edit(json!({"addons": [sealed]}));
    let run = cluster.run(&["apply", "--yes", "-v"]).fails(0, &["data.password: a secret -> a new secret"]);
    assert!(!format!("{run:?}").contains("canary"), "{run:?}");
    assert_eq!(
        cluster.kubectl("get -n site configmap site -o jsonpath={.data}").ok(),
        r#"{"colour":"blue","password":"canary-in-values"}"#
    );
    cluster.edit(json!({"addons": [chart_addon(json!({"colour": "blue", "claims": ["lasting"]}))]}));
    let plan = cluster.run(&["plan"]).ok();
    assert!(plan.contains("data.password") && !plan.contains("canary"), "{plan}");

    cluster.edit(json!({"addons": null}));
    cluster.apply();
    assert_eq!(releases(cluster), ["site site 4 deployed site-1.2.3"]);
    let left = || {
        cluster.kubectl("get -n site configmaps,pvc -o jsonpath={.items[*].metadata.name}{.items[*].metadata.deletionTimestamp}").ok()
    };
    assert_eq!(left(), "kube-root-ca.crt site lasting old");
    // Naming each holder of data is as good as naming the add-on.
    cluster
        .run(&[
            "apply",
            "--yes",
            "--delete",
            "PersistentVolumeClaim/site/old",
            "--delete",
            "PersistentVolumeClaim/site/lasting",
        ])
        .ok();
    cluster.kubectl("wait -n site --for=delete pvc/old pvc/lasting --timeout=240s").ok();
    assert_eq!((releases(cluster), addon(cluster, "site").0), (Vec::new(), String::new()));
}

pub fn charts_come_from_a_repository_and_a_registry(cluster: &mut Cluster) {
    // Charts are kept by their address and version, so each run has a version of its own.
    let version = format!("2.0.0-{}", cluster.name);
    cluster.helm(&format!("package charts/site --version {version} --destination packed")).ok();
    cluster.helm("repo index packed").ok();
    let repository = Mirror::serving(
        ["index.yaml".to_owned(), format!("site-{version}.tgz")]
            .map(|file| (file.clone(), fs::read(cluster.path("packed").join(file)).unwrap()))
            .into(),
    );
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    cluster.write(
        "registry.yaml",
        json!({"version": "0.1", "storage": {"inmemory": {}}, "http": {"addr": address}}).to_string(),
    );
    let mut registry =
        Background::start(Command::new("docker-registry").arg("serve").arg(cluster.path("registry.yaml")));
    registry.await_line("listening on");
    cluster.helm(&format!("push packed/site-{version}.tgz oci://{address}/charts --plain-http")).ok();

    cluster.edit(json!({"addons": [
        {"name": "listed", "namespace": "site", "helm": {"chart": "site", "repository": repository.url, "version": version}},
        {"name": "pushed", "namespace": "site", "helm": {"chart": format!("oci://{address}/charts/site"), "version": version, "plainHTTP": true}},
        {"preset": "local-path", "helm": {"chart": "charts/site"}},
    ]}));
    cluster.apply();
    let remote = |name: &str| format!("site {name} 1 deployed site-{version}");
    assert_eq!(
        releases(cluster),
        [remote("listed"), "kube-system local-path 1 deployed site-1.2.3".into(), remote("pushed")]
    );
    assert_eq!(
        cluster.helm("get values local-path -n kube-system -o json").json()["storageClass"]["defaultClass"],
        true
    );
    drop(registry);
    repository.state().files.clear();
    assert_eq!(cluster.plan(), [""; 0]);
}

pub fn a_killed_run_and_a_foreign_release_lose_nothing(cluster: &mut Cluster) {
    cluster.helm("install theirs charts/site -n site --set colour=theirs").ok();
    let mut hook = workload::pod("hook", None, "exec busybox sleep 1d");
    hook["metadata"]["annotations"] = json!({"helm.sh/hook": "post-install"});
    hook["spec"]["restartPolicy"] = "Never".into();
    cluster.edit(json!({"addons": [chart_addon(json!({"hook": hook}))]}));
    let run = cluster.start(&["apply", "--yes"]);
    eventually("the hook", || cluster.kubectl("get -n site pod hook").result());
    let helm = kubestead_testkit::shell(&format!("pgrep -P {} -x helm", run.id())).ok();
    drop(run);
    eventually("Helm to end with its run", || {
        kubestead_testkit::shell(&format!("! grep -qs '^State:.[RSD]' /proc/{helm}/status")).result()
    });
    assert!(releases(cluster).contains(&"site site 1 pending-install site-1.2.3".into()));
    let uid = cluster.kubectl("get -n site configmap site -o jsonpath={.metadata.uid}").ok();

    let mut theirs = json!({"name": "theirs", "namespace": "site", "helm": {"chart": "charts/site"}});
    cluster.edit(json!({"addons": [chart_addon(json!({})), theirs]}));
    cluster.run(&["apply", "--yes"]).fails(1, &["the add-on theirs: Release/site/theirs was there before"]);
    // Those that have left the file stay too, since the chart that fails may be their successor.
    let mut now = releases(cluster);
    assert_eq!(now.split_off(3), ["site site 2 deployed site-1.2.3", "site theirs 1 deployed site-1.2.3"]);
    assert_eq!(cluster.kubectl("get -n site configmap site -o jsonpath={.metadata.uid}").ok(), uid);
    cluster.edit(json!({"addons": null}));
    cluster.apply();
    assert_eq!(
        (releases(cluster), colour(cluster, "theirs")),
        (vec!["site theirs 1 deployed site-1.2.3".into()], "theirs".into())
    );

    theirs["adopt"] = true.into();
    cluster.edit(json!({"addons": [theirs]}));
    cluster.apply();
    assert_eq!(colour(cluster, "theirs"), "plain");
}
