//! Keeping secrets out of a support bundle, also those that a component has logged.

use base64::prelude::*;
use kubestead_plan::Desired;
use kubestead_providers::clouds;
use serde_json::Value;

const GONE: &str = "<removed>";

pub(super) struct Scrubber {
    /// The longest first.
    known: Vec<String>,
}

/// Of the operator's credentials, not its region or its endpoint.
fn cloud_secrets(text: &str) -> Vec<String> {
    let variables = clouds::credentials(text).into_iter().flatten();
    variables.filter(|(name, _)| name.contains("TOKEN") || name.contains("KEY")).map(|(_, value)| value).collect()
}

impl Scrubber {
    pub fn new(desired: &Desired) -> Self {
        let mut texts: Vec<&str> = Vec::new();
        if let Some(secrets) = &desired.secrets {
            let pairs = secrets.authorities.values().flatten().map(|pair| &pair.key);
            let keys = pairs.chain(&secrets.service_account_keys).chain(&secrets.signing_keys);
            texts.extend(keys.chain(secrets.encryption_keys.iter().map(|key| &key.secret)).map(|key| key.expose()));
        }
        let named = desired.cluster.named_files();
        let private = named.iter().filter(|(field, _)| {
            [".keyFile", ".secretKeyFile", ".passwordFile", ".from"].iter().any(|end| field.ends_with(end))
        });
        texts.extend(private.filter_map(|(_, file)| desired.files.get(*file)).map(|content| content.expose()));
        let given = desired.cluster.spec.operator.credentials_file.as_ref().and_then(|file| desired.files.get(file));
        let cloud = given.map(|text| cloud_secrets(text.expose())).unwrap_or_default();
        texts.extend(cloud.iter().map(String::as_str));
        // Line by line, since a log has its own way with line ends.
        let lines = texts.into_iter().flat_map(str::lines).filter(|line| line.len() >= 4 && !line.starts_with("-----"));
        let forms = |line: &str| {
            let quoted = Value::from(line).to_string();
            [
                line.into(),
                quoted[1..quoted.len() - 1].into(),
                BASE64_STANDARD.encode(line),
                kubestead_spec::node::percent_encode(line),
            ]
        };
        let mut known: Vec<String> = lines.flat_map(forms).collect();
        known.sort_by_key(|text| (std::cmp::Reverse(text.len()), text.clone()));
        known.dedup();
        Self { known }
    }

    /// Drops what may hold a secret that we do not know of: commands, files, and the hashes of passwords.
    pub fn json(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(Self::json),
            Value::Object(map) => {
                for (key, value) in map {
                    let telling = ["password", "secret", "token"].iter().any(|word| key.to_lowercase().ends_with(word));
                    match value {
                        Value::Array(commands) if key == "prepare" => commands.fill(GONE.into()),
                        Value::Object(entries) if key == "files" || key == "annotations" => {
                            entries.values_mut().for_each(|value| *value = GONE.into())
                        }
                        Value::String(_) if telling => *value = GONE.into(),
                        _ => Self::json(value),
                    }
                }
            }
            _ => {}
        }
    }

    pub fn text(&self, text: &str) -> String {
        let mut text = self.known.iter().fold(text.to_owned(), |text, secret| text.replace(secret, GONE));
        const END: &str = "PRIVATE KEY-----";
        while let Some(start) = text.find(END).map(|at| text[..at].rfind("-----").unwrap_or(at)) {
            let end = text[start..].match_indices(END).nth(1).map_or(text.len(), |(at, _)| start + at + END.len());
            text.replace_range(start..end, GONE);
        }
        // Tokens of service accounts.
        let is_token = |word: &str| word.contains(".eyJ");
        let part = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let word = |piece: &str| {
            if is_token(piece) { format!("{GONE}{}", piece.trim_start_matches(part)) } else { piece.into() }
        };
        text.split_inclusive(|c| !part(c)).map(word).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_clouds_keys_are_secret_and_its_region_is_not() {
        let text = "AWS_REGION=eu-west-1\nexport AWS_SECRET_ACCESS_KEY='one'\nHCLOUD_TOKEN=two";
        assert_eq!(cloud_secrets(text), ["one", "two"]);
    }

    #[test]
    fn keys_tokens_passwords_and_commands_go() {
        let scrubber = Scrubber { known: vec!["hunter2".into()] };
        let log = "a hunter2 b \"eyJh.eyJz.c2ln\" -----BEGIN EC PRIVATE KEY-----\nMHc\n-----END EC PRIVATE KEY----- c";
        assert_eq!(scrubber.text(log), "a <removed> b \"<removed>\" <removed> c");
        let mut value = json!({"pools": [{"prepare": ["login x"], "flags": {"client-secret": "x", "v": "2"}}]});
        Scrubber::json(&mut value);
        assert_eq!(value, json!({"pools": [{"prepare": [GONE], "flags": {"client-secret": GONE, "v": "2"}}]}));
    }
}
