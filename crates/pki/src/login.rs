//! Kubestead's own SSH keys for the machines that it makes. Each is derived from a signing key, and is replaced with
//! that key.

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use kubestead_spec::Secret;
use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};

use crate::{Key, Result, Secrets};

pub struct LoginKey {
    /// The private key, in OpenSSH's format.
    pub private: Secret,
    /// The public key in OpenSSH's format: the key type, and then the key in base64.
    pub public: String,
}

fn derive(signer: &Key) -> Result<LoginKey> {
    let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, signer.der()?.secret_der()), b"kubestead ssh login");
    let encode = || {
        let public = Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).ok()?.public_key().as_ref().to_vec();
        let pair = Ed25519Keypair::from_bytes(&[seed.as_ref(), &public].concat().try_into().ok()?).ok()?;
        let key = PrivateKey::from(pair);
        Some(LoginKey {
            private: Secret::new(key.to_openssh(LineEnding::LF).ok()?.as_str()),
            public: key.public_key().to_openssh().ok()?.trim().into(),
        })
    };
    Ok(encode().expect("any 32 bytes are a key"))
}

impl Secrets {
    pub fn login_keys(&self) -> Result<Vec<LoginKey>> {
        self.signing_keys.iter().map(|key| derive(&Key::parse(key)?)).collect()
    }
}
