//! Establishes trust between Kubestead and a new machine, without trusting a host key on first use.
//!
//! The user data gives the machine a first host key, whose public half is in the machine's labels. Anything that runs
//! on the machine can read the user data, so that key serves for only one login. That login reads a host key that the
//! machine has made itself, which then replaces the first key in the labels.

use anyhow::{Context, Result};
use base64::prelude::*;
use kubestead_spec::cloud_state::{Labels, label};
use kubestead_spec::layout::{AUTHORIZED_KEYS, KEY_MARK};
use kubestead_spec::{Secret, SshKey};
use kubestead_sys::process;
use serde_json::json;

use crate::Transport;

const FIRST: &str = "kubestead-first-login";
/// The largest number of bytes that fit in one label as hex digits.
const PIECE: usize = 31;

pub(super) fn host_key(labels: &Labels) -> Option<String> {
    let pieces = (1..).map_while(|number| labels.get(&format!("{}{number}", label::HOST_KEY)));
    let blob = hex::decode(pieces.map(String::as_str).collect::<String>()).ok()?;
    Some(format!("{} {}", SshKey::kind_of(&blob)?, BASE64_STANDARD.encode(&blob)))
}

/// Replaces the host key in the labels. `line` has the format of a `.pub` file.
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

/// Returns the user data with a new first host key, and puts the key's public half into the labels. The key is ECDSA,
/// so that it can exist beside the permanent Ed25519 key.
pub(super) async fn user_data(labels: &mut Labels, logins: &[String]) -> Result<Secret> {
    let folder = crate::ssh::private_folder()?;
    let path = folder.path().join("key");
    let mut command = process::command("ssh-keygen", ["-q", "-t", "ecdsa", "-b", "256", "-N", "", "-C", FIRST, "-f"]);
    process::finish(command.arg(&path), &[], process::QUICK).await?;
    let private = std::fs::read_to_string(&path)?;
    let public = std::fs::read_to_string(path.with_extension("pub"))?;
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

/// Authorises these keys to log in as root, and returns the machine's own host key. It first waits for cloud-init to
/// finish, since cloud-init may hold apt's lock.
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

/// Deletes the first host key from the machine, so that no administrator's SSH client comes to trust it either.
pub(super) async fn retire_first_key(transport: &Transport) -> Result<()> {
    let script =
        format!("key=ssh_host_ecdsa_key; if grep -qs {FIRST} $key.pub; then rm -f $key; reload; rm $key.pub; fi");
    run(transport, &script, &[]).await.map(drop)
}
