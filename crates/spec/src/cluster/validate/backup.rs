//! Checks how many backups are kept, and the bucket.

use super::faults::Faults;
use crate::Endpoint;
use crate::cluster::Cluster;

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let backup = &cluster.spec.backup;
    for (field, _) in [("keep", backup.keep), ("maxSize", backup.max_size)].into_iter().filter(|(_, limit)| *limit == 0)
    {
        faults.add(
            format!("spec.backup.{field}"),
            "no backup would stay",
            "use 1 or more; to take none, set `schedule: off`",
        );
    }
    let Some(s3) = &backup.s3 else { return };
    if Endpoint::of_url(&s3.endpoint).is_none() {
        faults.add("spec.backup.s3.endpoint", "this is not a plain URL", "write it as https://host, with no login");
    }
    let plain = |word: &str| {
        !word.trim_matches('.').is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    if !plain(&s3.bucket) {
        faults.add(
            "spec.backup.s3.bucket",
            "this is not a bucket's name",
            "write only the name; a folder goes in `prefix`",
        );
    }
    if !s3.prefix.split('/').filter(|word| !word.is_empty()).all(plain) {
        faults.add(
            "spec.backup.s3.prefix",
            "this is not a plain folder",
            "use letters, digits and . _ - between slashes",
        );
    }
}
