//! Refusing keys and passwords that lie unencrypted where the next `git add` would take them.

use std::path::Path;

use kubestead_plan::{Desired, Refusal};
use kubestead_spec::cluster::{Cluster, Provider};
use kubestead_spec::{shell_quote, yaml};
use kubestead_sys::files;

use super::home::Home;
use super::text_file::MAX_BYTES;
use super::{Workspace, text_file};
use crate::git;

/// The suffixes of the fields that name a key or password file. Any other field's file counts if it holds a private
/// key.
const SECRET_FIELDS: [&str; 4] = [".keyFile", ".passwordFile", ".secretKeyFile", ".credentialsFile"];

const PRIVATE_KEY: &str = "PRIVATE KEY-----";

/// The start of the base64 text of an OpenSSH key whose cipher is `none`.
const PLAIN_OPENSSH_KEY: &str = "b3BlbnNzaC1rZXktdjEAAAAABG5vbmU";

/// Returns the files that are read with [`text_file::text`], each with the path of its field.
fn candidates(cluster: &Cluster) -> Vec<(String, &str)> {
    let mut candidates = cluster.named_files();
    let addons = cluster.spec.addons.iter().enumerate().map(|(index, addon)| (format!("addons.{index}"), &addon.helm));
    for (block, chart) in addons.chain([("network".into(), &cluster.spec.network.helm)]) {
        if let Some(file) = chart.as_ref().and_then(|chart| chart.password_file.as_ref()) {
            candidates.push((format!("spec.{block}.helm.passwordFile"), file));
        }
    }
    candidates
}

/// Returns a file's text, or `None` if it cannot be read. Such a file is refused later, where it is needed.
fn content(path: &Path) -> Option<String> {
    Some(yaml::decode(&files::read_plain_up_to(path, MAX_BYTES).ok()?).ok()?.to_string())
}

fn is_plain_secret(field: &str, text: &str) -> bool {
    let is_secret = SECRET_FIELDS.iter().any(|end| field.ends_with(end)) || text.contains(PRIVATE_KEY);
    is_secret && !text.trim().is_empty() && text_file::sops_document(text).is_none()
}

/// Whether a text is a private key for SSH that has no passphrase.
fn is_plain_login_key(text: &str) -> bool {
    if text.contains("OPENSSH PRIVATE KEY") {
        text.contains(PLAIN_OPENSSH_KEY)
    } else {
        text.contains(PRIVATE_KEY) && !text.contains("ENCRYPTED")
    }
}

/// Returns the recipients as `sops` takes them: those of the secrets file, or else that of the user's own key.
fn recipients(home: &Home, desired: &Desired) -> Option<String> {
    if !desired.recipients.is_empty() {
        return Some(shell_quote(&desired.recipients.join(",")));
    }
    home.keyring().ok()?.recipient()
}

/// Returns a path quoted for the shell. Symbolic links are resolved, since the target is the file that git would take.
fn quoted(path: &Path) -> String {
    shell_quote(&path.canonicalize().unwrap_or_else(|_| path.to_owned()).to_string_lossy())
}

/// Says how to encrypt a file with sops. Before the first `apply` there may be no age key for that.
fn way_to_encrypt(home: &Home, desired: &Desired, path: &Path) -> String {
    match (recipients(home, desired), home.age_key_path()) {
        (Some(recipients), _) => format!(
            "encrypt it with `sops encrypt --age {recipients} --input-type binary --output-type binary --in-place {}`",
            quoted(path)
        ),
        (None, keys) => format!(
            "save a key from `age-keygen` as {}, and run this again for the `sops encrypt` command",
            keys.map_or("the file that SOPS_AGE_KEY_FILE names".into(), |keys| keys.display().to_string())
        ),
    }
}

fn refusal(field: &str, name: &str, way_to_encrypt: &str) -> Refusal {
    Refusal::new(
        format!("{name} holds a secret in plain text, and git tracks it or does not ignore it"),
        format!(
            "{way_to_encrypt}, or move it out of git's sight. If it is staged, stage it again afterwards. If it was \
             ever committed, replace the secret"
        ),
    )
    .at(field)
}

/// Returns a refusal for each key or password file that git could commit in plain text.
pub(super) fn refusals(workspace: &Workspace, desired: &Desired) -> Vec<Refusal> {
    let cluster = &workspace.file.cluster;
    let mut refusals = Vec::new();
    for (field, name) in candidates(cluster) {
        let path = workspace.resolve(name);
        if content(&path).is_some_and(|text| is_plain_secret(&field, &text)) && git::would_commit(&path) {
            refusals.push(refusal(&field, name, &way_to_encrypt(&workspace.home, desired, &path)));
        }
    }
    // OpenSSH reads this key itself and cannot decrypt sops files, so the key needs a passphrase instead.
    if let Provider::Ssh(ssh) = &cluster.spec.provider
        && let Some(name) = &ssh.key_file
    {
        let path = workspace.resolve(name);
        if content(&path).is_some_and(|text| is_plain_login_key(&text)) && git::would_commit(&path) {
            let way_to_encrypt = format!("encrypt it with `ssh-keygen -p -f {}`", quoted(&path));
            refusals.push(refusal("spec.provider.ssh.keyFile", name, &way_to_encrypt));
        }
    }
    refusals
}
