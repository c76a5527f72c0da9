//! The cluster file as a resource: its schema, and what an edit to it may change.

use kubestead_spec::cluster::{self, Loaded};
use kubestead_spec::resource;
use serde_json::{Value, json};

fn text(fields: &str) -> String {
    format!(
        "apiVersion: kubestead.dev/v1\nkind: Cluster\nmetadata: {{name: demo}}\nspec: {{version: 1.34, provider: {{local: {{}}}}, {fields}}}"
    )
}

fn load(fields: &str) -> Loaded {
    cluster::load("cluster.yaml", text(fields).as_bytes()).unwrap()
}

fn refusals(applied: &str, resource: &str) -> String {
    let refusals = resource::refusals(&load(applied).cluster, &load(resource).cluster);
    refusals.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
}

#[test]
fn every_field_of_the_schema_is_structural() {
    fn check(path: &str, schema: &Value) -> usize {
        let keys: Vec<&str> = schema.as_object().unwrap().keys().map(String::as_str).collect();
        assert!(
            schema["type"].is_string() || keys.contains(&"x-kubernetes-preserve-unknown-fields"),
            "{path}: {schema}"
        );
        assert!(!keys.iter().any(|key| ["$ref", "anyOf", "oneOf", "allOf", "const"].contains(key)), "{path}: {keys:?}");
        assert!(schema["type"] != "array" || keys.contains(&"items"), "{path}");
        let below = ["items", "additionalProperties"].into_iter().filter_map(|key| Some((key, schema.get(key)?)));
        let fields = schema["properties"].as_object().into_iter().flatten().map(|(name, field)| (name.as_str(), field));
        1 + below.chain(fields).map(|(name, field)| check(&format!("{path}.{name}"), field)).sum::<usize>()
    }
    let definition = resource::definition(&"demo".parse().unwrap());
    let schema = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    assert!(check("", schema) > 300);
    let spec = &schema["properties"]["spec"]["properties"];
    let names = |fields: &Value| fields.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert_eq!(names(spec), names(&cluster::schema()["definitions"]["Spec"]["properties"]));
    assert_eq!(names(&spec["provider"]["properties"]), ["local", "host", "ssh", "pull", "hetzner", "aws"]);
    assert_eq!(spec["runtime"]["enum"].as_array().unwrap().len(), 3);
    assert!(spec["nodes"]["additionalProperties"]["properties"]["kubelet"].is_object());
}

#[test]
fn a_file_goes_to_the_resource_as_written_and_comes_back_the_same() {
    let loaded =
        load("network: {kubeProxy: off}, pools: [{name: w, labels: {tier: 1.30}}], kubelet: {config: {maxPods: 9}}");
    let mut written = loaded.as_written();
    assert_eq!(written["spec"]["pools"], json!([{"name": "w", "labels": {"tier": "1.30"}}]));
    // As kubectl reads those two.
    written["spec"]["version"] = json!(1.34);
    written["spec"]["network"]["kubeProxy"] = json!(false);
    let back = resource::as_file(&written, &loaded.cluster.metadata);
    assert_eq!(cluster::load("", back.as_bytes()).unwrap().cluster, loaded.cluster);

    written["spec"]["pools"][0]["name"] = "cp".into();
    let bad = resource::as_file(&written, &loaded.cluster.metadata);
    assert!(
        resource::by_field(&cluster::load("", bad.as_bytes()).unwrap_err(), &bad)
            .starts_with("spec.pools.0.name: `cp` names")
    );
}

#[test]
fn a_field_that_runs_code_needs_its_allowance() {
    let edits = [
        ("flags", "kubelet: {flags: {v: 2}}"),
        ("flags", "kubelet: {config: {clusterDNS: []}}"),
        ("flags", "kubelet: {config: {staticPodURL: 'http://x'}}"),
        ("flags", "controlPlane: {apiServer: {flags: {anonymous-auth: true}}}"),
        ("flags", "nodes: {demo-cp-1: {containerd: {config: {imports: [/x]}}}}"),
        (
            "flags",
            "pools: [{name: w, count: 0, coredns: {config: {serverBlocks: x}}}], controlPlane: {runWorkloads: true}",
        ),
        ("files", "files: {flags: {content: x}}"),
        ("files", "controlPlane: {files: {featureGates: {from: /etc/shadow}}}"),
        ("artifacts", "artifacts: {mirror: 'https://x'}"),
        ("artifacts", "registries: {docker.io: {mirrors: ['https://x']}}"),
        ("artifacts", "addons: [{name: a, helm: {chart: 'oci://x/y', version: 1.0.0}}]"),
        ("artifacts", "addons: [{preset: ingress, helm: {repository: 'https://x'}}]"),
        ("artifacts", "addons: [{preset: ingress}]"),
        ("commands", "prepare: [id]"),
        ("commands", "system: {packages: [x]}"),
    ];
    for (kind, edit) in edits {
        let all_but = ["flags", "files", "artifacts", "commands"]
            .into_iter()
            .filter(|other| *other != kind)
            .collect::<Vec<_>>()
            .join(", ");
        let [others, own] = [all_but, kind.into()].map(|kinds| format!("operator: {{allow: [{kinds}]}}"));
        assert!(
            refusals(&others, &format!("{others}, {edit}")).contains(&format!("add {kind} to operator.allow")),
            "{edit}"
        );
        assert_eq!(refusals(&own, &format!("{own}, {edit}")), "", "{edit}");
        assert_eq!(refusals(edit, edit), "", "{edit}");
    }
    assert!(refusals("kubelet: {flags: {v: 2}}", "").starts_with("spec.kubelet.flags.v: "));
}

