//! Reading certificates, and deciding whether one may stay.

use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use kubestead_spec::PublicKey;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::authority::BACKDATE;
use crate::{Error, Key, Profile, Result};

/// Clients reload their certificates every five minutes.
const RELOAD_MARGIN: i64 = 6 * 60;

#[derive(Debug, Clone)]
pub struct Certificate {
    pub der: Vec<u8>,
    pub profile: Profile,
    pub key: PublicKey,
    pub is_authority: bool,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

/// Why a leaf must be issued again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("it is missing or cannot be read")]
    Unreadable,
    #[error("it does not belong to its key")]
    OtherKey,
    #[error("it is not from the current authority")]
    OtherSigner,
    #[error("its names or usages are not the right ones")]
    OtherProfile,
    #[error("it is not valid yet")]
    NotYetValid,
    #[error("it has expired")]
    Expired,
    #[error("it is due for renewal")]
    Due,
}

impl Certificate {
    /// Reads the first certificate in a PEM text.
    pub fn parse(pem: &str) -> Result<Self> {
        Self::parse_all(pem)?.into_iter().next().ok_or(Error::Certificate)
    }

    pub fn parse_all(pem: &str) -> Result<Vec<Self>> {
        let blocks = pem::parse_many(pem).map_err(|_| Error::Certificate)?;
        let certificates = blocks.into_iter().filter(|block| block.tag() == "CERTIFICATE");
        certificates.map(|block| Self::from_der(block.into_contents()).ok_or(Error::Certificate)).collect()
    }

    fn from_der(der: Vec<u8>) -> Option<Self> {
        let (_, x509) = X509Certificate::from_der(&der).ok()?;
        let names = x509.subject_alternative_name().ok()?.map(|names| names.value.general_names.as_slice());
        let serves = names.unwrap_or_default().iter().map(|name| match name {
            GeneralName::DNSName(name) => (*name).to_owned(),
            GeneralName::IPAddress(bytes) => match (<[u8; 4]>::try_from(*bytes), <[u8; 16]>::try_from(*bytes)) {
                (Ok(v4), _) => IpAddr::from(v4).to_string(),
                (_, Ok(v6)) => IpAddr::from(v6).to_string(),
                _ => name.to_string(),
            },
            other => other.to_string(),
        });
        let groups: Vec<&str> = x509.subject().iter_organization().filter_map(|group| group.as_str().ok()).collect();
        let profile = Profile {
            user: x509.subject().iter_common_name().find_map(|name| name.as_str().ok()).unwrap_or_default().to_owned(),
            group: (!groups.is_empty()).then(|| groups.join(",")),
            client: x509.extended_key_usage().ok()?.is_some_and(|usage| usage.value.client_auth),
            serves: serves.collect(),
        };
        let may_sign = x509.key_usage().ok()?.is_none_or(|usage| usage.value.key_cert_sign());
        let (key, is_authority) = (Key::public_from_der(x509.public_key().raw), x509.is_ca() && may_sign);
        let not_before = Timestamp::from_second(x509.validity().not_before.timestamp()).ok()?;
        let not_after = Timestamp::from_second(x509.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX);
        Some(Self { der, profile, key, is_authority, not_before, not_after })
    }

    pub fn to_pem(&self) -> String {
        let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        pem::encode_config(&pem::Pem::new("CERTIFICATE", self.der.clone()), config)
    }

    /// Whether it serves a name, by itself or by a wildcard for the first label.
    pub fn covers(&self, name: &str) -> bool {
        let wildcard = name.split_once('.').map(|(_, domain)| format!("*.{domain}"));
        self.profile
            .serves
            .iter()
            .map(|served| served.to_ascii_lowercase())
            .any(|served| served == name || Some(served) == wildcard)
    }

    pub fn is_signed_by(&self, authority: &Self) -> bool {
        let (Ok((_, own)), Ok((_, signer))) =
            (X509Certificate::from_der(&self.der), X509Certificate::from_der(&authority.der))
        else {
            return false;
        };
        own.issuer().as_raw() == signer.subject().as_raw() && own.verify_signature(Some(signer.public_key())).is_ok()
    }

    /// At two thirds of the lifetime, or six minutes before the end if that is earlier.
    pub fn renew_at(&self) -> Timestamp {
        let (issued, end) = (self.not_before.as_second() + BACKDATE, self.not_after.as_second());
        let left = ((end - issued) / 3).max(RELOAD_MARGIN);
        self.not_after.checked_sub(SignedDuration::from_secs(left)).unwrap_or(self.not_before)
    }

    /// Whether this leaf may stay in use.
    pub fn check(
        &self,
        profile: &Profile,
        key: &PublicKey,
        signer: &Self,
        now: Timestamp,
    ) -> std::result::Result<(), Unfit> {
        // A leaf that ends with its authority cannot be improved on.
        let due = now >= self.renew_at() && self.not_after < signer.not_after;
        let faults = [
            (self.key != *key, Unfit::OtherKey),
            (!self.is_signed_by(signer), Unfit::OtherSigner),
            (self.profile != *profile || self.is_authority, Unfit::OtherProfile),
            (now < self.not_before, Unfit::NotYetValid),
            (now >= self.not_after, Unfit::Expired),
            (due, Unfit::Due),
        ];
        faults.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, fault)| Err(fault))
    }
}
