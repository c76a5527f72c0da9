//! Stores binaries by hash, for the command line's cache and for each node's store.
//!
//! A file enters only after its hash is checked and its data is on disk, and it then gets a fixed modification time.
//! Any write changes that time, so a file that still has the fixed time need not be hashed again.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest;
use kubestead_spec::lock::Artifact;
use kubestead_spec::{Digest, Name, layout};

use crate::files;

#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
}

/// Returns the fixed modification time that marks a file as verified. It is an even number of whole seconds in 2001,
/// which every file system can store.
fn seal() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000)
}

/// Returns whether a file has the marks of a program in the Nix store, which never changes: nobody may write it, and
/// its modification time is one second after the epoch.
fn is_immutable(meta: &fs::Metadata) -> bool {
    meta.permissions().mode() & 0o777 == 0o555
        && meta.modified().is_ok_and(|time| time == SystemTime::UNIX_EPOCH + Duration::from_secs(1))
}

/// Copies a stream and returns its hash and size.
pub fn copy_hashing(mut from: impl Read, mut to: impl io::Write) -> io::Result<Artifact> {
    let mut context = digest::Context::new(&digest::SHA256);
    let mut size = 0;
    let mut buffer = vec![0; 1 << 17];
    loop {
        let count = from.read(&mut buffer)?;
        if count == 0 {
            return Ok(Artifact { sha256: context.finish().into(), size });
        }
        context.update(&buffer[..count]);
        to.write_all(&buffer[..count])?;
        size += count as u64;
    }
}

pub fn measure(path: &Path) -> Result<Artifact> {
    crate::files::open_plain(path)
        .and_then(|file| copy_hashing(file, io::sink()))
        .with_context(|| format!("cannot read {}", path.display()))
}

impl Store {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn path(&self, name: &Name, artifact: &Artifact) -> PathBuf {
        self.root.join(layout::stored(&artifact.sha256, name.as_str()))
    }

    /// Returns whether the store holds exactly this content, ready to run.
    pub fn has(&self, name: &Name, artifact: &Artifact) -> bool {
        let path = self.path(name, artifact);
        let Ok(meta) = fs::metadata(&path) else { return false };
        if is_immutable(&meta) && path.is_symlink() {
            return meta.len() == artifact.size;
        }
        if meta.len() != artifact.size || meta.permissions().mode() & 0o777 != files::EXECUTABLE {
            return false;
        }
        if meta.modified().is_ok_and(|time| time == seal()) {
            return true;
        }
        let whole = measure(&path).is_ok_and(|found| found == *artifact);
        if whole {
            // If setting the time fails, the only cost is hashing the file again.
            let _ = File::open(&path).and_then(|file| file.set_modified(seal()));
        }
        whole
    }

    /// Hashes a stored file whatever its modification time says, and removes the file if the hash is wrong.
    pub fn verify(&self, name: &Name, artifact: &Artifact) -> Result<()> {
        let path = self.path(name, artifact);
        if self.has(name, artifact) && !measure(&path).is_ok_and(|found| found == *artifact) {
            files::remove(&path)?;
        }
        Ok(())
    }

    /// Stores a stream under its hash.
    pub fn add(&self, name: &Name, content: impl Read) -> Result<Artifact> {
        let add = || -> io::Result<Artifact> {
            files::make_folder(&self.root)?;
            let temporary = tempfile::Builder::new().prefix(".incoming-").tempfile_in(&self.root)?;
            let artifact = copy_hashing(content, temporary.as_file())?;
            self.admit(&temporary.into_temp_path(), name, &artifact)?;
            Ok(artifact)
        };
        add().with_context(|| format!("cannot store {name} in {}", self.root.display()))
    }

    /// Adds a program that is installed on the host. A program that can never change is linked, and any other is
    /// copied.
    pub fn adopt(&self, name: &Name, program: &Path) -> Result<Artifact> {
        let artifact = measure(program)?;
        if self.has(name, &artifact) {
            return Ok(artifact);
        }
        if is_immutable(&program.metadata()?) {
            return files::ensure_link(&self.path(name, &artifact), &program.canonicalize()?).map(|_| artifact);
        }
        self.add(name, File::open(program)?)
    }

    /// Makes a temporary file executable, marks it as verified, and moves it into the store. The file must not be open
    /// for writing, or it could not be run.
    fn admit(&self, temporary: &Path, name: &Name, artifact: &Artifact) -> io::Result<()> {
        let file = File::open(temporary)?;
        file.set_permissions(Permissions::from_mode(files::EXECUTABLE))?;
        file.set_modified(seal())?;
        file.sync_all()?;
        let path = self.path(name, artifact);
        files::make_folder(&self.root.join(artifact.sha256.to_string()))?;
        fs::rename(temporary, &path)?;
        files::sync_parent(&path)
    }

