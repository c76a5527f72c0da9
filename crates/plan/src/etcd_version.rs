//! Keeping etcd from going back behind the one that kubeadm ran.

use kubestead_pki::Secrets;
use kubestead_spec::lock::Release;
use kubestead_spec::node::NodeSpec;
use kubestead_spec::survey::numbers;

use crate::Refusal;

/// As in `3.5.16` for Debian's `3.5.16-4`.
pub(crate) fn release_of(version: &str) -> Vec<u32> {
    numbers(version).into_iter().take(3).collect()
}

/// The etcd that a release must take in the place of its own: kubeadm's, where that is newer. A new minor waits
/// until the adoption is finished too, since no node could go back from it.
pub fn etcd_instead<'a>(secrets: &'a Secrets, release: &Release) -> Option<&'a str> {
    let adopted = secrets.adopted.as_ref()?;
    let (ours, theirs) = (release_of(release.binary("etcd")?.0), release_of(&adopted.etcd));
    (ours < theirs || (!adopted.finished && ours.get(..2) != theirs.get(..2))).then_some(&adopted.etcd)
}

/// Whatever the lock says.
pub(crate) fn keep_etcd(secrets: &Secrets, spec: &NodeSpec) -> Result<(), Refusal> {
    match secrets.adopted.as_ref().zip(spec.binary("etcd")) {
        Some((adopted, ours)) if release_of(&ours.version) < release_of(&adopted.etcd) => Err(Refusal::new(
            format!("the cluster has run etcd {}, and cluster.lock has the older {}", adopted.etcd, ours.version),
            "nothing was changed; restore that file from git, or set `releases: []` in it",
        )),
        _ => Ok(()),
    }
}
