//! The backup file: a gzipped tar inside age, so that `age -d | tar xz` opens it too.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};

use anyhow::{Result, anyhow};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use kubestead_pki::sops::{self, DecryptError, Keyring};
use kubestead_spec::lock::Artifact;
use kubestead_spec::{BadInput, Diagnostic, Name, Secret, Version};
use kubestead_sys::files::{self, Record};
use kubestead_sys::store;
use serde::{Deserialize, Serialize};

/// The names of the text files, in their order in the archive. The snapshot follows them.
const TEXTS: [&str; 4] = ["manifest.json", "secrets.json", "cluster.yaml", "cluster.lock"];
const SNAPSHOT: &str = "snapshot.db";
const MAX_TEXT: u64 = 16 << 20;
const AGE_MAGIC: &[u8] = b"age-encryption.org/v1\n";
/// The last line of an age header starts with this.
const AGE_HEADER_END: &[u8] = b"\n--- ";
/// The length of the rest of the header's last line: a MAC in base64 and a newline.
const AGE_MAC_BYTES: usize = 44;
/// The size limit of an age header. It leaves room for hundreds of recipients.
const MAX_HEADER: u64 = 1 << 20;

/// Returns whether these bytes start with a complete age header. Without this check, age would read any amount of input
/// in search of the header's end.
fn has_age_header(start: &[u8]) -> bool {
    let is_last_line = |line: &[u8]| line.starts_with(AGE_HEADER_END) && line.ends_with(b"\n");
    start.starts_with(AGE_MAGIC) && start.windows(AGE_HEADER_END.len() + AGE_MAC_BYTES).any(is_last_line)
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub taken_at: Timestamp,
    pub node: Name,
    /// The version of the API server. The cluster file may name a newer one.
    pub kubernetes: Version,
    pub etcd: String,
    /// The revision of etcd just before the snapshot was taken.
    pub revision: u64,
    pub recipients: Vec<String>,
}

impl Record for Manifest {
    const FORMAT: u32 = 1;
}

/// Everything in a backup except the etcd snapshot.
#[derive(Debug, Clone, PartialEq)]
pub struct Contents {
    pub manifest: Manifest,
    pub secrets: Secret,
    /// The cluster file as it was last applied.
    pub cluster: String,
    pub lock: String,
}

