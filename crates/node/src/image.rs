//! Container images of one layer, built with no registry and no daemon.

use std::io;

use kubestead_spec::Digest;
use kubestead_spec::lock::Arch;
use serde_json::json;

fn pack(files: &[(&str, &[u8])]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, path.trim_start_matches('/'), *content)?;
    }
    archive.into_inner()
}

/// An archive as `docker save` writes one. `config` is the image's `Entrypoint`, `User`, `Env` and so on.
/// The same input gives the same bytes.
pub fn archive(name: &str, files: &[(&str, &[u8])], config: &serde_json::Value) -> io::Result<Vec<u8>> {
    let layer = pack(files)?;
    let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{}", Digest::of(&layer))]});
    let config = json!({"architecture": Arch::OURS, "os": "linux", "config": config, "rootfs": rootfs}).to_string();
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]).to_string();
    pack(&[("manifest.json", manifest.as_bytes()), ("config.json", config.as_bytes()), ("layer.tar", &layer)])
}
