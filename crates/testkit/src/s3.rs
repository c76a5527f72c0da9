//! Runs a real S3 server, seaweedfs, which `scripts/setup --tests` provides.

use crate::{eventually, shell};

pub const BUCKET: &str = "backups";
pub const LOGIN: [&str; 2] = ["tester", "s3-canary-secret"];

/// Returns a script that serves S3 on a port of `address`, and keeps the server's other ports on loopback. The server
/// works in the current folder.
pub fn server(program: &str, address: &str, ports: &[u16; 8]) -> String {
    let names = ["s3", "master", "volume", "filer"]
        .into_iter()
        .flat_map(|part| [format!("{part}.port"), format!("{part}.port.grpc")]);
    let ports: Vec<String> = names.zip(ports).map(|(name, port)| format!("-{name}={port}")).collect();
    format!(
        "AWS_ACCESS_KEY_ID={} AWS_SECRET_ACCESS_KEY={} exec {program} server -dir=. -ip=127.0.0.1 -s3 -s3.ip.bind={address} {} \
         -s3.port.iceberg=0 -master.telemetry=false -master.raftHashicorp -master.volumeSizeLimitMB=64 -volume.minFreeSpace=0 >log 2>&1",
        LOGIN[0],
        LOGIN[1],
        ports.join(" ")
    )
}

/// Waits for the server, and makes the bucket.
pub fn make_bucket(endpoint: &str) {
    let request = format!(
        "curl -fsS --noproxy '*' -m 20 --aws-sigv4 aws:amz:us-east-1:s3 -u {} -H x-amz-content-sha256:UNSIGNED-PAYLOAD",
        LOGIN.join(":")
    );
    eventually("the bucket", || {
        shell(&format!(
            "{request} -X PUT {endpoint}/{BUCKET} || true; {request} -X PUT -d theirs {endpoint}/{BUCKET}/notes.txt"
        ))
        .result()
    });
}
