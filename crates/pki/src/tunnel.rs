//! A node's keys for WireGuard. They are derived from its identity key, so they are replaced and revoked with that key.

use aws_lc_rs::agreement::{PrivateKey, X25519};
use aws_lc_rs::hmac;
use base64::prelude::*;
use kubestead_spec::Secret;
use kubestead_spec::tunnel::TunnelKey;

use crate::Key;

impl Key {
    fn tunnel_scalar(&self) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.pem().expose().as_bytes()), b"kubestead\nwireguard")
    }

    /// Returns the private key in base64, as `wg` reads it.
    pub fn tunnel_secret(&self) -> Secret {
        Secret::new(BASE64_STANDARD.encode(self.tunnel_scalar()))
    }

    pub fn tunnel_key(&self) -> TunnelKey {
        let private = PrivateKey::from_private_key(&X25519, self.tunnel_scalar().as_ref());
        let public = private.ok().and_then(|private| private.compute_public_key().ok()?.as_ref().try_into().ok());
        TunnelKey(public.expect("any 32 bytes are a private key for X25519"))
    }
}
