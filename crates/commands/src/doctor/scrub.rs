//! Keeping secrets out of the free text of a support bundle, such as logs and messages, which no list can describe.

use base64::prelude::*;
use kubestead_plan::Desired;
use kubestead_providers::clouds;
use serde_json::Value;

use super::allowed::REMOVED;

/// The shortest removed setting that is also scrubbed from free text. A shorter one would match ordinary words.
const MIN_SETTING: usize = 8;

/// Older agents logged a command's output after these words, and a journal may still have those lines.
const OLDER_FAILURE: &str = "of `prepare` failed: ";

pub(super) struct Scrubber {
    /// The secret strings to remove, the longest first.
    known: Vec<String>,
}

/// Returns the tokens and keys in the operator's cloud credentials, but not the region or the endpoint.
fn cloud_secrets(text: &str) -> Vec<String> {
    let variables = clouds::credentials(text).into_iter().flatten();
    variables.filter(|(name, _)| name.contains("TOKEN") || name.contains("KEY")).map(|(_, value)| value).collect()
}

fn texts_in(value: &Value) -> Vec<&str> {
    match value {
        Value::Object(block) => block.values().flat_map(texts_in).collect(),
        Value::Array(items) => items.iter().flat_map(texts_in).collect(),
        Value::String(text) => vec![text],
        _ => Vec::new(),
    }
}

fn without_output_of_prepare(line: &str) -> String {
    match line.split_once(OLDER_FAILURE) {
        Some((start, _)) => format!("{start}{OLDER_FAILURE}{REMOVED}{}", if line.ends_with('\n') { "\n" } else { "" }),
        None => line.into(),
    }
}

impl Scrubber {
    /// `kept` is what stays of the cluster file, and `removed` are the settings that may not stay.
    pub fn new(desired: &Desired, kept: &Value, removed: &[Value]) -> Self {
        let public = texts_in(kept);
        let mut texts: Vec<&str> = removed.iter().flat_map(texts_in).flat_map(str::lines).map(str::trim).collect();
        texts.retain(|text| text.len() >= MIN_SETTING && !public.contains(text));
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
        // Secrets are matched line by line, since a log may write line ends differently.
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

    pub fn json(&self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.json(item)),
            Value::Object(block) => block.values_mut().for_each(|field| self.json(field)),
            Value::String(text) => *text = self.text(text),
            _ => {}
        }
    }

    pub fn text(&self, text: &str) -> String {
        let text: String = text.split_inclusive('\n').map(without_output_of_prepare).collect();
        let mut text = self.known.iter().fold(text, |text, secret| text.replace(secret, REMOVED));
        const END: &str = "PRIVATE KEY-----";
        while let Some(start) = text.find(END).map(|at| text[..at].rfind("-----").unwrap_or(at)) {
            let end = text[start..].match_indices(END).nth(1).map_or(text.len(), |(at, _)| start + at + END.len());
            text.replace_range(start..end, REMOVED);
        }
        // Remove service account tokens.
        let is_token = |word: &str| word.contains(".eyJ");
        let part = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let word = |piece: &str| {
            if is_token(piece) { format!("{REMOVED}{}", piece.trim_start_matches(part)) } else { piece.into() }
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
    fn keys_tokens_passwords_and_the_output_of_commands_go() {
        let scrubber = Scrubber { known: vec!["hunter2".into()] };
        let log = "a hunter2 b \"eyJh.eyJz.c2ln\" -----BEGIN EC PRIVATE KEY-----\nMHc\n-----END EC PRIVATE KEY----- c";
        assert_eq!(scrubber.text(log), "a <removed> b \"<removed>\" <removed> c");
        let mut value = json!({"waiting": ["command 2 of `prepare` failed: exit status: 3: a token\nhunter2"]});
        scrubber.json(&mut value);
        assert_eq!(value, json!({"waiting": ["command 2 of `prepare` failed: <removed>\n<removed>"]}));
    }
}
