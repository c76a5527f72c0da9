//! SSH keys.

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use serde_json::{Value, json};

use super::project::{Outcome, Project, invalid, require, text};

fn fingerprint(line: &str) -> Option<String> {
    let mut words = line.split_whitespace();
    let algorithm = words.next()?;
    let blob = BASE64_STANDARD.decode(words.next()?).ok()?;
    let pairs: Vec<_> = Md5::digest(&blob).iter().map(|byte| format!("{byte:02x}")).collect();
    blob.get(4..)?.starts_with(algorithm.as_bytes()).then(|| pairs.join(":"))
}

impl Project {
    pub fn create_key(&mut self, body: &Value) -> Outcome {
        let fingerprint = fingerprint(text(&body["public_key"])).ok_or_else(|| invalid("the key is not OpenSSH's"))?;
        let is_new = self.all("ssh_keys").all(|key| key["fingerprint"] != fingerprint);
        require(is_new, 409, "uniqueness_error", "an SSH key with this fingerprint exists")?;
        let key =
            self.create("ssh_keys", body, json!({"public_key": body["public_key"], "fingerprint": fingerprint}))?;
        Ok(json!({"ssh_key": key}))
    }
}
