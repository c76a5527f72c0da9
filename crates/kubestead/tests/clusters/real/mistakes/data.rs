//! Edits that would take the canary away.

use serde_json::json;

use super::{Scene, addon};

pub fn a_node_with_data_stays_through_each_edit(scene: &mut Scene) {
    let node = scene.cluster.node("db-1");
    let words =
        [&format!("--delete Node/{node}"), "volume canary, of the claim default/shop-data", "pod default/keeper"];
    // The pool has been dropped, and the end of the file is missing.
    for edit in [scene.pools(&["w"]), json!({"pools": null, "addons": null})] {
        scene.cluster.with_edit(edit, |cluster| {
            let shown = cluster.run(&["plan"]).ok();
            assert!(shown.contains("wipe-host") && shown.contains(words[0]), "{shown}");
            cluster.run(&["apply", "--yes"]).fails(1, &words)
        });
    }
    // The pool has been renamed, and its host goes by the new name or by none.
    let renamed = scene.cluster.with_edit(scene.pools(&["w", "data"]), |cluster| cluster.run(&["apply", "--yes"]));
    assert!(renamed.code != Some(0) && renamed.stderr.contains(&node), "{}", renamed.stderr);
    scene.yes(&format!("replace {node}")).fails(1, &words);
    scene.assert_canary();
}

pub fn a_renamed_add_on_keeps_its_data(scene: &mut Scene) {
    let renamed = scene.cluster.with_edit(addon("store"), |cluster| cluster.run(&["apply", "--yes"]));
    assert!(renamed.stderr.contains("--delete Addon/shop"), "{}", renamed.stderr);
    scene.cluster.kubectl("get pvc store-data").fails(1, &["not found"]);
    scene.cluster.apply();
    scene.assert_canary();
}

pub fn protection_is_not_lifted_by_the_edit_that_needs_it_lifted(scene: &mut Scene) {
    scene.cluster.with_edit(json!({"protected": true}), |cluster| cluster.apply());
    scene.yes("destroy").fails(1, &["is protected", "--unprotect"]);
    let title = format!("Node/{}", scene.cluster.node("db-1"));
    scene.cluster.with_edit(scene.pools(&["w"]), |cluster| {
        cluster.run(&["apply", "--yes", "--delete", &title]).fails(1, &["protected by the file that was last applied"])
    });
    scene.cluster.apply();
    scene.assert_canary();
}

pub fn a_node_goes_by_name(scene: &mut Scene) {
    scene.cluster.edit(scene.pools(&["w"]));
    let done = scene.yes(&format!("apply --delete Node/{}", scene.cluster.node("db-1")));
    let address = scene.servers.address(scene.control_plane_nodes + 1);
    assert!(done.stderr.lines().any(|line| line.contains("wipe-host") && line.contains(&address)), "{}", done.stderr);
    assert!(!done.fails(0, &[]).stderr.contains("names nothing"));
    assert_eq!(scene.cluster.nodes().len(), scene.control_plane_nodes + 1);
}
