//! Checks that the cluster can store a copy of the file.

use super::faults::Faults;
use crate::cluster::Cluster;

/// The record of the applied file shares its ConfigMap with the lock.
const MAX_RECORD_BYTES: usize = 1000 << 10;
/// The operator's resource repeats the file in an annotation, and Kubernetes allows 256 KiB for all annotations.
const MAX_RESOURCE_BYTES: usize = 255 << 10;

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let (limit, holder) = if cluster.spec.operator.enabled {
        (MAX_RESOURCE_BYTES, "the operator's Cluster resource")
    } else {
        (MAX_RECORD_BYTES, "the cluster's record of it")
    };
    let size = cluster.recorded_bytes();
    if size <= limit {
        return;
    }
    let cause = format!(
        "this file takes {} KiB in {holder}, which is over the limit of {} KiB",
        size.div_ceil(1024),
        limit >> 10
    );
    let cure = "move large `content` into files beside this one and name them with `from`, or shorten the file";
    faults.add(cluster.largest_inline_file().unwrap_or("spec".into()), cause, cure);
}
