//! What the API admits: pods by Pod Security, and the external IPs of Services.

use kubestead_spec::cluster::PodSecurity;
use kubestead_testkit::{Cluster, Output, eventually, pod_security, workload};
use serde_json::{Value, json};

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";

fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

/// Asks the API whether it would create these objects.
fn try_creating(cluster: &Cluster, namespace: &str, objects: &[Value]) -> Output {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let arguments = ["create", "-n", namespace, "--dry-run=server", "--validate=false", "-o", "name", "-f", "-"];
    cluster.kubectl_with(&arguments, &list.to_string())
}

pub fn the_api_judges_pods_as_the_planner_does(cluster: &Cluster) {
    let mut strict = namespace("strict");
    strict["metadata"]["labels"] = json!({ENFORCE: "restricted"});
    cluster.create(&[namespace("tenant"), strict]);
    let cases = pod_security::cases();
    let pods: Vec<Value> = cases.iter().map(|(pod, _)| pod.clone()).collect();
    let levels = [
        ("kube-system", PodSecurity::Privileged),
        ("tenant", PodSecurity::Baseline),
        ("strict", PodSecurity::Restricted),
    ];
    for (namespace, level) in levels {
        eventually("the service account", || cluster.kubectl(&format!("get -n {namespace} sa default")).result());
        let admitted = cases.iter().filter(|(_, strictest)| *strictest >= level);
        let names: Vec<String> =
            admitted.map(|(pod, _)| format!("pod/{}", pod["metadata"]["name"].as_str().unwrap())).collect();
        let answer = try_creating(cluster, namespace, &pods);
        assert_eq!(answer.stdout.lines().collect::<Vec<_>>(), names, "{answer:?}");
        assert_eq!(answer.stderr.matches("violates PodSecurity").count(), pods.len() - names.len(), "{answer:?}");
    }
    cluster.kubectl("delete namespace tenant strict --wait=false").ok();
}

/// Each add-on has a bare pod, which nothing would make again if the label came after it.
pub fn a_privileged_add_on_gets_its_namespace(cluster: &mut Cluster) {
    let mut pod = workload::pod("host", None, "exec busybox sleep 1d");
    pod["spec"]["hostIPC"] = true.into();
    pod["spec"]["serviceAccountName"] = "host".into();
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "host"}});
    cluster.write("host.json", json!({"kind": "List", "items": [namespace("listed"), account, pod]}).to_string());
    cluster.write("charts/host/Chart.yaml", "apiVersion: v2\nname: host\nversion: 1.0.0\n");
    for (file, object) in [("namespace", namespace("charted")), ("account", account), ("pod", pod)] {
        cluster.write(&format!("charts/host/templates/{file}.yaml"), object.to_string());
    }
    let file = |listed: bool, charted: bool| {
        json!({"addons": [
            {"name": "listed", "namespace": "listed", "manifests": ["host.json"], "privileged": listed},
            {"name": "charted", "namespace": "charted", "helm": {"chart": "charts/host"}, "privileged": charted},
        ]})
    };
    let assert_refused = |cluster: &mut Cluster, edit: Value, name: &str| {
        let words = [&format!("Pod/{name}/host uses the host's"), "`privileged: true`"];
        cluster.with_edit(edit, |cluster| cluster.run(&["plan"]).fails(2, &words));
    };
    assert_refused(cluster, file(false, true), "listed");
    assert_refused(cluster, file(true, false), "charted");

    cluster.edit(file(true, true));
    cluster.apply();
    cluster.kubectl("get -n listed pod host").ok();
    cluster.kubectl("get -n charted pod host").ok();
    assert_refused(cluster, file(true, false), "charted");

    cluster.edit(json!({"addons": null}));
    cluster.run(&["apply", "--yes", "--delete", "Addon/listed", "--delete", "Addon/charted"]).ok();
    assert_eq!(cluster.plan(), [""; 0]);
}

pub fn external_ips_are_denied_outside_the_files_ranges(cluster: &mut Cluster) {
    let service = |name: &str, addresses: &[&str]| {
        let mut service = workload::service(name, "none", "ClusterIP");
        service["spec"]["externalIPs"] = json!(addresses);
        service
    };
    let services = [
        service("v4", &["192.0.2.1"]),
        service("v6", &["2001:db8::1"]),
        service("mixed", &["192.0.2.1", "192.0.2.16"]),
    ];
    let answer = try_creating(cluster, "default", &services).fails(1, &["network.externalIPs"]);
    assert_eq!(answer.stdout.lines().collect::<Vec<_>>(), ["service/v4", "service/v6"]);

    // A Service keeps an address that the file no longer allows.
    cluster.create(&[service("old", &["192.0.2.1"])]);
    cluster.edit(json!({"network": {"externalIPs": ["192.0.2.16/28"]}}));
    assert_eq!(cluster.apply(), ["publish-objects cluster"]);
    let add = |address: &str| {
        cluster.kubectl(&format!(
            "patch service old --dry-run=server -p {}",
            json!({"spec": {"externalIPs": ["192.0.2.1", address]}})
        ))
    };
    eventually("the new range", || add("192.0.2.16").result());
    add("192.0.2.2").fails(1, &["network.externalIPs"]);
    for (name, code, words) in [("old", 0, &[][..]), ("new", 2, &["Service/default/new", "network.externalIPs"])] {
        cluster.write("external.json", service(name, &["192.0.2.1"]).to_string());
        let edit = json!({"addons": [{"name": "external", "manifests": ["external.json"]}]});
        cluster.with_edit(edit, |cluster| cluster.run(&["plan"]).fails(code, words));
    }
    cluster.kubectl("delete service old").ok();
}
