//! The files that a node writes, for each minor of Kubernetes.

use std::fmt::Write as _;

use kubestead_render::{Rendered, render};
use kubestead_spec::Version;

use super::assert_golden;
use crate::world::{FIVE, World, name, server_facts};

fn rendered(world: &World, node: &str) -> Rendered {
    render(world.observed.spec(&name(node)).unwrap(), &server_facts()).unwrap()
}

#[test]
fn each_minor_renders_as_recorded() {
    for minor in Version::OLDEST_MINOR..=Version::NEWEST_TESTED.minor {
        let world = World::running(&format!("version: 1.{minor}.3, {FIVE}"));
        let control_plane = rendered(&world, "demo-cp-1");
        let mut text = String::new();
        for (path, file) in &control_plane.files {
            writeln!(text, "==> control plane {path}\n{}", file.content()).unwrap();
        }
        for (path, file) in &rendered(&world, "demo-web-1").files {
            if control_plane.files.get(path) == Some(file) {
                writeln!(text, "==> worker {path} is the same").unwrap();
            } else {
                writeln!(text, "==> worker {path}\n{}", file.content()).unwrap();
            }
        }
        assert_golden(&format!("rendering-1.{minor}"), &text);
    }
}
