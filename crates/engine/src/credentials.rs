//! Client certificates for the API, made on demand and stored nowhere.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use kubestead_kubeapi::Credential;
use kubestead_pki::{Key, Profile, Secrets};
use kubestead_spec::node::Authority;

/// The lifetime of a certificate that stays in memory. It is long enough for a watch or a port-forward that runs all
/// day.
pub(crate) const IN_MEMORY: Duration = Duration::from_secs(24 * 3600);

pub fn issue(secrets: &Secrets, profile: &Profile, lifetime: Duration) -> Result<Credential> {
    let key = Key::generate()?;
    let certificate =
        secrets.signer(Authority::Kubernetes)?.sign(profile, &key.public(), Timestamp::now(), lifetime)?;
    Ok(Credential { certificate, key: key.pem().clone() })
}

/// Issues the engine's own credential, which never leaves this process. It needs no role binding, so it can create the
/// first binding and restore a deleted one.
pub fn for_engine(secrets: &Secrets) -> Result<Credential> {
    issue(secrets, &Profile::client("kubestead", Some("system:masters")), IN_MEMORY)
}

pub fn for_admin(secrets: &Secrets, lifetime: Duration) -> Result<Credential> {
    issue(secrets, &Profile::client("kubestead-admin", Some(&secrets.admin_group())), lifetime)
}
