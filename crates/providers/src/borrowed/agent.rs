//! Getting the agent onto a host that has only a shell.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use kubestead_spec::layout::{self, ENROLMENT, OWNER, SEED, STATE, STORE};
use kubestead_spec::lock::Artifact;
use kubestead_spec::node::Component;
use kubestead_spec::survey::Owner;
use kubestead_sys::files::Record;

use crate::Transport;

const MARK: &str = "kubestead-agent: ";

/// Uploads the agent, and returns its path on the host. It first writes the ownership stamp unless the host has one,
/// and then sends only the part of the binary that the host lacks.
///
/// `announce` is called with the byte offset at which an upload starts.
pub async fn place_agent(
    transport: &Transport,
    owner: &Owner,
    (source, artifact): (&Path, Artifact),
    deadline: Duration,
    announce: impl Fn(u64),
) -> Result<String> {
    let hash = artifact.sha256;
    let cluster = owner.cluster;
    let stored = layout::stored(&hash, Component::Agent.binary());
    let partial = format!("{STORE}/{hash}.partial");
    let whole = format!(r#"set -e; umask 022; whole() {{ [ "$(sha256sum <"$1")" = "{hash}  -" ]; }}"#);
    // If two clusters claim a host at once, the hard link succeeds for only one of them.
    let claim = format!(
        r#"{whole}
mkdir -p {STATE}
stamp=$(cat)
if [ ! -s {OWNER} ] && [ ! -s {ENROLMENT} ]; then
  [ ! -e {OWNER} ] || [ -s {OWNER} ] || rm {OWNER}
  new={STATE}/.kubestead-$$; printf '%s\n' "$stamp" >$new; sync $new; ln $new {OWNER} || true; rm $new; sync {STATE}
fi
grep -qs {cluster} {OWNER} {ENROLMENT} || {{ echo 'another cluster has claimed it meanwhile' >&2; exit 1; }}
for path in {STORE}/{stored} {SEED}/{stored}; do
  if [ -x $path ] && whole $path; then echo "{MARK}$path"; exit; fi
done
echo "{MARK}$(stat -c %s {partial} 2>/dev/null || echo 0)""#
    );
    let said = transport.run(&["sh", "-c", &claim], &owner.to_bytes()?, deadline).await?;
    let found = said.rsplit_once(MARK).context("the host's shell did not run our script")?.1.trim();
    let Ok(received) = found.parse::<u64>() else { return Ok(found.into()) };

    let send = async |offset: u64| {
        announce(offset);
        let mut rest = File::open(source)?;
        rest.seek(SeekFrom::Start(offset))?;
        // To `cat`, a broken connection looks like the end of the file, and the bytes received until then must be kept.
        // A host may not notice the break for hours, so the next upload kills any `cat` that still writes to this file.
        // A file that is open for writing cannot be executed. Each upload therefore continues in a copy of the partial
        // file, and leaves the file alone if another upload has replaced it.
        let receive = format!(
            r#"{whole}
mkdir -p {STORE}/{hash}; touch {partial}; copy={STORE}/{hash}.copy
for process in /proc/[0-9]*; do
  if [ $process/fd/1 -ef {partial} ] && grep -qsx cat $process/comm; then kill ${{process#/proc/}} || true; fi
done
head -c {offset} {partial} >$copy; own=$(stat -c %i $copy); mv $copy {partial}; cat >>{partial}
[ "$(stat -c %i {partial})" = "$own" ] && [ "$(stat -c %s {partial})" -ge {} ] || {{ echo 'the upload broke off' >&2; exit 1; }}
whole {partial} || {{ rm {partial}; echo "{MARK}damaged"; exit; }}
chmod 755 {partial}; sync {partial}; mv {partial} {STORE}/{stored}"#,
            artifact.size
        );
        anyhow::Ok(!transport.feed(&receive, rest, deadline).await?.contains(MARK))
    };
    let arrived = send(received.min(artifact.size)).await? || (received > 0 && send(0).await?);
    arrived.then(|| format!("{STORE}/{stored}")).context("the agent arrived with another SHA-256")
}
