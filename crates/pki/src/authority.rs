//! Certificate authorities, and signing with them.

use std::time::Duration;

use jiff::Timestamp;
use kubestead_spec::{PublicKey, Secret};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose, SerialNumber,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::certificate::BACKDATE;
use crate::groups::Groups;
use crate::{Certificate, Error, Key, Profile, Result, random};

const AUTHORITY_LIFETIME: i64 = 10 * 365 * 86_400;

/// A certificate authority as the secrets file stores it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeyPair {
    pub cert: String,
    pub key: Secret,
    /// The certificates of the authorities above this one, if it is an intermediate. Clients need them. The cluster
    /// must not trust them, or it would accept every certificate that they ever signed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub chain: String,
    /// This authority's certificate as cross-signed by its predecessor, for clients that trust only the predecessor.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub bridge: String,
}

/// A certificate authority together with its private key.
pub struct Signer {
    pub certificate: Certificate,
    key: Key,
}

fn params(names: Vec<String>, from: i64, until: i64) -> Result<CertificateParams> {
    let time = |seconds| OffsetDateTime::from_unix_timestamp(seconds).map_err(|_| rcgen::Error::Time);
    let mut params = CertificateParams::new(names)?;
    params.not_before = time(from)?;
    params.not_after = time(until)?;
    params.distinguished_name = DistinguishedName::new();
    params.serial_number = Some(SerialNumber::from_slice(&random::<16>()));
    Ok(params)
}

fn of_authority(name: &str, from: i64, until: i64) -> Result<CertificateParams> {
    let mut params = params(Vec::new(), from, until)?;
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

impl Signer {
    /// Generates a self-signed authority that is valid for ten years.
    pub fn generate(name: &str, now: Timestamp) -> Result<KeyPair> {
        let key = Key::generate()?;
        let params = of_authority(name, now.as_second() - BACKDATE, now.as_second() + AUTHORITY_LIFETIME)?;
        Ok(KeyPair {
            cert: params.self_signed(&key.pair)?.pem(),
            key: key.pem().clone(),
            chain: String::new(),
            bridge: String::new(),
        })
    }

    /// Imports a user's own authority, and checks that it can sign. The authority is the certificate in `bundle` that
    /// matches `key`, at any position. The other certificates become its chain.
    pub fn import(bundle: &str, key: &Secret, now: Timestamp) -> Result<KeyPair> {
        let mut chain = Certificate::parse_all(bundle)?;
        let public = Key::parse(key)?.public();
        let own = chain.iter().position(|certificate| certificate.key == public).unwrap_or(0);
        if own >= chain.len() {
            return Err(Error::Certificate);
        }
        let cert = chain.remove(own).to_pem();
        Self::new(&cert, key)?.sign(&Profile::client("trial", None), &public, now, Duration::from_secs(60))?;
        Ok(KeyPair {
            cert,
            key: key.clone(),
            chain: chain.iter().map(Certificate::to_pem).collect(),
            bridge: String::new(),
        })
    }

    /// Makes a signer from the first certificate of a bundle. Fails unless that certificate is an authority and matches
    /// `key`.
    pub fn new(bundle: &str, key: &Secret) -> Result<Self> {
        let certificate = Certificate::parse(bundle)?;
        let key = Key::parse(key)?;
        if !certificate.is_authority {
            return Err(Error::NotAnAuthority(certificate.profile.user));
        }
        if certificate.key != key.public() {
            return Err(Error::KeyMismatch(certificate.profile.user));
        }
        Ok(Self { certificate, key })
    }

    /// Cross-signs another of our authorities, and returns its certificate in PEM as an intermediate of this authority.
    pub(crate) fn vouch_for(&self, other: &Certificate, key: &Key) -> Result<String> {
        let mut params = of_authority(&other.profile.user, other.not_before.as_second(), other.not_after.as_second())?;
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_der(&self.certificate.der.as_slice().into(), &self.key.pair)?;
        Ok(params.signed_by(&key.pair, &issuer)?.pem())
    }

    /// Issues a certificate for `key` and returns it in PEM. The certificate expires no later than the authority.
    pub fn sign(&self, profile: &Profile, key: &PublicKey, now: Timestamp, lifetime: Duration) -> Result<String> {
        let from = self.certificate.not_before;
        let until = self.certificate.not_after;
        if !(from..until).contains(&now) {
            return Err(Error::AuthorityOutOfDate { name: self.certificate.profile.user.clone(), from, until, now });
        }
        let end = now.as_second().saturating_add_unsigned(lifetime.as_secs()).min(until.as_second());
        let mut params = params(profile.serves.iter().cloned().collect(), now.as_second() - BACKDATE, end)?;
        let groups = Groups::add(&mut params.distinguished_name, profile.group.as_deref(), &self.key.pair)?;
        params.distinguished_name.push(DnType::CommonName, profile.user.as_str());
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        if !profile.serves.is_empty() {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        if profile.client {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        }

        let key = rcgen::SubjectPublicKeyInfo::from_der(&Key::public_to_der(key)?).map_err(|_| Error::PublicKey)?;
        let issuer = Issuer::from_ca_cert_der(&self.certificate.der.as_slice().into(), &groups)?;
        Ok(Certificate::from_der(groups.mend(params.signed_by(&key, &issuer)?.der()))
            .ok_or(Error::Certificate)?
            .to_pem())
    }
}
