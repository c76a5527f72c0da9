//! Reads AWS credentials from environment variables or the shared files. The instance metadata service is never asked.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use anyhow::{Context, Result, bail};
use aws_credential_types::Credentials;
use kubestead_spec::{BadInput, shell_quote};

use crate::Environment;

/// The settings of a profile whose keys come from a login, a role or a program.
const INDIRECT: [&str; 5] = ["role_arn", "sso_session", "sso_start_url", "login_session", "credential_process"];

pub fn variable<'a>(environment: &'a Environment, name: &str) -> Option<&'a str> {
    environment.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
}

fn section(text: &str, titles: &[String]) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    let mut is_inside = false;
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        if let Some((title, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = titles.contains(&title.split_whitespace().collect::<Vec<_>>().join(" "));
        } else if is_inside
            && let Some((key, rest)) = line.split_once('=')
            && let Some(value) = rest.split_whitespace().next()
        {
            settings.insert(key.trim().to_lowercase(), value.into());
        }
    }
    settings
}

fn profile(environment: &Environment, name: &str) -> Result<BTreeMap<String, String>> {
    let mut settings = BTreeMap::new();
    let mut in_config = vec![format!("profile {name}")];
    if name == "default" {
        in_config.push(name.into());
    }
    for (given, usual, titles) in [
        ("AWS_CONFIG_FILE", "~/.aws/config", in_config),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", vec![name.to_owned()]),
    ] {
        let path = variable(environment, given).unwrap_or(usual);
        let path = match (path.strip_prefix("~/"), variable(environment, "HOME")) {
            (Some(rest), Some(home)) => format!("{home}/{rest}"),
            (Some(_), None) => continue,
            (None, _) => path.into(),
        };
        match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            text => settings.extend(section(&text.with_context(|| format!("cannot read {path}"))?, &titles)),
        }
    }
    Ok(settings)
}

pub fn find(environment: &Environment) -> Result<Credentials> {
    let keys = |id: &str, secret: &str, token: Option<&str>| {
        Ok(Credentials::new(id, secret, token.map(str::to_owned), None, "kubestead"))
    };
    let given = |name| variable(environment, name);
    match (given("AWS_ACCESS_KEY_ID"), given("AWS_SECRET_ACCESS_KEY")) {
        (Some(id), Some(secret)) => return keys(id, secret, given("AWS_SESSION_TOKEN")),
        (None, None) => {}
        _ => bail!(BadInput::new(
            "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set",
            "set both or neither"
        )),
    }
    let name = given("AWS_PROFILE").unwrap_or("default");
    let settings = profile(environment, name)?;
    let setting = |key: &str| settings.get(key).map(String::as_str);
    // Keys in a profile that has a role serve only to assume that role, and may belong to another account.
    if let Some(key) = INDIRECT.into_iter().find(|key| settings.contains_key(*key)) {
        bail!(BadInput::new(
            format!("the AWS profile {name} gets its keys through `{key}`, which Kubestead does not follow"),
            format!("run: eval \"$(aws configure export-credentials --profile {} --format env)\"", shell_quote(name)),
        ));
    }
    match (setting("aws_access_key_id"), setting("aws_secret_access_key")) {
        (Some(id), Some(secret)) => keys(id, secret, setting("aws_session_token")),
        _ => bail!(BadInput::new(
            format!("there are no credentials for AWS in the variables or in the profile {name}"),
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile that has keys in AWS_PROFILE",
        )),
    }
}
