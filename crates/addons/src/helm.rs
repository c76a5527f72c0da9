//! Running the real `helm`. Values reach it on standard input, and its kubeconfig is in memory.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kubestead_spec::cluster;
use kubestead_spec::{Digest, Secret};
use kubestead_sys::{files, process};
use serde_json::{Value, json};
use tokio::process::Command;

const FETCH: Duration = Duration::from_secs(300);

pub struct Helm {
    pub program: PathBuf,
    /// The environment variables by which Helm finds the API server.
    pub variables: Vec<(&'static str, String)>,
    /// The kubeconfig that one of `variables` names. The file must stay open.
    pub kubeconfig: std::fs::File,
    /// A temporary folder for Helm's caches, so that Helm leaves nothing in the user's own.
    pub scratch: tempfile::TempDir,
    /// The folder in which fetched charts are kept.
    pub charts: PathBuf,
}

/// Makes the kernel kill Helm when its parent dies. The next run repairs a release that a killed run has left locked,
/// so no Helm may still be working on that release.
#[expect(unsafe_code, reason = "only the child can ask for this")]
fn end_with_us(command: &mut Command) {
    // SAFETY: it makes one system call, and neither allocates nor locks.
    unsafe {
        command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?))
    };
}

/// Returns the file name under which a remote chart's archive is kept once it has been fetched.
pub fn archive_name(chart: &cluster::Helm) -> String {
    let (name, version) = coordinates(chart);
    format!("{}.tgz", Digest::of(json!([chart.repository, name, version]).to_string().as_bytes()))
}

fn coordinates(chart: &cluster::Helm) -> (&str, String) {
    (chart.chart.as_deref().unwrap_or_default(), chart.version.as_ref().map(ToString::to_string).unwrap_or_default())
}

impl Helm {
    /// Makes a Helm that reaches no cluster, whatever the user's own kubeconfig names.
    pub fn offline(program: PathBuf, scratch: tempfile::TempDir, charts: PathBuf) -> Result<Self> {
        let path = scratch.path().join("kubeconfig");
        let kubeconfig = std::fs::File::create(&path)?;
        Ok(Self { program, variables: vec![("KUBECONFIG", path.display().to_string())], kubeconfig, scratch, charts })
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        // Variables such as HELM_KUBECONTEXT or HELM_DRIVER would send Helm elsewhere, so they are removed. Those that
        // lead to the user's registry logins stay.
        for (name, _) in std::env::vars_os() {
            if name.to_str().is_some_and(|name| {
                name.starts_with("HELM_") && !["HELM_REGISTRY_CONFIG", "HELM_CONFIG_HOME"].contains(&name)
            }) {
                command.env_remove(name);
            }
        }
        end_with_us(&mut command);
        let own = ["HELM_CACHE_HOME", "HELM_DATA_HOME", "HELM_REPOSITORY_CONFIG", "KUBECACHEDIR"];
        command
            .args(arguments)
            .envs(self.variables.clone())
            .envs(own.map(|name| (name, self.scratch.path().join(name))));
        command
    }

    /// Runs a Helm command to its end and returns its output. If Helm fails, the error is Helm's own final message.
    pub(crate) async fn finish(mut command: Command, input: &[u8], deadline: Duration) -> Result<String> {
        process::finish(&mut command, input, deadline).await.map_err(|error| {
            match error.downcast_ref::<process::Failed>() {
                Some(failed) => {
                    let said = failed
                        .said
                        .find("Error: ")
                        .map_or(failed.said.as_str(), |at| &failed.said[at + "Error: ".len()..]);
                    anyhow!("helm: {}", said.split_whitespace().collect::<Vec<_>>().join(" "))
                }
                None => error,
            }
        })
    }

    /// Returns the path of a remote chart's archive. The archive is fetched only once, since its version is exact.
    pub(crate) async fn fetch(&self, chart: &cluster::Helm, password: Option<&Secret>) -> Result<PathBuf> {
        let (name, version) = coordinates(chart);
        let kept = self.charts.join(archive_name(chart));
        if kept.exists() {
            return Ok(kept);
        }
        let folder = tempfile::tempdir_in(&self.scratch)?;
        let mut reference = name.to_owned();
        // The repositories file is the only way to give Helm a password without putting it on the command line.
        let list = tempfile::NamedTempFile::new_in(&self.scratch)?;
        let with_list = |arguments: &[&str]| {
            let mut command = self.command(arguments);
            command
                .env("HELM_REPOSITORY_CONFIG", list.path())
                .env("HELM_REPOSITORY_CACHE", folder.path().join("index"));
            command
        };
        if let Some(url) = &chart.repository {
            let entry = json!({"name": "source", "url": url, "username": chart.username, "password": password.map_or(Value::Null, |password| password.expose().trim().into())});
            std::fs::write(&list, json!({"repositories": [entry]}).to_string())?;
            Self::finish(with_list(&["repo", "update"]), &[], FETCH)
                .await
                .with_context(|| format!("cannot read the repository {url}"))?;
            reference = format!("source/{name}");
        }
        let mut pull = with_list(&[
            "pull",
            &reference,
            &format!("--version={version}"),
            &format!("--plain-http={}", chart.plain_http),
        ]);
        pull.arg("--destination").arg(folder.path());
        Self::finish(pull, &[], FETCH).await.with_context(|| format!("cannot fetch {name} {version}"))?;
        let archive = files::list(folder.path())?
            .into_iter()
            .find(|file| Path::new(file).extension().is_some_and(|end| end == "tgz"));
        files::write(
            &kept,
            std::fs::read(folder.path().join(archive.context("helm has fetched nothing")?))?,
            files::PRIVATE,
        )
        .map(|()| kept)
    }
}
