//! Signs certificates on a control-plane node.

use anyhow::{Context, Result};
use jiff::Timestamp;
use kubestead_pki::{Profile, Signer};
use kubestead_spec::node::{Leaf, NodeSpec};
use kubestead_spec::{Interval, PublicKey, Secret, layout};

/// Signs a certificate with the CA in a control-plane node's own generation. The certificate gets the lifetime that the
/// generation sets, or `limit` if that is shorter.
pub(crate) fn issue(
    spec: &NodeSpec,
    leaf: Leaf,
    profile: &Profile,
    key: &PublicKey,
    limit: Option<Interval>,
) -> Result<String> {
    let authority = leaf.authority();
    let issuer =
        spec.file(&authority.trust_path()).zip(spec.file(&authority.key_path())).zip(spec.certificates.as_ref());
    let ((trust, signing_key), certificates) = issuer.context("this node holds no signing key")?;
    let signer = Signer::new(trust, &Secret::new(signing_key))?;
    let bridge = if leaf == Leaf::ApiServer { spec.file(layout::BRIDGE).unwrap_or_default() } else { "" };
    let lifetime = limit.map_or(certificates.lifetime, |limit| limit.min(certificates.lifetime));
    Ok(signer.sign(profile, key, Timestamp::now(), lifetime.duration())? + bridge)
}