    /// Adds a file from another store, by a hard link if both stores are on one file system, and otherwise by a copy.
    pub fn share(&self, other: &Self, name: &Name, artifact: &Artifact) -> Result<()> {
        if self.has(name, artifact) {
            return Ok(());
        }
        let from = other.path(name, artifact);
        let to = self.path(name, artifact);
        ensure!(other.has(name, artifact), "{} is missing or damaged", from.display());
        files::remove(&to)?;
        files::make_folder(&self.root.join(artifact.sha256.to_string()))?;
        if fs::hard_link(&from, &to).is_err() {
            ensure!(self.add(name, File::open(&from)?)? == *artifact, "{} changed while it was copied", from.display());
        }
        Ok(files::sync_parent(&to)?)
    }

    /// Makes a symbolic link to a file in another store, which must then stay where it is. Returns false if the other
    /// store lacks the file.
    pub fn borrow(&self, other: &Self, name: &Name, artifact: &Artifact) -> Result<bool> {
        if !other.has(name, artifact) {
            return Ok(false);
        }
        files::ensure_link(&self.path(name, artifact), &other.path(name, artifact)).map(|_| true)
    }

    fn partial(&self, artifact: &Artifact) -> PathBuf {
        self.root.join(format!("{}.partial", artifact.sha256))
    }

    /// Returns how many bytes of an interrupted transfer have been received.
    pub fn received(&self, artifact: &Artifact) -> u64 {
        fs::metadata(self.partial(artifact)).map_or(0, |meta| meta.len()).min(artifact.size)
    }

    /// Stores one piece of a transfer. After the last piece it checks the hash of the whole file, and deletes the file
    /// if the hash is wrong.
    pub fn receive(&self, name: &Name, artifact: &Artifact, offset: u64, piece: &[u8]) -> Result<()> {
        let partial = self.partial(artifact);
        let end = offset.saturating_add(piece.len() as u64);
        ensure!(offset <= self.received(artifact) && end <= artifact.size, "a piece of {name} is out of place");
        let append = || -> io::Result<()> {
            files::make_folder(&self.root)?;
            let file = OpenOptions::new().create(true).truncate(false).write(true).open(&partial)?;
            file.write_all_at(piece, offset)?;
            file.set_len(end)
        };
        append().with_context(|| format!("cannot store {name} in {}", self.root.display()))?;
        if end < artifact.size {
            return Ok(());
        }
        let found = measure(&partial)?;
        if found != *artifact {
            files::remove(&partial)?;
            anyhow::bail!("{name} arrived with SHA-256 {}, not {}", found.sha256, artifact.sha256);
        }
        self.admit(&partial, name, artifact).with_context(|| format!("cannot store {name}"))
    }

    /// Returns up to `length` bytes of a stored file, starting at `offset`.
    pub fn piece(&self, name: &Name, artifact: &Artifact, offset: u64, length: usize) -> Result<Vec<u8>> {
        ensure!(self.has(name, artifact), "{name} with SHA-256 {} is not in {}", artifact.sha256, self.root.display());
        let mut piece = vec![0; artifact.size.saturating_sub(offset).min(length as u64) as usize];
        File::open(self.path(name, artifact))?.read_exact_at(&mut piece, offset)?;
        Ok(piece)
    }

    /// Removes every complete file whose hash `keep` does not accept.
    pub fn retain(&self, keep: impl Fn(&Digest) -> bool) -> Result<()> {
        let unwanted = |name: &String| name.parse().is_ok_and(|digest| !keep(&digest));
        files::list(&self.root)?.into_iter().filter(unwanted).try_for_each(|name| files::remove(&self.root.join(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixture() -> (tempfile::TempDir, Store, Name) {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(folder.path().join("store"));
        (folder, store, "tool".parse().unwrap())
    }

    #[test]
    fn an_edit_of_the_same_size_is_noticed() {
        let (_folder, store, name) = fixture();
        let artifact = store.add(&name, &b"abc"[..]).unwrap();
        assert_eq!(artifact.sha256.short(), "ba7816bf");
        assert!(store.has(&name, &artifact));
        fs::write(store.path(&name, &artifact), "abd").unwrap();
        assert!(!store.has(&name, &artifact));
        fs::write(store.path(&name, &artifact), "abc").unwrap();
        assert!(store.has(&name, &artifact));
    }

    #[test]
    fn a_transfer_resumes_and_is_checked() {
        let (_folder, store, name) = fixture();
        let artifact = Artifact { sha256: Digest::of(b"abcdef"), size: 6 };
        store.receive(&name, &artifact, 0, b"abc").unwrap();
        assert_eq!(store.received(&artifact), 3);
        assert!(store.receive(&name, &artifact, 4, b"ef").is_err());
        assert!(store.receive(&name, &artifact, 3, b"xyz").unwrap_err().to_string().contains("arrived with SHA-256"));
        assert_eq!(store.received(&artifact), 0);
        assert!(!store.has(&name, &artifact));
        store.receive(&name, &artifact, 0, b"ab").unwrap();
        store.receive(&name, &artifact, 2, b"cdef").unwrap();
        assert_eq!(store.piece(&name, &artifact, 4, 100).unwrap(), b"ef");
    }
}
