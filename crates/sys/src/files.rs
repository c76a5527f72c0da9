//! File writes that a crash cannot leave half done, and removal that neither follows links nor enters mounts.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use kubestead_spec::Diagnostic;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, StatxFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub const PUBLIC: u32 = 0o644;
pub const PRIVATE: u32 = 0o600;
pub const EXECUTABLE: u32 = 0o755;
/// The prefix of a file's temporary name while it is being written.
pub const TEMPORARY: &str = ".kubestead-";

/// Turns "not found" into `None`, and nothing else: a file that cannot be read is not absent.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The kernel's magic number for pipefs, the file system of anonymous pipes.
const PIPE_FILE_SYSTEM: rustix::fs::FsWord = 0x5049_5045;

fn require_plain(metadata: &fs::Metadata) -> io::Result<()> {
    let kind = match FileType::from_raw_mode(metadata.mode()) {
        FileType::RegularFile => return Ok(()),
        FileType::Directory => return Err(rustix::io::Errno::ISDIR.into()),
        FileType::Fifo => "a FIFO",
        FileType::Socket => "a socket",
        _ => "a device",
    };
    Err(io::Error::new(ErrorKind::InvalidInput, format!("it is {kind}, not a plain file")))
}

/// Opens a plain file for reading. A FIFO or a device is refused, because reading one may never end.
///
/// `/dev/null` counts as an empty file.
pub fn open_plain(path: &Path) -> io::Result<File> {
    if path == Path::new("/dev/null") {
        return File::open(path);
    }
    // Opening a device can have side effects, so the file's type is checked before it is opened.
    require_plain(&fs::metadata(path)?)?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    require_plain(&file.metadata()?)?;
    Ok(file)
}

/// Like [`open_plain`], but also takes a pipe that the caller's shell has made, as with `/dev/stdin` or `<(...)`.
pub fn open_input(path: &Path) -> io::Result<File> {
    match rustix::fs::statfs(path) {
        Ok(found) if found.f_type == PIPE_FILE_SYSTEM => File::open(path),
        _ => open_plain(path),
    }
}

pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    let read = || -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        open_plain(path)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    optional(read()).with_context(|| format!("cannot read {}", path.display()))
}

fn take(file: File, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads from [`open_input`] at most one byte more than `limit`, so that the caller can refuse an oversized or endless
/// file at once.
pub fn read_up_to(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    take(open_input(path)?, limit)
}

/// Like [`read_up_to`], for a path that is named in a file. Pipes are refused, since there may be no writer.
pub fn read_plain_up_to(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    take(open_plain(path)?, limit)
}

/// Returns the sorted names in a folder. The list is empty if the folder does not exist.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    let names = || -> io::Result<Vec<String>> {
        let entries = optional(fs::read_dir(folder))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    };
    let mut names = names().with_context(|| format!("cannot list {}", folder.display()))?;
    names.sort();
    Ok(names)
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes a folder and its missing parents, and syncs each to disk before it returns.
pub fn make_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    make_folder(parent(folder))?;
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => sync_parent(folder),
    }
}

/// Like [`make_folder`], but only the owner may access the folder.
pub fn make_private_folder(folder: &Path) -> io::Result<()> {
    make_folder(folder).and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o700)))
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