#[test]
fn a_privileged_add_on_needs_an_allowance() {
    let file = |allow: &str, privileged: bool| {
        format!("operator: {{allow: [{allow}]}}, addons: [{{name: a, manifests: [a], privileged: {privileged}}}]")
    };
    assert!(refusals(&file("", false), &file("", true)).contains("add commands to operator.allow"));
    assert_eq!(refusals(&file("commands", false), &file("commands", true)), "");
    let placed = |namespace: &str| format!("addons: [{{preset: local-path, helm: {{namespace: {namespace}}}}}]");
    assert!(refusals(&placed("storage"), &placed("tenant")).contains("add commands to operator.allow"));
}

#[test]
fn the_resource_cannot_widen_its_own_rights() {
    let everything = "operator: {allow: [flags, files, artifacts, commands], machines: true}";
    for edit in [
        "controlPlane: {count: 3}",
        "protected: true",
        "podSecurity: privileged",
        "network: {externalIPs: [0.0.0.0/0]}",
        "network: {trusted: [0.0.0.0/0]}",
        "network: {encryption: off}",
        "network: {allowMetadata: true}",
        "pools: [{name: w, allowJoin: true}]",
        "backup: {s3: {endpoint: 'https://x', bucket: b, accessKeyId: a, secretKeyFile: f}}",
        "pki: {ca: {certFile: a, keyFile: b}}",
    ] {
        assert!(refusals(everything, &format!("{everything}, {edit}")).contains("only the command line"), "{edit}");
    }
    assert!(
        refusals("operator: {paused: true}", everything)
            .starts_with("spec.operator.allow, spec.operator.machines: only the command line")
    );
    assert!(refusals("pools: [{name: w}]", "pools: [{name: w, count: 2}]").contains("may not make or delete machines"));
    assert_eq!(
        refusals(
            &format!("{everything}, pools: [{{name: w, prepare: [id]}}]"),
            &format!("{everything}, pools: [{{name: x, count: 9}}]")
        ),
        ""
    );
    let settings = "kubelet: {config: {maxPods: 9, evictionHard: {memory.available: 1Gi}}, featureGates: {A: true}}, pki: {leafLifetime: 1h}, \
        addons: [{preset: ingress, helm: {values: {a: b}}}], operator: {paused: true}, network: {isolateNamespaces: true}";
    assert_eq!(refusals("operator: {requireApproval: true}, addons: [{preset: ingress}]", settings), "");
}

#[test]
fn a_window_is_open_from_its_start_for_its_duration() {
    let operator =
        load("operator: {windows: [{start: '0 23 * * 6', duration: 3h}, {start: '30 12 1 * *', duration: 10m}]}")
            .cluster
            .spec
            .operator;
    let closed =
        |now: &str| operator.closed_until(format!("2026-{now}Z").parse().unwrap()).map(|opening| opening.to_string());
    assert_eq!(closed("03-07T22:59:59").unwrap(), "2026-03-07T23:00:00Z");
    assert_eq!([closed("03-07T23:00:00"), closed("03-08T01:59:59"), closed("04-01T12:35:00")], [None, None, None]);
    assert_eq!(closed("03-08T02:00:00").unwrap(), "2026-03-14T23:00:00Z");
    assert_eq!(load("").cluster.spec.operator.closed_until(jiff::Timestamp::UNIX_EPOCH), None);
    assert!(cluster::load("", text("operator: {windows: [{start: off, duration: 1h}]}").as_bytes()).is_err());
}

#[test]
fn every_field_that_takes_off_takes_it_without_quotes() {
    let definition = resource::definition(&"demo".parse().unwrap());
    assert!(!definition.to_string().contains(r#""off""#), "an enum of the resource would refuse false");

    let loaded = load("network: {encryption: off, dns: {runAs: off}}");
    let mut written = loaded.as_written();
    written["spec"]["network"] = json!({"encryption": false, "dns": {"runAs": false}});
    let back = resource::as_file(&written, &loaded.cluster.metadata);
    assert_eq!(cluster::load("", back.as_bytes()).unwrap().cluster, loaded.cluster);
}
