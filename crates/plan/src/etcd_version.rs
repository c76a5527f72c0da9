//! Keeps an adopted cluster's etcd from being downgraded below the version that kubeadm ran.

use kubestead_pki::Secrets;
use kubestead_spec::lock::Release;
use kubestead_spec::node::NodeSpec;
use kubestead_spec::survey::numbers;

use crate::Refusal;

/// Returns the numbers of the upstream release in a version, such as `3.5.16` for Debian's `3.5.16-4`.
pub(crate) fn release_of(version: &str) -> Vec<u32> {
    numbers(version).into_iter().take(3).collect()
}

/// Returns kubeadm's etcd version if a release must use it instead of its own. That is so if kubeadm's is newer. It is
/// also so if the minors differ and the adoption is not finished, since no node could roll back from a new minor.
pub fn etcd_instead<'a>(secrets: &'a Secrets, release: &Release) -> Option<&'a str> {
    let adopted = secrets.adopted.as_ref()?;
    let ours = release_of(release.binary("etcd")?.0);
    let theirs = release_of(&adopted.etcd);
    (ours < theirs || (!adopted.finished && ours.get(..2) != theirs.get(..2))).then_some(&adopted.etcd)
}

/// Refuses a spec whose etcd is older than the one that kubeadm ran, even if the lock names that version.
pub(crate) fn keep_etcd(secrets: &Secrets, spec: &NodeSpec) -> Result<(), Refusal> {
    match secrets.adopted.as_ref().zip(spec.binary("etcd")) {
        Some((adopted, ours)) if release_of(&ours.version) < release_of(&adopted.etcd) => Err(Refusal::new(
            format!("the cluster has run etcd {}, and cluster.lock has the older {}", adopted.etcd, ours.version),
            "nothing was changed; restore that file from git, or set `releases: []` in it",
        )),
        _ => Ok(()),
    }
}
