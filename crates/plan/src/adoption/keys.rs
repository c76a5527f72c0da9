//! Builds the secrets of an adopted cluster from kubeadm's keys, with new keys where kubeadm has no equivalent.

use jiff::Timestamp;
use kubestead_pki::{Adopted, Certificate, Key, KeyPair, Secrets, Signer};
use kubestead_spec::layout::PKI;
use kubestead_spec::node::Authority;
use kubestead_spec::{Diagnostic, Name, Secret};
use serde_json::Value;

use super::host::{document, items};
use super::{Host, Hosts, Obstacles, checks};
use crate::Refusal;
use crate::etcd_version::release_of;

fn authority(host: &Host, authority: Authority, now: Timestamp) -> Result<KeyPair, Diagnostic> {
    let path = authority.trust_path();
    let key_path = authority.key_path();
    let key = host.reading.files.get(&key_path).ok_or_else(|| {
        Diagnostic::new(
            format!("it has an external CA: {key_path} does not exist"),
            "nodes renew their own certificates, so put the key there",
        )
    })?;
    let pair = Signer::import(host.reading.file(&path).unwrap_or_default(), key, now)
        .map_err(|error| Diagnostic::new(format!("{path}: {error}"), "mend that with kubeadm first"))?;
    if !pair.chain.is_empty() {
        return Err(Diagnostic::new(format!("{path} has several certificates"), "leave only the one that signs"));
    }
    Ok(pair)
}

fn service_account_key(host: &Host) -> Result<Secret, Diagnostic> {
    let key = host.reading.files.get(&format!("{PKI}/sa.key")).and_then(|pem| Key::parse(pem).ok());
    let public = host.reading.file(&format!("{PKI}/sa.pub")).unwrap_or_default();
    let key = key.filter(|key| key.public_pem().split_whitespace().eq(public.split_whitespace()));
    key.map(|key| key.pem().clone()).ok_or_else(|| {
        Diagnostic::new(format!("{PKI}/sa.pub and sa.key are not one pair of keys"), "finish replacing that key first")
    })
}

fn encryption(host: &Host) -> Result<Option<Secret>, Diagnostic> {
    let Some(path) = host.encryption_path() else { return Ok(None) };
    let config = host.reading.file(path).and_then(document).filter(|config| !items(&config["resources"]).is_empty());
    let config =
        config.ok_or_else(|| Diagnostic::new(format!("{path} is no EncryptionConfiguration"), "mend that file"))?;
    let mut providers = items(&config["resources"]).iter().flat_map(|entry| items(&entry["providers"]));
    if providers.any(|provider: &Value| !provider["kms"].is_null()) {
        let cure = "no backup could hold its keys; move the data to aescbc, aesgcm or secretbox first";
        return Err(Diagnostic::new("it encrypts through a KMS plugin", cure));
    }
    Ok(Some(Secret::new(config["resources"].to_string())))
}

/// Returns `secrets` with its keys replaced by those of a control-plane host.
fn with_keys_of(host: &Host, mut secrets: Secrets, now: Timestamp) -> Result<Secrets, Diagnostic> {
    for (kind, pairs) in &mut secrets.authorities {
        *pairs = vec![authority(host, *kind, now)?];
    }
    secrets.service_account_keys = vec![service_account_key(host)?];
    secrets.strict_defaults = false;
    let etcd = secrets.adopted.take().map(|adopted| adopted.etcd).unwrap_or_default();
    secrets.adopted = Some(Adopted { finished: false, etcd, encryption: encryption(host)? });
    Ok(secrets)
}

/// Returns the `known` secrets, or else new secrets made from the hosts' keys. New secrets do not have etcd's version
/// yet. Every host must agree with the secrets, and must pass the checks that need no cluster file.
pub fn secrets(name: &Name, known: Option<&Secrets>, hosts: &Hosts, now: Timestamp) -> Result<Secrets, Refusal> {
    if known.is_some_and(|secrets| !secrets.is_being_adopted()) {
        let cause = "secrets.sops.yaml is of a cluster that is Kubestead's already, and these hosts are kubeadm's";
        return Err(Refusal::new(cause, "nothing was changed; adopt them from a folder of their own"));
    }
    let mut obstacles = Obstacles::default();
    let mut agreed = known.cloned();
    for (node, host) in hosts {
        checks::alone(node, host, &mut obstacles);
    }
    for (node, host) in hosts.iter().filter(|(_, host)| host.is_control_plane()) {
        let base = agreed.clone().map_or_else(|| Secrets::generate(name, now), Ok)?;
        match with_keys_of(host, base, now) {
            Ok(own) if *agreed.get_or_insert_with(|| own.clone()) == own => {}
            Ok(_) => obstacles.add(
                Some(node),
                "its CAs, service-account key or encryption keys differ from the rest of the cluster's",
                "list the hosts of one cluster, and give every control-plane node the same",
            ),
            Err(why) => obstacles.add(Some(node), why.cause, why.cure),
        }
    }
    if let Some(own) = agreed.as_ref().and_then(|secrets| secrets.signer(Authority::Kubernetes).ok()) {
        for (node, host) in hosts {
            let trusted =
                host.reading.file(&Authority::Kubernetes.trust_path()).and_then(|pem| Certificate::parse(pem).ok());
            if trusted.is_none_or(|trusted| trusted.key != own.certificate.key) {
                obstacles.add(Some(node), "it trusts another cluster's CA", "list the hosts of one cluster");
            }
        }
    }
    obstacles.verdict()?;
    agreed.ok_or_else(|| Refusal::new("no host has kubeadm's control plane", "name a control-plane node"))
}

pub fn newest_etcd(hosts: &Hosts) -> Option<&String> {
    hosts.values().filter_map(|host| host.etcd_version.as_ref()).max_by_key(|version| release_of(version))
}
