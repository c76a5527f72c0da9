//! Puts several groups in one certificate's subject. rcgen holds only one value for each attribute, so every further
//! group is written under a placeholder attribute whose OID has the same length. The placeholder is changed to `O` just
//! before signing.

use rcgen::{DistinguishedName, DnType, PublicKeyData, SignatureAlgorithm, SigningKey};

use crate::{Error, Result};

const ORGANIZATION: u8 = 10;
/// The final arcs of the placeholder OIDs below 2.5.4. They are the highest that fit in one byte, and no certificate
/// uses them.
const SPARE: std::ops::Range<u8> = 108..128;

/// A signing key that signs a certificate as it will be after `mend` has changed the placeholder attributes to `O`.
pub(crate) struct Groups<'a> {
    key: &'a rcgen::KeyPair,
    arcs: Vec<u8>,
}

impl<'a> Groups<'a> {
    /// Adds comma-separated groups to a subject, and returns the key with which to sign the certificate.
    pub fn add(subject: &mut DistinguishedName, groups: Option<&str>, key: &'a rcgen::KeyPair) -> Result<Self> {
        let mut free = [ORGANIZATION].into_iter().chain(SPARE);
        let mut arcs = Vec::new();
        for group in groups.into_iter().flat_map(|groups| groups.split(',')) {
            let arc = free.next().ok_or(Error::Request("has more than 21 groups"))?;
            subject.push(DnType::from_oid(&[2, 5, 4, arc.into()]), group);
            arcs.push(arc);
        }
        Ok(Self { key, arcs })
    }

    pub fn mend(&self, der: &[u8]) -> Vec<u8> {
        let mut der = der.to_vec();
        for arc in self.arcs.iter().skip(1) {
            // These bytes are the placeholder's OID in DER, followed by the UTF8String tag of its value.
            if let Some(at) = der.windows(6).position(|bytes| bytes == [0x06, 3, 0x55, 4, *arc, 0x0c]) {
                der[at + 4] = ORGANIZATION;
            }
        }
        der
    }
}

impl PublicKeyData for Groups<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.key.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.key.algorithm()
    }
}

impl SigningKey for Groups<'_> {
    fn sign(&self, message: &[u8]) -> std::result::Result<Vec<u8>, rcgen::Error> {
        self.key.sign(&self.mend(message))
    }
}
