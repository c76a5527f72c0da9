//! Runs from the wrong folder, or from the wrong time.

use std::fs;

use kubestead_testkit::faults::BEYOND_THE_LEASE;
use kubestead_testkit::{long, run, workload};
use serde_json::json;

use super::Scene;

fn label(scene: &Scene, value: &str) -> serde_json::Value {
    let mut edit = scene.pools(&["w", "db"]);
    edit["pools"][0]["labels"] = json!({"team": value});
    edit
}

fn assert_label(scene: &Scene, value: &str) {
    scene.cluster.kubectl(&format!("wait --for=condition=Ready node -l team={value}")).ok();
}

fn git(scene: &Scene, script: &str) {
    let git = "git() { command git -c user.name=t -c user.email=t@example.com -c commit.gpgSign=false \"$@\"; }";
    run(scene.cluster.as_user("sh".as_ref()).args(["-ec", &format!("{git}; {script}")]), &[]).ok();
}

/// Returns every command that changes something, except `restore`.
fn commands(scene: &Scene) -> [String; 7] {
    let control_plane_node = scene.cluster.node("cp-1");
    let worker = scene.cluster.node("w-1");
    [
        "apply".into(),
        "destroy".into(),
        "rotate encryption".into(),
        "kubeconfig --revoke".into(),
        format!("replace {worker}"),
        format!("reboot {worker}"),
        format!("etcd rebuild {control_plane_node}"),
    ]
}

pub fn a_stale_folder_undoes_nothing(scene: &mut Scene) {
    let stale = scene.copy("stale");
    scene.cluster.edit(label(scene, "red"));
    scene.cluster.apply();
    scene.yes("backup create --to saved").ok();
    for command in commands(scene).into_iter().chain(["restore saved".into()]) {
        scene.yes(&format!("{command} -f {stale}")).fails(1, &["behind", " on ", "spec.pools.w.labels", "--overwrite"]);
    }
    assert_label(scene, "red");
    scene.yes(&format!("apply --overwrite -f {stale}")).ok();
    scene.yes("apply").fails(1, &["behind"]);
    scene.yes("apply --overwrite").ok();
    scene.assert_canary();
}

pub fn a_job_that_never_commits_the_lock_goes_by_git(scene: &mut Scene) {
    scene.copy("repository");
    git(scene, "cd repository; git init -q; git add .; git commit -qm one");
    for team in ["green", "blue"] {
        scene.cluster.edit(label(scene, team));
        git(
            scene,
            &format!(
                "cp cluster.yaml repository; git -C repository commit -qam {team}; git clone -q repository {team}"
            ),
        );
        scene.yes(&format!("apply -f {team}/cluster.yaml")).ok();
    }
    // An old job is run again.
    git(scene, "git -C green checkout -q .");
    scene.yes("apply -f green/cluster.yaml").fails(1, &["behind", "from the commit"]);
    assert_label(scene, "blue");
    // The user's own folder has an old lock, but the same files.
    assert_eq!(scene.cluster.apply(), [""; 0]);
}

pub fn a_copied_folder_wipes_nothing(scene: &mut Scene) {
    let spare = scene.servers.entries([scene.control_plane_nodes + 2]);
    let staging = scene.edited_copy("staging", json!({"controlPlane": {"hosts": spare}, "pools": null}));
    for command in commands(scene).into_iter().chain(["restore saved".into()]) {
        scene.yes(&format!("{command} -f {staging}")).fails(1, &["shares no host", &scene.servers.address(0)]);
    }
    scene.assert_canary();
}

pub fn another_provider_founds_nothing(scene: &mut Scene) {
    let local = json!({"provider": {"ssh": null, "local": {"offline": true}}, "controlPlane": null, "pools": null});
    let elsewhere = scene.edited_copy("elsewhere", local);
    let place = scene.servers.address(0);
    for command in ["plan", "apply"] {
        scene.yes(&format!("{command} -f {elsewhere}")).fails(1, &[&place, "kubestead restore", "--start-over"]);
    }
    scene.yes(&format!("destroy -f {elsewhere}")).fails(1, &[&place, "--cluster-id"]);
    let anew = scene.yes(&format!("plan --start-over -f {elsewhere}")).ok();
    assert!(anew.contains("generate-secrets") && anew.contains("found-cluster"), "{anew}");
    scene.assert_canary();
}

pub fn a_command_leaves_an_edit_to_apply(scene: &mut Scene) {
    let mut edit = json!({"pools": [], "kubelet": {"flags": {"v": 3}}});
    edit["pools"] = json!([scene.pools(&["w", "db"])["pools"][1]]);
    let pids = scene.cluster.pids();
    scene.cluster.with_edit(edit, |cluster| {
        cluster.run(&["kubeconfig", "--revoke", "--yes"]).fails(0, &["leaves that to `kubestead apply`"]);
        if long() {
            cluster.run(&["rotate", "encryption", "--yes"]).ok();
        }
    });
    assert!(scene.cluster.restarted_since(&pids).iter().all(|unit| !unit.ends_with("kubelet")));
    assert_eq!(scene.cluster.plan(), [""; 0]);
    scene.assert_canary();
}

pub fn a_suspended_run_does_nothing_more(scene: &mut Scene) {
    // A budget holds the drain up until the run has been stopped.
    let node = scene.cluster.node("w-1");
    let selector = json!({"matchLabels": {"app": "anchor"}});
    let budget = json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "anchor"}, "spec": {"minAvailable": 1, "selector": selector}});
    scene.cluster.create(&[workload::pod("anchor", Some(&node), "exec busybox sleep 1d"), budget]);
    scene.cluster.kubectl("wait --for=condition=Ready pod/anchor --timeout=240s").ok();
    let only_db = json!({"pools": [scene.pools(&["w", "db"])["pools"][1]]});
    // Both runs start from one commit, so the history of each has what the other applies.
    let desk = scene.copy("desk");
    git(scene, "cd desk; git init -q; git add .; git commit -qm one");
    let laptop = scene.edited_copy("laptop", only_db);
    git(scene, "cp -r desk/.git laptop");
    let mut sleeper = scene.cluster.start(&["apply", "--yes", "-f", &laptop, "--delete", &format!("Node/{node}")]);
    sleeper.await_line("cannot be evicted");
    sleeper.suspend();
    std::thread::sleep(BEYOND_THE_LEASE);

    scene.yes(&format!("apply --overwrite -f {desk}")).fails(0, &["uncordon-node"]);
    scene.cluster.kubectl("delete pdb anchor").ok();
    sleeper.resume();
    let (code, said) = sleeper.finish();
    assert!(code == Some(1) && said.contains("plans again") && said.contains("behind"), "{said}");
    scene.cluster.in_pod("anchor", "true").ok();
    assert_eq!(scene.cluster.plan(), [""; 0]);
    scene.assert_canary();
}

pub fn destroy_clears_the_record(scene: &mut Scene) {
    let lock = scene.cluster.path("cluster.lock");
    let colleague = scene.copy("colleague");
    assert!(fs::read_to_string(&lock).unwrap().contains("founded:"));
    scene.yes("destroy").ok();
    assert!(!fs::read_to_string(&lock).unwrap().contains("founded:"));
    assert!(scene.cluster.plan().contains(&"found-cluster cluster".into()));

    scene.yes(&format!("destroy -f {colleague}")).fails(1, &["--cluster-id"]);
    scene.yes(&format!("destroy -f {colleague} --cluster-id {}", scene.cluster.secrets().cluster_id)).ok();
    scene.yes(&format!("destroy -f {colleague}")).ok();
}
