//! Private keys.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use base64::prelude::*;
use kubestead_spec::{PublicKey, Secret};
use rcgen::{PublicKeyData, SigningKey};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use crate::{Error, Result};

/// Returns random bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the kernel provides random bytes");
    bytes
}

pub struct Key {
    pub(crate) pair: rcgen::KeyPair,
    pem: Secret,
}

impl Key {
    /// Generates an ECDSA P-256 key.
    pub fn generate() -> Result<Self> {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        Ok(Self { pem: Secret::new(pair.serialize_pem()), pair })
    }

    /// Parses an ECDSA or RSA private key in PEM, encoded as PKCS #8, SEC 1 or PKCS #1.
    pub fn parse(pem: &Secret) -> Result<Self> {
        let der = PrivateKeyDer::from_pem_slice(pem.expose().as_bytes()).map_err(|_| Error::PrivateKey)?;
        let pair = rcgen::KeyPair::try_from(&der).map_err(|_| Error::PrivateKey)?;
        // Ed25519 keys are refused, because Kubernetes cannot sign tokens with them.
        if pair.algorithm() == &rcgen::PKCS_ED25519 {
            return Err(Error::PrivateKey);
        }
        Ok(Self { pair, pem: pem.clone() })
    }

    pub fn pem(&self) -> &Secret {
        &self.pem
    }

    pub fn der(&self) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(self.pem.expose().as_bytes()).map_err(|_| Error::PrivateKey)
    }

    pub fn public(&self) -> PublicKey {
        Self::public_from_der(&self.pair.subject_public_key_info())
    }

    pub fn public_pem(&self) -> String {
        self.pair.public_key_pem()
    }

    pub fn public_from_der(der: &[u8]) -> PublicKey {
        PublicKey(BASE64_STANDARD.encode(der))
    }

    pub fn public_to_der(key: &PublicKey) -> Result<Vec<u8>> {
        BASE64_STANDARD.decode(&key.0).map_err(|_| Error::PublicKey)
    }

    pub(crate) fn is_p256(&self) -> bool {
        self.pair.algorithm() == &rcgen::PKCS_ECDSA_P256_SHA256
    }

    pub(crate) fn sign(&self, message: &[u8]) -> Result<String> {
        Ok(BASE64_STANDARD.encode(self.pair.sign(message)?))
    }
}

/// Checks a signature by an ECDSA P-256 key.
pub(crate) fn verify(key: &PublicKey, message: &[u8], signature: &str) -> bool {
    let Ok(key) = Key::public_to_der(key) else { return false };
    let Ok(signature) = BASE64_STANDARD.decode(signature) else { return false };
    let Ok(key) = rcgen::SubjectPublicKeyInfo::from_der(&key) else { return false };
    UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, key.der_bytes()).verify(message, &signature).is_ok()
}
