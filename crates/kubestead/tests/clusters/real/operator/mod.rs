//! A cluster that is changed by `kubectl apply` alone.

pub mod holding;
pub mod rolling;

use std::fs;

use kubestead_testkit::{Cluster, Output, Suite, eventually, scenario_test, scenarios};
use serde_json::{Value, json};

/// Edits the file, and gives it to kubectl.
pub fn commit(cluster: &mut Cluster, patch: Value) {
    cluster.edit(patch);
    cluster.kubectl("apply -f cluster.yaml").ok();
}

pub fn resource(cluster: &Cluster) -> Output {
    cluster.kubectl(&format!("get cluster {} -o json", cluster.name))
}

pub fn annotate(cluster: &Cluster, annotation: &str) {
    cluster.kubectl(&format!("annotate --overwrite cluster {} kubestead.dev/{annotation}", cluster.name)).ok();
}

/// Waits for a status that is of the present generation, and returns it. The state and the message are one text.
#[track_caller]
pub fn await_status(cluster: &Cluster, words: &[&str]) -> Value {
    eventually(&format!("{words:?}"), || {
        let found: Value = serde_json::from_str(&resource(cluster).result()?).unwrap();
        let (status, ready) = (&found["status"], &found["status"]["conditions"][0]);
        let said = format!("{} {}", ready["reason"], ready["message"].as_str().unwrap_or_default());
        let fits = status["observedGeneration"] == found["metadata"]["generation"]
            && words.iter().all(|word| said.contains(word));
        if fits {
            Ok(status.clone())
        } else {
            Err(format!(
                "{status}\n{}",
                cluster.kubectl("get events --field-selector involvedObject.kind=Cluster").stdout
            ))
        }
    })
}

pub fn pool(more: Value) -> Value {
    let mut pool = json!({"name": "w", "count": 1});
    pool.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    json!({"pools": [pool]})
}

pub fn addons(colour: &str) -> Value {
    let chart = json!({"chart": "site", "valuesFiles": ["values.yaml"], "values": {"colour": colour}});
    json!({"addons": [{"name": "notes", "manifests": ["notes.yaml"]}, {"name": "site", "helm": chart}]})
}

/// Returns a cluster with an add-on of each kind, and an operator that has converged.
pub fn operated(patch: Value) -> Cluster {
    let mut cluster = crate::cluster(json!({"operator": {"enabled": true}}));
    [pool(json!({})), addons("red"), patch].into_iter().for_each(|patch| cluster.edit(patch));
    let map = "apiVersion: v1\nkind: ConfigMap\n";
    cluster.write("notes.yaml", format!("{map}metadata: {{name: notes}}\n"));
    cluster.write("values.yaml", "shade: dark\n");
    cluster.write("site/Chart.yaml", "apiVersion: v2\nname: site\nversion: 1.0.0\n");
    cluster.write(
        "site/templates/all.yaml",
        format!("{map}metadata: {{name: site}}\ndata:\n  colour: {{{{ .Values.shade }}}}-{{{{ .Values.colour }}}}\n"),
    );
    let planned = cluster.plan();
    assert_eq!(cluster.apply(), planned);
    await_status(&cluster, &["Converged"]);
    cluster
}

fn the_file_is_the_resource_and_both_drivers_agree(cluster: &Cluster) {
    let table = cluster.kubectl("get clusters").ok();
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split_whitespace().take(7).collect()).collect();
    assert_eq!(rows[0], ["NAME", "READY", "STATE", "VERSION", "NODES", "STEPS", "LEADER"]);
    assert_eq!(rows[1], [&cluster.name, "True", "Converged", "1.33.4", "4/4", "0", &cluster.node("cp-1")]);
    assert!(cluster.kubectl("explain clusters.spec.pools.labels").ok().contains("Labels for each Node"));

    let before = resource(cluster).json()["metadata"]["resourceVersion"].clone();
    let pids = cluster.pids();
    assert_eq!(cluster.apply(), [""; 0]);
    assert_eq!((&resource(cluster).json()["metadata"]["resourceVersion"], cluster.pids()), (&before, pids));

    let file = fs::read_to_string(cluster.path("cluster.yaml")).unwrap();
    let send = |text: String| cluster.kubectl_with(&["apply", "--dry-run=server", "-f", "-"], &text);
    send(format!("{file}  backup: {{schedule: off}}\n  network: {{kubeProxy: off}}\n").replace("\"1.33.4\"", "1.33"))
        .ok();
    send(format!("{file}  rollout: {{maxUnavailble: 1}}\n")).fails(1, &["unknown field", "maxUnavailble"]);
    send(file.replace(&cluster.name, "other")).fails(1, &["this cluster is named"]);
}

scenario_test! { #[ignore = "needs containers"] the_resource_drives_the_cluster = suite }

fn suite() -> Suite<Cluster> {
    scenarios! { Suite::in_turn(set_up) =>
        the_file_is_the_resource_and_both_drivers_agree,
        holding::what_could_run_code_on_hosts_is_refused,
        holding::a_plan_waits_for_its_approval_its_window_and_the_end_of_a_pause,
        rolling::add_ons_follow_with_what_apply_has_uploaded,
        #[long] rolling::a_new_leader_goes_on_with_an_upgrade_and_a_flag,
        #[needs(a_plan_waits_for_its_approval_its_window_and_the_end_of_a_pause)]
        holding::apply_undoes_an_edit_only_when_told_to,
        holding::deleting_the_resource_deletes_nothing,
    }
}

fn set_up() -> Cluster {
    let operator = json!({"allow": ["flags"], "versions": ["1.34.3"]});
    operated(json!({"version": "1.33.4", "controlPlane": {"count": 3}, "operator": operator}))
}