fn stage(path: &Path, mode: u32, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<NamedTempFile> {
    make_folder(parent(path))?;
    let file = tempfile::Builder::new().prefix(TEMPORARY).tempfile_in(parent(path))?;
    fill(file.as_file())?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Replaces a file atomically. After a crash or a full disk, the file has either the old content or the new.
pub fn write(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    write_with(path, mode, |mut file| file.write_all(content.as_ref()))
}

/// Like [`write`], for content that does not fit in memory.
pub fn write_with(path: &Path, mode: u32, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    let replace = || -> io::Result<()> {
        stage(path, mode, fill)?.persist(path)?;
        sync_parent(path)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Like [`write`], but fails rather than replace a file.
pub fn create(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    let create = || -> io::Result<()> {
        stage(path, mode, |mut file| file.write_all(content.as_ref()))?.persist_noclobber(path)?;
        sync_parent(path)
    };
    create().with_context(|| format!("cannot create {}", path.display()))
}

/// Returns whether the path is a plain file that this process's user owns, with exactly this content and mode.
pub fn holds(path: &Path, content: &[u8], mode: u32) -> bool {
    let fits = |meta: fs::Metadata| {
        let ours = meta.is_file() && meta.uid() == rustix::process::geteuid().as_raw();
        ours && meta.len() == content.len() as u64 && meta.permissions().mode() & 0o7777 == mode
    };
    fs::symlink_metadata(path).is_ok_and(fits) && fs::read(path).is_ok_and(|found| found == content)
}

/// A file's inode number and ctime, or `None` if there is no file. It differs after any change to the file, even if the
/// modification time was set back.
pub type Stamp = Option<(u64, i64, i64)>;

pub fn stamp(path: &Path) -> Stamp {
    fs::symlink_metadata(path).ok().map(|meta| (meta.ino(), meta.ctime(), meta.ctime_nsec()))
}

/// Writes a file unless it already has this content and mode and is ours. Returns whether it wrote the file.
pub fn ensure(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<bool> {
    if holds(path, content.as_ref(), mode) {
        return Ok(false);
    }
    // A pod's hostPath volume leaves an empty folder where a file was missing. A folder that is not empty is left
    // alone.
    let _ = fs::remove_dir(path);
    write(path, content, mode).map(|()| true)
}

/// Points a symbolic link at a target atomically. Returns whether the link had to change.
pub fn ensure_link(link: &Path, target: &Path) -> Result<bool> {
    if fs::read_link(link).is_ok_and(|found| found == target) {
        return Ok(false);
    }
    let replace = || -> io::Result<()> {
        make_folder(parent(link))?;
        let make = |temporary: &Path| std::os::unix::fs::symlink(target, temporary);
        tempfile::Builder::new().prefix(TEMPORARY).make_in(parent(link), make)?.persist(link)?;
        sync_parent(link)
    };
    replace().with_context(|| format!("cannot link {}", link.display())).map(|()| true)
}

/// A JSON record that carries the version of its format.
pub trait Record: Serialize + DeserializeOwned {
    const FORMAT: u32;

    fn load(path: &Path) -> Result<Option<Self>> {
        read(path)?.map(|bytes| Self::from_bytes(&path.display().to_string(), &bytes)).transpose()
    }

    fn from_bytes(what: &str, bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Marked {
            format: u32,
        }
        let damaged = || format!("{what} is damaged");
        let Marked { format } = serde_json::from_slice(bytes).with_context(damaged)?;
        kubestead_spec::check_format(what, format, Self::FORMAT)?;
        serde_json::from_slice(bytes).with_context(damaged)
    }

    fn to_bytes(&self) -> Result<Vec<u8>> {
        #[derive(Serialize)]
        struct Marked<'a, T> {
            format: u32,
            #[serde(flatten)]
            record: &'a T,
        }
        Ok(serde_json::to_vec_pretty(&Marked { format: Self::FORMAT, record: self })?)
    }

    /// Writes the record to a file that only its owner can read, unless the file is up to date. Returns whether it
    /// wrote the file.
    fn save(&self, path: &Path) -> Result<bool> {
        ensure(path, self.to_bytes()?, PRIVATE)
    }
}

impl Record for kubestead_spec::survey::Owner {
    const FORMAT: u32 = 1;
}

impl Record for kubestead_spec::pool::PoolToken {
    const FORMAT: u32 = 1;
}

impl Record for kubestead_spec::pool::Invitation {
    const FORMAT: u32 = 1;
}

/// Removes a file or a tree without following a link or entering a mount.
///
/// Returns the mounts that it met. They stay, with the folders above them.
pub fn remove_tree(path: &Path) -> Result<Vec<PathBuf>> {
    let mut mounts = Vec::new();
    let name = path.file_name().with_context(|| format!("refusing to remove {}", path.display()))?;
    let mut remove = || -> io::Result<()> {
        let Some(folder) = optional(File::open(parent(path)))? else { return Ok(()) };
        let mount = rustix::fs::statx(&folder, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id;
        remove_entry(folder.as_fd(), name, mount, path, &mut mounts)
    };
    remove().with_context(|| format!("cannot remove {}", path.display()))?;
    Ok(mounts)
}

/// Like [`remove_tree`], but a mount is an error.
pub fn remove(path: &Path) -> Result<()> {
    if let Some(mount) = remove_tree(path)?.first() {
        bail!(Diagnostic::new(
            format!("{} is a mount, so it and its data stay", mount.display()),
            "unmount it and run this again"
        ));
    }
    Ok(())
}

fn remove_entry(
    folder: BorrowedFd<'_>,
    name: &OsStr,
    mount: u64,
    path: &Path,
    mounts: &mut Vec<PathBuf>,
) -> io::Result<()> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    let found = rustix::fs::statx(folder, name, flags, StatxFlags::TYPE | StatxFlags::MNT_ID);
    let Some(found) = optional(found.map_err(io::Error::from))? else { return Ok(()) };
    if found.stx_mask & StatxFlags::MNT_ID.bits() == 0 {
        return Err(io::Error::other("kernels before 5.8 cannot tell mounts apart"));
    }
    if found.stx_mnt_id != mount {
        mounts.push(path.to_owned());
        return Ok(());
    }
    if FileType::from_raw_mode(found.stx_mode.into()) != FileType::Directory {
        return Ok(rustix::fs::unlinkat(folder, name, AtFlags::empty())?);
    }
    let inner =
        rustix::fs::openat(folder, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    let before = mounts.len();
    for entry in Dir::read_from(&inner)?.collect::<Result<Vec<_>, _>>()? {
        let child = OsStr::from_bytes(entry.file_name().to_bytes());
        if child != "." && child != ".." {
            remove_entry(inner.as_fd(), child, mount, &path.join(child), mounts)?;
        }
    }
    if mounts.len() == before {
        rustix::fs::unlinkat(folder, name, AtFlags::REMOVEDIR)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ensure_writes_only_what_differs() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a/b/file");
        assert!(ensure(&path, "one", PRIVATE).unwrap());
        assert!(!ensure(&path, "one", PRIVATE).unwrap());
        assert!(ensure(&path, "one", PUBLIC).unwrap());
        assert!(ensure(&path, "two", PUBLIC).unwrap());
        assert!(create(&path, "three", PUBLIC).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"two");
        assert_eq!(list(parent(&path)).unwrap(), ["file"]);
    }

    #[test]
    fn a_fifo_or_a_device_is_refused_and_a_shells_pipe_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let fifo = folder.path().join("fifo");
        rustix::fs::mknodat(rustix::fs::CWD, &fifo, FileType::Fifo, Mode::RWXU, 0).unwrap();
        for (path, kind) in [(fifo.as_path(), "a FIFO"), (Path::new("/dev/zero"), "a device")] {
            assert!(read_up_to(path, 10).unwrap_err().to_string().contains(kind));
            assert!(format!("{:#}", read(path).unwrap_err()).contains(kind));
            assert!(format!("{:#}", crate::store::measure(path).unwrap_err()).contains(kind));
        }
        assert_eq!(read(Path::new("/dev/null")).unwrap(), Some(Vec::new()));

        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(b"text").unwrap();
        let pipe = PathBuf::from(format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&reader)));
        assert!(read_plain_up_to(&pipe, 3).is_err());
        assert_eq!(read_up_to(&pipe, 3).unwrap(), b"text");
    }

    #[test]
    fn removal_does_not_follow_links() {
        let folder = tempfile::tempdir().unwrap();
        let ours = folder.path().join("ours");
        let theirs = folder.path().join("theirs");
        write(&theirs.join("data"), "keep", PUBLIC).unwrap();
        ensure_link(&ours.join("deep/link"), &theirs).unwrap();
        remove(&ours).unwrap();
        remove(&ours).unwrap();
        assert_eq!(list(folder.path()).unwrap(), ["theirs"]);
        assert_eq!(list(&theirs).unwrap(), ["data"]);
    }

    #[test]
    fn a_record_from_a_newer_release_is_refused() {
        #[derive(Debug, PartialEq, Serialize, Deserialize)]
        struct Note {
            text: String,
        }
        impl Record for Note {
            const FORMAT: u32 = 1;
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("note.json");
        assert_eq!(Note::load(&path).unwrap(), None);
        Note { text: "a".into() }.save(&path).unwrap();
        assert_eq!(Note::load(&path).unwrap(), Some(Note { text: "a".into() }));
        write(&path, r#"{"format": 2, "text": "a"}"#, PRIVATE).unwrap();
        assert!(Note::load(&path).unwrap_err().to_string().contains("has format 2"));
    }
}
