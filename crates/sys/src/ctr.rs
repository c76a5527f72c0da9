//! The command lines of `ctr`, by which images get into and out of a node's containerd. The agent runs them itself,
//! and a run sends them to the node as shell scripts.

use kubestead_spec::node::NodeSpec;
use kubestead_spec::{layout, shell_quote};
use tokio::process::Command;

use crate::process;

/// The arguments that import an archive from standard input.
const IMPORT: [&str; 4] = ["images", "import", "--local", "-"];

/// A node's `ctr`, pointed at the images and containers of Kubernetes.
#[derive(Debug, Clone, PartialEq)]
pub struct Ctr {
    socket: String,
}

impl Ctr {
    /// `socket` is that of the node's runtime. Without one, our own containerd is meant.
    pub fn new(socket: Option<&str>) -> Self {
        Self { socket: socket.unwrap_or(layout::CONTAINERD_SOCKET).into() }
    }

    pub fn of(spec: &NodeSpec) -> Self {
        Self::new(spec.components.runtime_socket())
    }

    fn words(&self, arguments: &[&str]) -> Vec<String> {
        let mut words =
            vec![format!("{}/ctr", layout::BIN), format!("--address={}", self.socket), "--namespace=k8s.io".into()];
        words.extend(arguments.iter().map(|argument| argument.to_string()));
        words
    }

    fn command_line(&self, arguments: &[&str]) -> String {
        self.words(arguments).iter().map(|word| shell_quote(word)).collect::<Vec<_>>().join(" ")
    }

    /// Returns a command that runs on this host.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let words = self.words(arguments);
        process::command(&words[0], &words[1..])
    }

    /// Returns a command that imports the plain archive on its standard input.
    pub fn import_command(&self) -> Command {
        self.command(&IMPORT)
    }

    /// Returns a script that imports the archive on its standard input. containerd itself takes only plain archives.
    pub fn import_script(&self, is_gzipped: bool) -> String {
        let import = self.command_line(&IMPORT);
        if is_gzipped { format!("gzip -d | {import}") } else { format!("exec {import}") }
    }

    /// Returns a script that prints an archive of the images that its arguments name. It leaves out those that the
    /// kubelet has collected, and prints nothing if none is left.
    pub fn export_script(&self) -> String {
        let images = self.command_line(&["images"]);
        format!(
            r#"held=$({images} list --quiet) || exit
for name; do shift; printf '%s\n' "$held" | grep -qxF -- "$name" && set -- "$@" "$name"; done
[ $# = 0 ] || exec {images} export - "$@""#
        )
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::files;

    /// Runs a script with a `ctr` that holds the images `a` and `c`, and otherwise prints its arguments and its input.
    async fn run(script: &str, arguments: &[&str], input: &[u8]) -> String {
        let folder = tempfile::tempdir().unwrap();
        let fake = folder.path().join("ctr");
        files::write(&fake, r#"[ "$4" = list ] && printf 'a\nc\n' || { echo "$@"; cat; }"#, files::PUBLIC).unwrap();
        let script = script.replace(&format!("{}/ctr", layout::BIN), &format!("sh {}", fake.display()));
        let mut command = process::command("sh", ["-c", &script, "sh"]);
        process::finish(command.args(arguments), input, process::QUICK).await.unwrap()
    }

    #[tokio::test]
    async fn only_the_images_that_the_node_holds_are_exported() {
        let script = Ctr::new(Some("/run/a.sock")).export_script();
        let start = "--address=/run/a.sock --namespace=k8s.io";
        assert_eq!(run(&script, &["a", "b", "c"], &[]).await, format!("{start} images export - a c\n"));
        assert_eq!(run(&script, &["b"], &[]).await, "");
    }

    #[tokio::test]
    async fn an_archive_reaches_containerd_plain_whether_it_was_gzipped_or_not() {
        let folder = tempfile::tempdir().unwrap();
        let plain = folder.path().join("archive");
        fs::write(&plain, "content").unwrap();
        process::run("gzip", ["--keep".as_ref(), plain.as_os_str()]).await.unwrap();
        for path in [plain.with_extension("gz"), plain] {
            let script = Ctr::new(Some("/run/a.sock")).import_script(crate::image::is_gzipped(&path).unwrap());
            let expected = "--address=/run/a.sock --namespace=k8s.io images import --local -\ncontent";
            assert_eq!(run(&script, &[], &fs::read(&path).unwrap()).await, expected);
        }
    }
}
