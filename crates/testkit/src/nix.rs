//! Runs real Nix with a separate store and separate settings. Nothing is built or fetched.

use std::path::Path;
use std::process::Command;

use serde_json::{Map, Value, json};

use crate::{Output, run};

fn nix(program: &str, store: &str, arguments: &[&str]) -> Output {
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(program);
    command.envs(["HOME", "NIX_CONF_DIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"].map(|name| (name, home.path())));
    command.args(["--store", store, "--option", "build-users-group", "", "--option", "fsync-metadata", "false"]);
    run(command.args(arguments), &[])
}

/// Copies a folder into the Nix store below `root`, and returns its path on a host that has that store at /nix/store.
pub fn add(root: &Path, folder: &Path) -> String {
    nix("nix-store", root.to_str().unwrap(), &["--add", folder.to_str().unwrap()]).ok()
}

/// Evaluates the flake's module. `given` is the Nix text of `services.kubestead`, and `store` stands for nixpkgs.
pub fn system(store: &Map<String, Value>, given: &str) -> Output {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../kubestead/tests/nixos/system.nix");
    let store = json!(store).to_string();
    nix(
        "nix-instantiate",
        "dummy://",
        &["--eval", "--strict", "--json", file, "--argstr", "store", &store, "--arg", "given", given],
    )
}
