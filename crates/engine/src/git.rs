//! Asks git which files it would commit, and where a folder stands in its history. The history can show that a folder
//! is current even if its lock is never committed.

use std::path::{Path, PathBuf};

use kubestead_spec::applied::Checkout;
use kubestead_sys::process;

/// Runs git in the file's folder and returns its output. Returns `None` if git or the repository is missing, or if git
/// exits with a failure, which is how it answers no.
async fn git(file: &Path, arguments: &[&str]) -> Option<String> {
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Without this flag, a run under sudo could leave the index owned by root.
    let mut command = process::command("git", ["--no-optional-locks", "-C"]);
    process::finish(command.arg(folder).args(arguments), &[], process::QUICK).await.ok()
}

/// Whether a file lies in a work tree and is tracked or not ignored. The answer is no where git is absent or cannot say.
pub(crate) fn would_commit(file: &Path) -> bool {
    const NOT_IGNORED: i32 = 1;
    let Ok(file) = file.canonicalize() else { return false };
    let Some((folder, name)) = file.parent().zip(file.file_name()) else { return false };
    let mut command = process::command("git", ["--no-optional-locks", "-C"]).into_std();
    command.arg(folder).args(["check-ignore", "--quiet", "--"]).arg(Path::new(".").join(name));
    // In a git hook these variables name the hook's repository, and the file may be in another.
    command.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    command.output().is_ok_and(|output| output.status.code() == Some(NOT_IGNORED))
}

/// The cluster file's path in its repository.
async fn path(file: &Path) -> Option<String> {
    let prefix = git(file, &["rev-parse", "--show-prefix"]).await?;
    Some(format!("{}{}", prefix.trim_end_matches('\n'), file.file_name()?.to_str()?))
}

/// The history in git of the folder that holds a cluster file.
pub(crate) struct History {
    file: PathBuf,
}

impl History {
    pub fn of(file: &Path) -> Self {
        Self { file: file.into() }
    }

    /// Describes the commit and the uncommitted edits of the cluster file's folder. `named` lists the files and folders
    /// that the cluster file names, relative to it.
    pub async fn checkout(&self, named: &[&str]) -> Option<Checkout> {
        let file = &self.file;
        let commit = git(file, &["rev-parse", "--verify", "HEAD"]).await?.trim().to_owned();
        let own = file.file_name()?.to_str()?;
        // The history says nothing of a cluster file that git ignores.
        if git(file, &["check-ignore", "--quiet", "--", own]).await.is_some() {
            return None;
        }
        let top = PathBuf::from(git(file, &["rev-parse", "--show-toplevel"]).await?.trim_end_matches('\n'));
        let mut edits = Vec::new();
        for name in named.iter().chain([&own]) {
            // Git refuses a path outside the repository. That error is ignored, since such a path has no history there.
            let status = ["status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--", name];
            let changed = git(file, &status).await.unwrap_or_default();
            for changed in changed.split_terminator('\0').filter_map(|entry| entry.get(3..)).map(|path| top.join(path))
            {
                if changed.file_name().is_some_and(|name| name != "cluster.lock") && changed.is_file() {
                    edits.push(git(file, &["hash-object", "--", changed.to_str()?]).await?.trim().to_owned());
                }
            }
        }
        Some(Checkout { commit, path: path(file).await?, edits })
    }

    /// Returns whether this folder's history has the commit of `applied`, and after it every edit that was uncommitted
    /// then.
    pub async fn contains(&self, applied: &Checkout) -> bool {
        let file = &self.file;
        let is_hash = |text: &String| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        // A copy of the folder in the same repository has the same history, but not the same content.
        if path(file).await.as_ref() != Some(&applied.path)
            || !applied.edits.iter().chain([&applied.commit]).all(is_hash)
        {
            return false;
        }
        if git(file, &["merge-base", "--is-ancestor", &applied.commit, "HEAD"]).await.is_none() {
            return false;
        }
        for edit in &applied.edits {
            let object = format!("--find-object={edit}");
            let range = format!("{}..HEAD", applied.commit);
            let commits = git(file, &["log", "--format=%H", "--max-count=1", &object, &range]).await;
            if commits.is_none_or(|commits| commits.trim().is_empty()) {
                return false;
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(folder: &Path, script: &str) {
        let identity =
            "git() { command git -c user.name=t -c user.email=t@example.com -c commit.gpgSign=false \"$@\"; };";
        let mut command = process::command("sh", ["-ec", &format!("{identity} {script}")]);
        process::finish(command.current_dir(folder), &[], process::QUICK).await.unwrap();
    }

    #[tokio::test]
    async fn a_clone_is_current_once_it_has_the_commit_and_every_edit() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let named = ["app", "/outside"];
        let [ann, ci, copy] = ["ann/prod", "ci/prod", "ci/copy"].map(|folder| root.join(folder).join("cluster.yaml"));
        shell(root, "mkdir -p ann/prod/app; cd ann/prod; echo 1 >cluster.yaml; echo 1 >app/a.yaml").await;
        assert_eq!(History::of(&ann).checkout(&named).await, None);
        shell(root, "cd ann; git init -q; git add .; git commit -qm one; git clone -q . ../ci").await;
        assert!(History::of(&ci).contains(&History::of(&ann).checkout(&named).await.unwrap()).await);

        shell(root, "cd ann/prod; echo 2 >app/b.yaml; echo 2 >notes; echo 2 >cluster.lock").await;
        let edited = History::of(&ann).checkout(&named).await.unwrap();
        assert!(edited.edits.len() == 1 && !History::of(&ci).contains(&edited).await);
        shell(root, "cd ann/prod; git add app; git commit -qm two; echo 3 >cluster.yaml; git commit -qam three").await;
        let committed = History::of(&ann).checkout(&named).await.unwrap();
        assert!(!History::of(&ci).contains(&committed).await);

        shell(root, "cd ci; cp -r prod copy; git pull -q").await;
        assert!(History::of(&ci).contains(&edited).await && History::of(&ci).contains(&committed).await);
        assert!(!History::of(&copy).contains(&committed).await);
    }
}
