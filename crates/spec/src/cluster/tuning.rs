//! The user's own flags and configuration for components.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::Cluster;
use super::validate::Faults;
use crate::Text;

blocks! {
    #[derive(Default)]
    #[serde(default)]
    pub struct Tuning {
        /// Flags by name, without their dashes. They replace ours of the same name.
        pub flags: BTreeMap<String, Text>,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct KubeletTuning {
        /// Flags by name, without their dashes.
        pub flags: BTreeMap<String, Text>,
        /// Fields of the KubeletConfiguration, merged over ours.
        pub config: Map<String, Value>,
    }
}

// What follows from the cluster's keys, addresses and data. A star stands for any text.
const ETCD: &str = "name data-dir wal-dir config-file force-new-cluster initial-cluster* initial-advertise-peer-urls \
    advertise-client-urls listen-client-urls listen-peer-urls *cert-file *key-file *trusted-ca-file *client-cert-auth";
const API_SERVER: &str = "advertise-address bind-address secure-port service-cluster-ip-range etcd-servers etcd-prefix \
    etcd-cafile etcd-certfile etcd-keyfile encryption-provider-config client-ca-file tls-cert-file tls-private-key-file \
    tls-sni-cert-key enable-bootstrap-token-auth service-account-key-file service-account-signing-key-file";
const CONTROLLER: &str = "kubeconfig secure-port tls-cert-file tls-private-key-file allocate-node-cidrs root-ca-file \
    cluster-signing-* service-account-private-key-file";
const KUBELET: &str = "config kubeconfig bootstrap-kubeconfig cert-dir hostname-override node-ip root-dir \
    rotate-*certificates tls-cert-file tls-private-key-file";
const KUBELET_CONFIG: &str = "apiVersion kind cgroupDriver containerRuntimeEndpoint healthzPort port registerWithTaints \
    rotateCertificates serverTLSBootstrap tlsCertFile tlsPrivateKeyFile";

fn is_among(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => name == pattern,
    })
}

fn flags(path: &str, flags: &BTreeMap<String, Text>, ours: &str, faults: &mut Faults) {
    for name in flags.keys() {
        let path = format!("{path}.flags.{name}");
        if !name.starts_with(|c: char| c.is_ascii_lowercase())
            || name.contains(|c: char| !c.is_ascii_alphanumeric() && c != '-')
        {
            faults.add(
                path,
                format!("{name:?} is not the name of a flag"),
                "write it without dashes in front, as in `v: 2`",
            );
        } else if is_among(ours, name) {
            faults.add(path, format!("the cluster depends on our value of --{name}"), "remove it");
        }
    }
}

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let planes = &cluster.spec.control_plane;
    let components = [
        ("apiServer", &planes.api_server, API_SERVER),
        ("controllerManager", &planes.controller_manager, CONTROLLER),
        ("scheduler", &planes.scheduler, CONTROLLER),
        ("etcd", &planes.etcd, ETCD),
    ];
    for (field, tuning, ours) in components {
        flags(&format!("spec.controlPlane.{field}"), &tuning.flags, ours, faults);
    }
    for group in cluster.groups() {
        let (path, kubelet) =
            (format!("{}.kubelet", group.path), group.pool.map_or(&planes.kubelet, |pool| &pool.kubelet));
        flags(&path, &kubelet.flags, KUBELET, faults);
        for key in kubelet.config.keys().filter(|key| is_among(KUBELET_CONFIG, key)) {
            faults.add(
                format!("{path}.config.{key}"),
                format!("the cluster depends on our value of {key}"),
                "remove it",
            );
        }
    }
}
