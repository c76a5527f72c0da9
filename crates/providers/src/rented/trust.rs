//! How a new machine and Kubestead come to know each other, with no first connection taken on trust.
//!
//! The user data gives the machine a host key whose public half is in its labels. Whoever runs on the machine can read user
//! data, so that key serves one login, which reads a key that the machine has made itself. The labels then name that one.

use anyhow::{Context, Result};
use base64::prelude::*;
use kubestead_spec::cloud_state::{Labels, label};
use kubestead_spec::layout::{AUTHORIZED_KEYS, KEY_MARK};
use kubestead_spec::{Secret, SshKey};
use kubestead_sys::process;
use serde_json::json;

use crate::Transport;

const FIRST: &str = "kubestead-first-login";
/// The most that a label holds, in whole bytes.
const PIECE: usize = 31;

pub(super) fn host_key(labels: &Labels) -> Option<String> {
    let pieces = (1..).map_while(|number| labels.get(&format!("{}{number}", label::HOST_KEY)));
    let blob = hex::decode(pieces.map(String::as_str).collect::<String>()).ok()?;
    Some(format!("{} {}", SshKey::kind_of(&blob)?, BASE64_STANDARD.encode(&blob)))
}

/// Replaces the one that they name. `line` is as in a `.pub` file.
pub(super) fn set_host_key(labels: &mut Labels, line: &str) -> Result<()> {
    let blob = line
        .split(' ')
        .nth(1)
        .and_then(|key| BASE64_STANDARD.decode(key).ok())
        .filter(|blob| SshKey::kind_of(blob).is_some());
    labels.retain(|key, _| !key.starts_with(label::HOST_KEY));
    let blob = blob.context("the host key cannot be read")?;
    labels.extend(
        (1..)
            .zip(blob.chunks(PIECE))
            .map(|(number, piece)| (format!("{}{number}", label::HOST_KEY), hex::encode(piece))),
    );
    Ok(())
}

fn marked(keys: &[String]) -> Vec<String> {
    keys.iter().map(|key| format!("{key} {KEY_MARK}")).collect()
}

/// With the first host key, which it puts into the labels. That is ECDSA, so that it can stand beside the lasting one.
pub(super) async fn user_data(labels: &mut Labels, logins: &[String]) -> Result<Secret> {
    let folder = crate::ssh::private_folder()?;
    let path = folder.path().join("key");
    let mut command = process::command("ssh-keygen", ["-q", "-t", "ecdsa", "-b", "256", "-N", "", "-C", FIRST, "-f"]);
    process::finish(command.arg(&path), &[], process::QUICK).await?;
    let (private, public) = (std::fs::read_to_string(&path)?, std::fs::read_to_string(path.with_extension("pub"))?);
    set_host_key(labels, &public)?;
    labels.insert(label::UNOPENED.into(), "true".into());
    let config = json!({
        "ssh_deletekeys": true,
        "ssh_keys": {"ecdsa_private": private, "ecdsa_public": public.trim()},
        "ssh_pwauth": false,
        "disable_root": false,
        "users": [{"name": "root", "ssh_authorized_keys": marked(logins)}],
    });
    Ok(Secret::new(format!("#cloud-config\n{}", kubestead_spec::yaml::to_string(&config))))
}

async fn run(transport: &Transport, script: &str, arguments: &[&str]) -> Result<String> {
    let reload = "reload() { systemctl try-reload-or-restart ssh || systemctl try-reload-or-restart sshd; }";
    let mut command = transport.shell(&format!("set -e; umask 077; cd /etc/ssh; {reload}\n{script}"), arguments, false);
    process::finish(&mut command, &[], process::QUICK * 20).await
}

/// Lets these keys in as root, and returns the machine's own host key. cloud-init ends first, since it may hold apt's lock.
pub(super) async fn open(transport: &Transport, logins: &[String]) -> Result<String> {
    let script = format!(
        r#"for _ in $(seq 1500); do [ -e /run/cloud-init/status.json ] && [ ! -e /run/cloud-init/result.json ] || break; sleep 0.2; done
        mkdir -p "$(dirname {AUTHORIZED_KEYS})"
        for line; do grep -qsxF "$line" {AUTHORIZED_KEYS} || printf '\n%s\n' "$line" >>{AUTHORIZED_KEYS}; done
        key=ssh_host_ed25519_key
        [ -s $key ] || {{ rm -f $key.new $key.new.pub; ssh-keygen -qt ed25519 -N '' -f $key.new; sync $key.new; mv $key.new.pub $key.pub; mv $key.new $key; }}
        sync $key . {AUTHORIZED_KEYS}; reload >&2; echo; ssh-keygen -yf $key"#
    );
    let said = run(transport, &script, &marked(logins).iter().map(String::as_str).collect::<Vec<_>>()).await?;
    Ok(said.trim_end().lines().last().unwrap_or_default().into())
}

/// So that no operator's client comes to trust it either.
pub(super) async fn retire_first_key(transport: &Transport) -> Result<()> {
    let script =
        format!("key=ssh_host_ecdsa_key; if grep -qs {FIRST} $key.pub; then rm -f $key; reload; rm $key.pub; fi");
    run(transport, &script, &[]).await.map(drop)
}
