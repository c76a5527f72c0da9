//! The files that a cluster file names: certificates, keys, passwords, agents and the bundle.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kubestead_pki::{Certificate, Key, KeyPair, Secrets, Signer};
use kubestead_plan::{Desired, Refusal};
use kubestead_providers::artifacts::bundle;
use kubestead_spec::Secret;
use kubestead_spec::cluster::Source;
use kubestead_spec::lock::Arch;
use kubestead_spec::node::{Authority, Binary};
use kubestead_sys::{files, store};

use super::operator_inputs::OperatorInputs;
use super::text_file::text;
use super::{Workspace, plain_keys};
use crate::failure;

pub fn agent(path: &Path) -> Result<Binary> {
    Ok(Binary { version: env!("CARGO_PKG_VERSION").into(), file: store::measure(path)? })
}

fn foreign_agent(path: &Path, arch: Arch) -> Result<Binary> {
    let binary = agent(path)?;
    let header = files::read_up_to(path, 19)?;
    let machine = if arch == Arch::Arm64 { 0xb7 } else { 0x3e };
    ensure!(
        header.starts_with(b"\x7fELF") && header.get(18) == Some(&machine),
        "{} is not a program for {arch}",
        path.display()
    );
    Ok(binary)
}

pub(crate) fn own_authority(desired: &Desired) -> Result<Option<KeyPair>, Refusal> {
    let Some(ca) = &desired.cluster.spec.pki.ca else { return Ok(None) };
    let file = |name| desired.file(name).map_err(|refusal| refusal.at("spec.pki.ca"));
    let pair = Signer::import(file(&ca.cert_file)?.expose(), file(&ca.key_file)?, Timestamp::now());
    let cure = "name a current CA certificate that may sign, and its unencrypted key";
    pair.map(Some).map_err(|error| Refusal::new(error.to_string(), cure).at("spec.pki.ca"))
}

pub(crate) const OTHER_AUTHORITY: &str = "spec.pki.ca.certFile";

/// Whether the secrets have one of the authorities in this text.
pub(crate) fn holds(secrets: &Secrets, named: &Secret) -> bool {
    let [named, trusted] = [named.expose(), &secrets.trust(Authority::Kubernetes)]
        .map(|pem| Certificate::parse_all(pem).unwrap_or_default());
    named.iter().any(|certificate| trusted.iter().any(|own| own.key == certificate.key))
}

/// Checks `pki.ca` against the secrets. Once the secrets exist they hold the authority, so its files may be deleted.
fn check_authority(desired: &Desired) -> Result<(), Refusal> {
    let Some(secrets) = &desired.secrets else { return own_authority(desired).map(drop) };
    let Some(named) = desired.cluster.spec.pki.ca.as_ref().and_then(|ca| desired.files.get(&ca.cert_file)) else {
        return Ok(());
    };
    if holds(secrets, named) {
        return Ok(());
    }
    let cure = "run `kubestead rotate ca` to move the cluster to this one, or remove pki.ca";
    Err(Refusal::new("secrets.sops.yaml holds another authority", cure).at(OTHER_AUTHORITY))
}

