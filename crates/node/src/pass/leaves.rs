//! The node's certificates. Their keys are made here and never leave.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use kubestead_pki::{Certificate, Key, Profile, Signer, Unfit};
use kubestead_protocol::{CertificateStatus, Request, Response};
use kubestead_spec::node::{Leaf, NodeSpec};
use kubestead_spec::{PublicKey, Secret};
use kubestead_sys::files;

use super::Findings;
use crate::{Agent, Root, peers};

/// Signs with the authority in a control-plane node's own generation.
pub(crate) fn issue(spec: &NodeSpec, leaf: Leaf, profile: &Profile, key: &PublicKey) -> Result<String> {
    let authority = leaf.authority();
    let held = spec.file(&authority.trust_path()).zip(spec.file(&authority.key_path())).zip(spec.certificates.as_ref());
    let ((trust, signing_key), certificates) = held.context("this node holds no signing key")?;
    let signer = Signer::new(trust, &Secret::new(signing_key))?;
    Ok(signer.sign(profile, key, Timestamp::now(), certificates.lifetime.duration())?)
}

struct Slot {
    leaf: Leaf,
    profile: Profile,
    key: PublicKey,
    signer: Certificate,
}

impl Slot {
    /// A renewal keeps the key, so that no reader can find a new key beside an old certificate.
    fn open(root: &Root, spec: &NodeSpec, leaf: Leaf, api_names: &[String]) -> Result<Self> {
        let path = root.at(leaf.key_path());
        let found = files::read(&path)?.and_then(|pem| Key::parse(&Secret::new(String::from_utf8_lossy(&pem))).ok());
        let key = found.map_or_else(Key::generate, Ok)?;
        files::ensure(&path, key.pem().expose(), files::PRIVATE)?;
        let trust = leaf.authority().trust_path();
        let signer = Certificate::parse(spec.file(&trust).with_context(|| format!("the generation lacks {trust}"))?)?;
        Ok(Self { leaf, profile: Profile::of(leaf, &spec.name, spec.address, api_names), key: key.public(), signer })
    }

    fn on_disk(&self, root: &Root) -> Option<Certificate> {
        Certificate::parse(&std::fs::read_to_string(root.at(self.leaf.cert_path())).ok()?).ok()
    }

    fn check(&self, certificate: Option<&Certificate>) -> Result<(), Unfit> {
        certificate.ok_or(Unfit::Unreadable)?.check(&self.profile, &self.key, &self.signer, Timestamp::now())
    }

    fn store(&self, root: &Root, pem: &str, why: Unfit) -> Result<()> {
        if let Err(fault) = self.check(Certificate::parse(pem).ok().as_ref()) {
            bail!("the new one is no better, since {fault}; check the clocks and the roster");
        }
        files::write(&root.at(self.leaf.cert_path()), pem, files::PUBLIC)?;
        tracing::info!("issued the certificate {}: {why}", self.leaf.name());
        Ok(())
    }
}

/// Returns whether a certificate changed.
pub(super) async fn keep(agent: &Agent, spec: &NodeSpec, findings: &mut Findings) -> bool {
    let (Some(certificates), root) = (&spec.certificates, &agent.root) else { return false };
    let slots = certificates.leaves.iter().map(|leaf| Slot::open(root, spec, *leaf, &certificates.api_names));
    let slots: Vec<Slot> = slots.filter_map(|slot| findings.attempt(slot)).collect();
    let unfit: Vec<(&Slot, Unfit)> =
        slots.iter().filter_map(|slot| Some((slot, slot.check(slot.on_disk(root).as_ref()).err()?))).collect();
    if !unfit.is_empty() {
        let names: Vec<&str> = unfit.iter().map(|(slot, _)| slot.leaf.name()).collect();
        findings.attempt(
            renew(agent, spec, &unfit)
                .await
                .with_context(|| format!("cannot get the certificates {}", names.join(", "))),
        );
    }
    let status = |slot: &Slot| {
        Some(CertificateStatus { name: slot.leaf.name().into(), not_after: slot.on_disk(root)?.not_after })
    };
    findings.status.certificates = slots.iter().filter_map(status).collect();
    !unfit.is_empty()
}

async fn renew(agent: &Agent, spec: &NodeSpec, unfit: &[(&Slot, Unfit)]) -> Result<()> {
    let signs_here = unfit.iter().all(|(slot, _)| spec.file(&slot.leaf.authority().key_path()).is_some());
    let issued: BTreeMap<Leaf, String> = if signs_here {
        unfit
            .iter()
            .map(|(slot, _)| Ok((slot.leaf, issue(spec, slot.leaf, &slot.profile, &slot.key)?)))
            .collect::<Result<_>>()?
    } else {
        let request = &Request::Sign(unfit.iter().map(|(slot, _)| (slot.leaf, slot.key.clone())).collect());
        peers::ask_control_plane(agent, &spec.name, |mut channel| async move {
            match channel.call(request, &[], peers::CALL).await?.0 {
                Response::Certificates(issued) => Ok(issued),
                _ => Err(kubestead_protocol::Error::Malformed.into()),
            }
        })
        .await?
    };
    unfit
        .iter()
        .try_for_each(|(slot, why)| slot.store(&agent.root, issued.get(&slot.leaf).map_or("", String::as_str), *why))
}
