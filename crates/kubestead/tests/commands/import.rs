//! `kubestead import`, as a user runs it.

use kubestead_testkit::Cluster;
use serde_json::json;

#[test]
fn import_prints_a_valid_file_and_reports_the_rest_without_secrets() {
    let user = Cluster::new(env!("CARGO_BIN_EXE_kubestead"), json!({}));
    user.write("hosts.ini", "[kube_control_plane]\na ansible_password=hunter2\n");
    let import = |more: &[&str]| user.run(&[&["import", "hosts.ini", "-f", "absent.yaml"], more].concat());
    let done = import(&["--name", "lab", "--version", "1.32"]);
    assert!(done.stderr.contains("warning: ansible_password: ") && !done.stderr.contains("hunter2"), "{}", done.stderr);
    user.write("new.yaml", done.ok());
    assert!(user.run(&["validate", "-f", "new.yaml"]).ok().contains("lab runs Kubernetes 1.32"));
    let result = import(&["-o", "json"]).json();
    assert_eq!(result["cluster"]["spec"]["controlPlane"]["hosts"], json!([{"name": "a", "address": "a"}]));
    assert_eq!(result["notCarried"][0]["setting"], "kube_version");
    import(&["--claim"]).fails(2, &["--claim is for Terraform"]);

    user.write("hosts.ini", "[kube_control_plane]\na ansible_password='hunter2\n");
    let refusal = import(&["-o", "json"]).fails(2, &["hosts.ini:2:1", "not closed", "help: close it"]);
    assert!(!(refusal.stdout + &refusal.stderr).contains("hunter2"));
    user.run(&["import", "absent.ini"]).fails(2, &["cannot read absent.ini"]);
}
