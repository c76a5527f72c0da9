//! `kubestead render`.

use std::os::unix::fs::PermissionsExt;

use kubestead_testkit::Cluster;
use serde_json::{Value, json};

const WORKER: &str = "binaries: {containerd: /o/containerd, runc: /o/runc, kubelet: /o/kubelet}, files: {/etc/k/token: {content: canary, private: true}}, \
    components: {containerd: {version: 2.1, sandboxImage: pause}, kubelet: {flags: {kubeconfig: /etc/k/conf, v: 1.10}, config: {maxPods: 9}}}";

fn user(body: &str) -> Cluster {
    let user = Cluster::new(env!("CARGO_BIN_EXE_kubestead"), json!({}));
    user.write("node.yaml", format!("apiVersion: kubestead.dev/v1\nkind: NodeSpec\nmetadata: {{name: n}}\nspec: {{version: 1.34.3, address: 192.0.2.1, {body}}}"));
    user
}

#[test]
fn a_worker_is_rendered_for_the_facts_of_another_host() {
    let user = user(WORKER);
    let mut facts = user.run(&["render", "node.yaml", "-o", "json"]).json()["facts"].take();
    for (v2, driver) in [(true, "systemd"), (false, "cgroupfs")] {
        facts["cgroupV2"] = v2.into();
        user.write("facts.json", facts.to_string());
        let said = user.run(&["render", "node.yaml", "--facts", "facts.json", "--to", driver, "-o", "json"]).ok();
        let read = |path: &str| std::fs::read_to_string(user.path(driver).join(path)).unwrap();
        let config: Value = serde_json::from_str(&read("etc/kubestead/kubelet.json")).unwrap();
        assert_eq!(
            json!([config["cgroupDriver"], config["maxPods"], config["kubeReserved"]]),
            json!([driver, 9, null])
        );
        let unit = read("etc/systemd/system/kubestead-kubelet.service");
        assert!(
            unit.contains("ExecStart=/o/kubelet") && unit.contains("--v=1.10") && !unit.contains("cluster file"),
            "{unit}"
        );
        assert!(read("etc/kubestead/containerd.toml").contains("version = 3") && !said.contains("canary"));
        assert_eq!(user.path(driver).join("etc/k/token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(user.path(driver).join("var/lib/kubestead/bin/runc").read_link().unwrap().to_str(), Some("/o/runc"));
    }
    user.run(&["render", "node.yaml", "--to", "systemd"]).fails(2, &["is not empty"]);
}

#[test]
fn a_fault_is_named_and_no_line_is_quoted() {
    for (old, new, words) in [
        ("kubelet: /o/kubelet", "kublet: /o/kubelet", "`binaries` has no kubelet"),
        ("/o/runc", "runc", "not a plain absolute path"),
        ("/etc/k/token", "/etc/../token", "not a plain absolute path"),
        ("/etc/k/token", "/etc/systemd/system/kubestead-kubelet.service", "of your own"),
        ("v: 1.10", "--v: 1", "no dashes"),
        ("v: 1.10", "config: /c", "written for you"),
        ("version: 2.1", "version: latest", "no version of containerd"),
        ("private:", "privat:", "did you mean `private`?"),
    ] {
        let said = user(&WORKER.replace(old, new)).run(&["render", "node.yaml"]).fails(2, &[words, "node.yaml:4:"]);
        assert!(!said.stderr.contains("canary"));
    }
}
