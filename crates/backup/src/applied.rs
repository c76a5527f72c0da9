//! The last applied file and its lock, straight from etcd, since a backup must not need the API.

use serde_json::Value;

pub(crate) const KEY: &str = "/registry/configmaps/kubestead-system/applied";

fn number(bytes: &mut &[u8]) -> Option<usize> {
    let digits = bytes.split_off(..=bytes.iter().take(8).position(|byte| byte & 0x80 == 0)?)?;
    Some(digits.iter().rev().fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f)))
}

/// The protobuf fields with this number that hold bytes. A ConfigMap has no other kind but a flag.
fn fields(mut message: &[u8], wanted: usize) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while let Some((tag, length)) = number(&mut message).zip(number(&mut message)) {
        let content = if tag & 7 == 2 { message.split_off(..length) } else { None };
        found.extend(content.filter(|_| tag >> 3 == wanted));
    }
    found
}

/// One entry of a ConfigMap as the API server stores it.
pub(crate) fn entry(stored: &[u8], key: &str) -> Option<String> {
    let Some(envelope) = stored.strip_prefix(b"k8s\0") else {
        return Some(serde_json::from_slice::<Value>(stored).ok()?["data"][key].as_str()?.into());
    };
    let entry =
        fields(fields(envelope, 2).first()?, 2).into_iter().find(|entry| fields(entry, 1) == [key.as_bytes()])?;
    String::from_utf8(fields(entry, 2).concat()).ok()
}
