//! The tokens of service accounts.

use base64::prelude::*;
use serde_json::Value;

/// Which key says that it has signed this token. None for anything else.
pub fn token_key_id(token: &[u8]) -> Option<String> {
    let header = BASE64_URL_SAFE_NO_PAD.decode(token.split(|byte| *byte == b'.').next()?).ok()?;
    Some(serde_json::from_slice::<Value>(&header).ok()?["kid"].as_str()?.into())
}
