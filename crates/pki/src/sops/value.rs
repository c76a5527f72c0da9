//! One `ENC[AES256_GCM,data:…,iv:…,tag:…,type:…]` value.

use aes_gcm::aead::consts::U32;
use aes_gcm::aead::{Aead, Payload};
use aes_gcm::aes::Aes256;
use aes_gcm::{AesGcm, KeyInit};
use base64::prelude::*;
use serde_json::Value;

const PREFIX: &str = "ENC[AES256_GCM,data:";
const TAG_LENGTH: usize = 16;

/// AES-256-GCM with the 32-byte nonce that SOPS uses. Most libraries allow only 12 bytes.
type Cipher = AesGcm<Aes256, U32>;

pub(super) struct DataKey(pub [u8; 32]);

/// A scalar as SOPS spells it for encryption and for the checksum.
pub(super) struct Plain {
    pub text: String,
    kind: String,
}

pub(super) fn is_sealed(text: &str) -> bool {
    text.starts_with(PREFIX)
}

pub(super) fn is_comment(text: &str) -> bool {
    is_sealed(text) && text.ends_with(",type:comment]")
}

impl Plain {
    pub fn text(text: String) -> Self {
        Self { text, kind: "str".into() }
    }

    pub fn of(value: &Value) -> Option<Self> {
        let (text, kind) = match value {
            Value::String(text) => (text.clone(), "str"),
            Value::Bool(truth) => (if *truth { "True" } else { "False" }.into(), "bool"),
            Value::Number(number) if number.is_f64() => (number.as_f64()?.to_string(), "float"),
            Value::Number(number) => (number.to_string(), "int"),
            _ => return None,
        };
        Some(Self { text, kind: kind.into() })
    }

    pub fn into_value(self) -> Option<Value> {
        Some(match self.kind.as_str() {
            "str" | "bytes" | "time" => self.text.into(),
            "bool" => self.text.eq_ignore_ascii_case("true").into(),
            "int" => self.text.parse::<i64>().ok()?.into(),
            "float" => self.text.parse::<f64>().ok()?.into(),
            _ => return None,
        })
    }
}

impl DataKey {
    pub fn seal(&self, plain: &Plain, path: &str) -> String {
        let iv: [u8; 32] = crate::random();
        let payload = Payload { msg: plain.text.as_bytes(), aad: path.as_bytes() };
        let sealed = Cipher::new(&self.0.into()).encrypt(&iv.into(), payload).expect("a value is far below 64 GiB");
        let (data, tag) = sealed.split_at(sealed.len() - TAG_LENGTH);
        let [data, iv, tag] = [data, &iv, tag].map(|bytes| BASE64_STANDARD.encode(bytes));
        format!("{PREFIX}{data},iv:{iv},tag:{tag},type:{}]", plain.kind)
    }

    pub fn open(&self, text: &str, path: &str) -> Option<Plain> {
        let (data, rest) = text.strip_prefix(PREFIX)?.strip_suffix(']')?.split_once(",iv:")?;
        let (iv, rest) = rest.split_once(",tag:")?;
        let (tag, kind) = rest.split_once(",type:")?;
        let [data, iv, tag] = [data, iv, tag].map(|text| BASE64_STANDARD.decode(text).ok());
        let iv: [u8; 32] = iv?.try_into().ok()?;
        let sealed = [data?, tag?].concat();
        let plain =
            Cipher::new(&self.0.into()).decrypt(&iv.into(), Payload { msg: &sealed, aad: path.as_bytes() }).ok()?;
        Some(Plain { text: String::from_utf8(plain).ok()?, kind: kind.to_owned() })
    }
}