fn check_certificates(desired: &Desired) -> Result<(), Refusal> {
    let parse = |field: &str, file: &str| {
        let fault = |error: kubestead_pki::Error| {
            Refusal::new(error.to_string(), "name a file that has -----BEGIN CERTIFICATE-----").at(field)
        };
        Certificate::parse(desired.file(file)?.expose()).map_err(fault)
    };
    let named = desired.cluster.named_files();
    named
        .iter()
        .filter(|(field, _)| field.ends_with(".caFile"))
        .try_for_each(|(field, file)| parse(field, file).map(drop))?;
    let Some(own) = &desired.cluster.spec.api.certificate else { return Ok(()) };
    let fault = |cause: String, cure: &str| Err(Refusal::new(cause, cure).at("spec.api.certificate"));
    let certificate = parse("spec.api.certificate.certFile", &own.cert_file)?;
    match Key::parse(desired.file(&own.key_file)?) {
        Err(error) => fault(error.to_string(), "correct `keyFile`"),
        Ok(key) if key.public() != certificate.key => fault(
            format!("{} is not the key of {}", own.key_file, own.cert_file),
            "put the server's certificate first, before its chain",
        ),
        Ok(_) if certificate.not_after < Timestamp::now() => {
            fault(format!("{} expired at {}", own.cert_file, certificate.not_after), "renew it")
        }
        Ok(_) if desired.own_names().is_empty() => {
            let serves = Vec::from_iter(certificate.profile.serves).join(", ");
            fault(
                format!("{} covers none of the API's names: it is for {serves}", own.cert_file),
                "add such a name to api.names",
            )
        }
        Ok(_) => Ok(()),
    }
}

fn check_credentials(desired: &Desired) -> Result<(), Refusal> {
    let Some(file) = &desired.cluster.spec.operator.credentials_file else { return Ok(()) };
    let fault = |error| {
        Refusal::new(format!("in {file}, {error}"), "write one variable on each line")
            .at("spec.operator.credentialsFile")
    };
    kubestead_providers::clouds::credentials(desired.file(file)?.expose()).map(drop).map_err(fault)
}

pub(super) fn read(workspace: &Workspace, desired: &mut Desired) {
    let cluster = &workspace.file.cluster;
    let relative = match workspace.operator_inputs {
        Some(_) => "the operator has only the files that the last `kubestead apply` has read; run that once",
        None => "correct the path, which is relative to the cluster file",
    };
    let uploaded =
        |inputs: &OperatorInputs, name: &str| inputs.files.get(name).cloned().context("it has not been uploaded");
    for (field, name) in cluster.named_files() {
        match workspace
            .operator_inputs
            .as_ref()
            .map_or_else(|| text(&workspace.resolve(name), &workspace.home), |inputs| uploaded(inputs, name))
        {
            Ok(content) => drop(desired.files.insert(name.into(), content)),
            Err(_) if field.starts_with("spec.pki.") && desired.secrets.is_some() => {}
            Err(error) => {
                desired.faults.push(Refusal::new(format!("cannot read {name}: {error:#}"), relative).at(field))
            }
        }
    }
    desired.faults.extend(
        [check_authority(desired), check_certificates(desired), check_credentials(desired)]
            .into_iter()
            .filter_map(Result::err),
    );
    if let Some(operator_inputs) = &workspace.operator_inputs {
        return desired.agents.extend(operator_inputs.agents.clone());
    }
    desired.faults.extend(plain_keys::refusals(workspace, desired));
    for arch in cluster.spec.artifacts.agents.keys().filter(|arch| **arch != Arch::OURS) {
        match foreign_agent(&workspace.agent_file(*arch), *arch) {
            Ok(agent) => drop(desired.agents.insert(*arch, agent)),
            Err(error) => desired
                .faults
                .push(Refusal::new(format!("{error:#}"), relative).at(format!("spec.artifacts.agents.{arch}"))),
        }
    }
    let Some(path) = cluster.spec.artifacts.path.as_ref().map(|path| workspace.resolve(path)) else { return };
    let locked = desired.lock.releases.iter().any(|release| release.source == Source::Bundle);
    match bundle::read(&path, None) {
        // Replacing the bundle is an edit like any other, and the plan shows what it changes.
        Ok(offered) => {
            desired.lock.releases.retain(|release| release.source != Source::Bundle || offered.contains(release));
            desired.bundled = offered;
        }
        // A missing bundle is no error here, since the cache or the nodes may have everything that the lock names.
        Err(_) if locked && !path.exists() => {}
        Err(error) => {
            let why = failure::diagnose_or(&error, relative);
            desired.faults.push(Refusal { why, field: Some("spec.artifacts.path".into()) });
        }
    }
}
