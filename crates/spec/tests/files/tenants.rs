//! The fields that limit a cluster's users, beside flags that would undo them.

use kubestead_spec::Problems;
use kubestead_spec::cluster::{self, Loaded, PodSecurity};

const OWN_ADMISSION: &str = "controlPlane: {apiServer: {flags: {admission-control-config-file: /etc/own}}}";

fn load(fields: &str) -> Result<Loaded, Problems> {
    let text = format!(
        "apiVersion: kubestead.dev/v1\nkind: Cluster\nmetadata: {{name: demo}}\nspec: {{version: 1.34, provider: {{local: {{}}}}, {fields}}}"
    );
    cluster::load("cluster.yaml", text.as_bytes())
}

#[test]
fn settings_that_would_have_no_effect_are_refused() {
    let plugin = "controlPlane: {apiServer: {flags: {enable-admission-plugins: DenyServiceExternalIPs}}}";
    for (fields, cause) in [
        (format!("podSecurity: restricted, {OWN_ADMISSION}"), "would have no effect"),
        (format!("network: {{externalIPs: [192.0.2.0/24]}}, {plugin}"), "would deny the addresses"),
        ("network: {externalIPs: ['2001:db8::1/64']}".into(), "not the start of its range"),
    ] {
        let problems = format!("{:?}", load(&fields).err());
        assert!(problems.contains(cause), "{problems}");
    }
}

#[test]
fn a_file_with_its_own_admission_configuration_loads_with_a_warning() {
    let loaded = load(OWN_ADMISSION).unwrap();
    assert_eq!(loaded.cluster.pod_security(), PodSecurity::Privileged);
    assert!(loaded.warnings[0].contains("does not enforce Pod Security"));
    assert!(load(&format!("podSecurity: privileged, {OWN_ADMISSION}")).unwrap().warnings.is_empty());
}
