//! Reading certificates, and deciding whether a certificate must be issued again.

use std::net::IpAddr;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kubestead_spec::{Digest, PublicKey};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::{Error, Key, Profile, Result};

/// The number of seconds by which a certificate's start is backdated, to allow for clocks that lag.
pub(crate) const BACKDATE: i64 = 300;
/// The interval, in seconds, at which clients reload their certificates.
const RELOAD: i64 = 5 * 60;
const RELOAD_MARGIN: i64 = RELOAD + 60;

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
    #[error("it outlasts pki.leafLifetime")]
    TooLong,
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

    pub fn from_der(der: Vec<u8>) -> Option<Self> {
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
        let key = Key::public_from_der(x509.public_key().raw);
        let is_authority = x509.is_ca() && may_sign;
        let not_before = Timestamp::from_second(x509.validity().not_before.timestamp()).ok()?;
        let not_after = Timestamp::from_second(x509.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX);
        Some(Self { der, profile, key, is_authority, not_before, not_after })
    }

    pub fn to_pem(&self) -> String {
        let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        pem::encode_config(&pem::Pem::new("CERTIFICATE", self.der.clone()), config)
    }

    /// Returns whether the certificate is valid for a name, either exactly or by a wildcard for the first label.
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

    /// Returns the time by which the certificate should be renewed: after two thirds of its lifetime, or six minutes
    /// before it expires if that is earlier.
    pub fn renew_at(&self) -> Timestamp {
        let issued = self.not_before.as_second() + BACKDATE;
        let end = self.not_after.as_second();
        let left = ((end - issued) / 3).max(RELOAD_MARGIN);
        self.not_after.checked_sub(SignedDuration::from_secs(left)).unwrap_or(self.not_before)
    }

    /// Returns when renewal is due. This is `renew_at`, brought forward by up to a tenth of the time from issue to
    /// `renew_at`, so that certificates which were issued together are not all renewed together.
    pub fn due_at(&self) -> Timestamp {
        let latest = self.renew_at();
        let [high, low, ..] = Digest::of(&self.der).0;
        let span = (latest.as_second() - self.not_before.as_second() - BACKDATE).max(0);
        latest - SignedDuration::from_secs(span * i64::from(u16::from_be_bytes([high, low])) / (10 << 16))
    }

    /// Returns whether less than 5% of the lifetime is left. A kubelet rotates its certificate with 30 to 10% left, so
    /// it should have done so by then.
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        self.not_after.duration_since(now) < self.not_after.duration_since(self.not_before) / 20
    }

    /// Returns whether the certificate expires so soon that a client may use it past its expiry, even if the file is
    /// replaced now.
    pub fn ends_before_reload(&self, now: Timestamp) -> bool {
        self.not_after.duration_since(now).as_secs() <= RELOAD + 10
    }

    /// Returns whether the certificate stays valid for longer than `lifetime` from now, by more than clocks may differ.
    pub fn outlasts(&self, lifetime: Duration, now: Timestamp) -> bool {
        self.not_after.duration_since(now).as_secs() - BACKDATE > lifetime.as_secs() as i64
    }

    /// Checks whether this leaf certificate may stay in use, and returns the reason if it may not.
    pub fn check(&self, profile: &Profile, key: &PublicKey, signer: &Self, now: Timestamp) -> Verdict {
        self.check_content(profile, key, signer).and_then(|()| self.check_time(signer, now))
    }

    /// Does the part of `check` that does not depend on the time: the key, the signer and the profile.
    pub fn check_content(&self, profile: &Profile, key: &PublicKey, signer: &Self) -> Verdict {
        first_of([
            (self.key != *key, Unfit::OtherKey),
            (!self.is_signed_by(signer), Unfit::OtherSigner),
            (self.profile != *profile || self.is_authority, Unfit::OtherProfile),
        ])
    }

    pub fn check_time(&self, signer: &Self, now: Timestamp) -> Verdict {
        // A leaf that expires with its authority is never due, because a new leaf would not last any longer.
        let due = now >= self.due_at() && self.not_after < signer.not_after;
        first_of([
            (now < self.not_before, Unfit::NotYetValid),
            (now >= self.not_after, Unfit::Expired),
            (due, Unfit::Due),
        ])
    }
}

type Verdict = std::result::Result<(), Unfit>;

fn first_of(faults: [(bool, Unfit); 3]) -> Verdict {
    faults.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, fault)| Err(fault))
}
