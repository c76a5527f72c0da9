//! Whole plans and renderings, compared with the files in `snapshots`.
//!
//! After a change that is meant to alter them, run the tests with `INSTA_UPDATE=always` and read the difference in git.

mod plans;
mod renderings;

use regex_lite::Regex;

/// Compares a text with its golden file. Keys are drawn anew for each test, so they and their hashes are masked.
#[track_caller]
fn assert_golden(name: &str, text: &str) {
    let pem = Regex::new(r"(?s)-----BEGIN ([A-Z ]+)-----.*?-----END [A-Z ]+-----").unwrap();
    let hash = Regex::new(r"\b[0-9a-f]{8,}\b").unwrap();
    let text = pem.replace_all(text, "<$1>");
    let text = hash.replace_all(&text, "<hash>");
    insta::with_settings!({ omit_expression => true, prepend_module_to_snapshot => false }, {
        insta::assert_snapshot!(name, text);
    });
}
