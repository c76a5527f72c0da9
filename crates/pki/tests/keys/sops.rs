//! The SOPS format, against itself and against the real program.

use std::fs;
use std::process::Command;

use jiff::Timestamp;
use kubestead_pki::Secrets;
use kubestead_pki::sops::{self, Keyring};
use kubestead_spec::yaml;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

struct User {
    folder: tempfile::TempDir,
    keyring: Keyring,
}

impl User {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let key = Keyring::generate();
        let mut keyring = Keyring::default();
        fs::write(folder.path().join("key"), key.expose()).unwrap();
        keyring.add(key.expose().replace('\n', "\r\n").as_bytes()).unwrap();
        Self { folder, keyring }
    }

    fn encrypt(&self, content: &Value) -> String {
        sops::encrypt(content.as_object().unwrap(), &[self.keyring.recipient().unwrap()], Timestamp::now()).unwrap()
    }

    fn decrypt(&self, text: &str) -> Result<Value, sops::Error> {
        sops::decrypt(&yaml::parse(text).unwrap(), &self.keyring)
    }

    fn sops(&self, arguments: &[&str], input: &str) -> String {
        fs::write(self.folder.path().join("file.yaml"), input).unwrap();
        let mut command = Command::new("sops");
        command.args(arguments).arg("file.yaml").current_dir(&self.folder).env("SOPS_AGE_KEY_FILE", "key");
        let output = command.env("SOPS_DISABLE_VERSION_CHECK", "1").output().expect("scripts/test puts sops on PATH");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

#[test]
#[ignore = "needs sops"]
fn real_sops_opens_our_secrets_and_we_open_its_rewrite() {
    let user = User::new();
    let colleague = User::new();
    let secrets = Secrets::generate(&"007".parse().unwrap(), Timestamp::now()).unwrap();
    let file = user.encrypt(&secrets.to_value());
    assert!(!file.contains("PRIVATE KEY"));
    let opened = user.sops(&["decrypt", "--output-type", "json"], &file);
    assert_eq!(serde_json::from_str::<Value>(&opened).unwrap(), secrets.to_value());
    let rewritten = user.sops(&["rotate", "--add-age", &colleague.keyring.recipient().unwrap()], &file);
    assert_eq!(Secrets::from_value(colleague.decrypt(&rewritten).unwrap()).unwrap(), secrets);
}

#[test]
#[ignore = "needs sops"]
fn real_sops_files_open_with_comments_types_and_partial_encryption() {
    let user = User::new();
    let plain = "# top\na: text # beside\nlist:\n  # inside\n  - 1\n  - 2.5\n  - {b: true}\nnone: null\nempty: ''\nn_unencrypted: {c: 7, d: false, e: x}\n";
    let expected = json!({"a": "text", "list": [1, 2.5, {"b": true}], "none": null, "empty": "", "n_unencrypted": {"c": 7, "d": false, "e": "x"}});
    let recipient = user.keyring.recipient().unwrap();
    let options: [&[&str]; 4] =
        [&[], &["--mac-only-encrypted"], &["--encrypted-regex", "^a$"], &["--output-type", "json"]];
    for options in options {
        let file = user.sops(&[&["--encrypt", "--age", &recipient], options].concat(), plain);
        assert_eq!(user.decrypt(&file).unwrap(), expected, "{options:?}");
    }
    let opened = user.sops(&["decrypt", "--output-type", "json"], &user.encrypt(&expected));
    assert_eq!(serde_json::from_str::<Value>(&opened).unwrap(), expected);
}

#[test]
#[ignore = "needs sops"]
fn real_sops_opens_a_rewrite_and_no_holder_is_locked_out() {
    let user = User::new();
    let colleague = User::new();
    let content = json!({"a": "one"});
    let [own, other] = [&user, &colleague].map(|user| user.keyring.recipient().unwrap());
    let rewrite = |file: &str, recipients: &[String]| {
        sops::rewrite(
            &yaml::parse(file).unwrap(),
            &user.keyring,
            content.as_object().unwrap(),
            recipients,
            Timestamp::now(),
        )
    };
    let shared = rewrite(&user.encrypt(&content), &[own.clone(), other.clone()]).unwrap();
    assert_eq!(colleague.sops(&["decrypt"], &shared), "a: one\n");

    // The data key that the colleague knows opens nothing in the next file.
    let alone = rewrite(&shared, std::slice::from_ref(&own)).unwrap();
    let values = alone.split_once("sops:").unwrap().0;
    let metadata = shared.split_once("sops:").unwrap().1;
    assert!(matches!(colleague.decrypt(&format!("{values}sops:{metadata}")), Err(sops::Error::Value(_))));

    let pgp = "sops:\n  pgp:\n  - {created_at: \"2026-01-01T00:00:00Z\", enc: sealed, fp: ABCD}";
    let mixed = shared.replace("sops:", pgp);
    let kept = rewrite(&mixed, &[own.clone(), other]).unwrap();
    assert!(kept.contains("fp: ABCD") && user.sops(&["decrypt"], &kept) == "a: one\n", "{kept}");
    assert!(matches!(rewrite(&mixed, &[own]), Err(sops::Error::Foreign(holder)) if holder == "pgp"));
}

#[test]
fn tampering_and_wrong_keys_are_refused() {
    let user = User::new();
    let file = user.encrypt(&json!({"a": "one", "b": "two"}));
    assert!(matches!(user.decrypt(&file.replacen("a:", "c:", 1)), Err(sops::Error::Value(path)) if path == "c"));
    assert!(matches!(user.decrypt(file.split_once('\n').unwrap().1), Err(sops::Error::Mac)));
    assert!(matches!(user.decrypt(&format!("added: x\n{file}")), Err(sops::Error::Mac)));
    assert!(matches!(user.decrypt("a: one"), Err(sops::Error::NotSops(_))));
    let refusal = User::new().decrypt(&file).unwrap_err().to_string();
    assert!(refusal.contains(&user.keyring.recipient().unwrap()), "{refusal}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_text_survives(entries in prop::collection::btree_map("[ -~]{1,8}", any::<String>(), 1..6)) {
        let user = User::new();
        let content = json!({"entries": entries});
        prop_assert_eq!(user.decrypt(&user.encrypt(&content)).unwrap(), content);
    }
}