impl Contents {
    pub fn write(&self, snapshot: &File, to: impl Write) -> Result<()> {
        let sealed = sops::encryptor(&self.manifest.recipients)?.wrap_output(BufWriter::new(to))?;
        let mut archive = tar::Builder::new(GzEncoder::new(sealed, Compression::fast()));
        let mut add = |name: &str, size: u64, content: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_size(size);
            header.set_mode(files::PRIVATE);
            header.set_mtime(self.manifest.taken_at.as_second().unsigned_abs());
            archive.append_data(&mut header, name, content)
        };
        let manifest = self.manifest.to_bytes()?;
        let texts =
            [manifest.as_slice(), self.secrets.expose().as_bytes(), self.cluster.as_bytes(), self.lock.as_bytes()];
        for (name, mut text) in TEXTS.into_iter().zip(texts) {
            add(name, text.len() as u64, &mut text)?;
        }
        add(SNAPSHOT, snapshot.metadata()?.len(), &mut BufReader::with_capacity(1 << 17, snapshot))?;
        Ok(archive.into_inner()?.finish()?.finish()?.flush()?)
    }

    /// Decrypts and unpacks a backup, and writes its snapshot to `snapshot`. It succeeds only after every byte has been
    /// authenticated. `title` names the file in errors.
    pub fn read(title: &str, mut from: impl Read, keyring: &Keyring, snapshot: impl Write) -> Result<(Self, Artifact)> {
        let damaged = |cause: &dyn std::fmt::Display| {
            let cure = "nothing was changed; take another copy of it, or another from `kubestead backup list`";
            anyhow!(BadInput::new(format!("{title} is damaged, or is no backup: {cause}"), cure))
        };
        let mut start = Vec::new();
        from.by_ref().take(MAX_HEADER).read_to_end(&mut start).map_err(|error| damaged(&error))?;
        if !has_age_header(&start) {
            return Err(damaged(&"it does not start with the header of an age file"));
        }
        let opened = keyring.open(BufReader::new(start.as_slice().chain(from))).map_err(|error| match error {
            DecryptError::NoMatchingKeys => anyhow!(BadInput::new(
                format!("none of your age keys opens {title}"),
                "nothing was changed; name a key in SOPS_AGE_KEY_FILE that opened secrets.sops.yaml when it was taken",
            )),
            other => damaged(&other),
        })?;
        let mut archive = tar::Archive::new(GzDecoder::new(opened));
        let mut texts = TEXTS.map(|_| String::new());
        let mut measured = None;
        let mut snapshot = BufWriter::new(snapshot);
        let unpack = || -> io::Result<()> {
            for entry in archive.entries()? {
                let entry = entry?;
                let name = entry.path()?.to_string_lossy().into_owned();
                if let Some(index) = TEXTS.iter().position(|known| *known == name) {
                    entry.take(MAX_TEXT).read_to_string(&mut texts[index])?;
                } else if name == SNAPSHOT {
                    measured = Some(store::copy_hashing(entry, &mut snapshot)?);
                }
            }
            // The tar archive ends before gzip and age have made their final checks, so read both streams to the end.
            let mut rest = archive.into_inner();
            io::copy(&mut rest, &mut io::sink())?;
            io::copy(&mut rest.into_inner(), &mut io::sink())?;
            snapshot.flush()
        };
        unpack().map_err(|error| match error.raw_os_error() {
            Some(_) => {
                anyhow!(Diagnostic::new(
                    format!("cannot unpack {title}: {error}"),
                    "make room in the cache folder, or set XDG_CACHE_HOME"
                ))
            }
            None => damaged(&error),
        })?;
        let [manifest, secrets, cluster, lock] = texts;
        let manifest = Manifest::from_bytes(title, manifest.as_bytes())?;
        Ok((
            Self { manifest, secrets: Secret::new(secrets), cluster, lock },
            measured.ok_or_else(|| damaged(&"it has no snapshot"))?,
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;

    fn keyring() -> Keyring {
        let mut keyring = Keyring::default();
        keyring.add(Keyring::generate().expose().as_bytes()).unwrap();
        keyring
    }

    #[test]
    fn a_large_file_that_is_no_backup_is_refused_after_its_first_bytes() {
        const SIZE: u64 = 64 << 20;
        for start in [b"".as_slice(), AGE_MAGIC, b"age-encryption.org/v1\n-> X25519 a\nb\n--- "] {
            let mut zeros = io::repeat(0).take(SIZE);
            let error = Contents::read("it", start.chain(&mut zeros), &keyring(), io::sink()).unwrap_err();
            assert!(error.to_string().contains("is no backup"), "{error}");
            assert!(SIZE - zeros.limit() <= MAX_HEADER);
        }
    }

    #[test]
    fn it_opens_whole_with_the_right_key_or_not_at_all() {
        let ours = keyring();
        let data = (0..6000).flat_map(|_| kubestead_pki::random::<32>()).collect::<Vec<u8>>();
        let manifest = Manifest {
            taken_at: Timestamp::now(),
            node: "cp".parse().unwrap(),
            kubernetes: "1.34.3".parse().unwrap(),
            etcd: "3.5.16".into(),
            revision: 7,
            recipients: vec![keyring().recipient().unwrap(), ours.recipient().unwrap()],
        };
        let contents = Contents { manifest, secrets: Secret::new("keys"), cluster: "file".into(), lock: "lock".into() };
        let mut snapshot = tempfile::tempfile().unwrap();
        let mut file = Vec::new();
        let mut back = Vec::new();
        snapshot.write_all(&data).and_then(|()| snapshot.rewind()).unwrap();
        contents.write(&snapshot, &mut file).unwrap();
        assert_eq!(Contents::read("it", file.as_slice(), &ours, &mut back).unwrap().0, contents);
        assert!(back == data);

        let refusal = |file: &[u8], keyring: &Keyring| {
            Contents::read("it", file, keyring, io::sink()).unwrap_err().downcast::<BadInput>().unwrap().0.cause
        };
        assert_eq!(refusal(&file, &keyring()), "none of your age keys opens it");
        for at in [0, 10, 1000, 70_000, file.len() / 2, file.len() - 17, file.len() - 1] {
            let mut flipped = file.clone();
            flipped[at] ^= 1;
            assert!(
                [refusal(&flipped, &ours), refusal(&file[..at], &ours)].iter().all(|cause| cause.contains("damaged")),
                "{at}"
            );
        }
    }
}
