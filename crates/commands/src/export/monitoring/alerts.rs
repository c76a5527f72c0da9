//! The alert rules. One cause raises one alert, and each waits longer than an upgrade or a reboot disturbs a node.

use serde_json::{Value, json};

struct Alert {
    name: &'static str,
    expression: &'static str,
    /// How long the expression must hold before the alert fires.
    delay: &'static str,
    severity: &'static str,
    summary: &'static str,
}

const CRITICAL: &str = "critical";
const WARNING: &str = "warning";

const NODES: &[Alert] = &[
    Alert {
        name: "KubesteadAgentDown",
        expression: "up{job='kubestead'} == 0",
        delay: "10m",
        severity: CRITICAL,
        summary: "The agent on {{ $labels.instance }} cannot be scraped. Run `kubestead status`.",
    },
    Alert {
        name: "KubesteadAgentsMissing",
        expression: "absent(up{job='kubestead'})",
        delay: "10m",
        severity: CRITICAL,
        summary: "Prometheus finds no node, so no other alert of Kubestead can fire. Check that it may list Nodes.",
    },
    Alert {
        name: "KubesteadNodeFault",
        expression: "kubestead_faults > 0",
        delay: "3m",
        severity: CRITICAL,
        summary: "{{ $labels.instance }} has a fault of the kind {{ $labels.kind }}. `kubestead status` has the cure.",
    },
    Alert {
        name: "KubesteadCheckFailing",
        expression: "kubestead_check_passing{peer=''} == 0 unless on (instance) kubestead_faults > 0",
        delay: "5m",
        severity: CRITICAL,
        summary: "The {{ $labels.check }} check fails for pods on {{ $labels.instance }}. Run `kubestead status`.",
    },
    Alert {
        name: "KubesteadNodeUnhealthy",
        expression: "kubestead_healthy == 0 unless on (instance) kubestead_faults > 0 \
            unless on (instance) kubestead_check_passing{peer=''} == 0",
        delay: "10m",
        severity: CRITICAL,
        summary: "{{ $labels.instance }} is not healthy. `kubestead status` says what it waits for.",
    },
    // A node that is off or unhealthy has an alert of its own, and one with no checks does not answer those of others.
    Alert {
        name: "KubesteadPeerUnreachable",
        expression: "kubestead_check_passing{peer!=''} == 0 and on (instance) kubestead_healthy == 1 \
            and on (peer) label_replace(kubestead_healthy == 1 and on (instance) kubestead_check_passing, \
            'peer', '$1', 'instance', '(.*)')",
        delay: "5m",
        severity: CRITICAL,
        summary: "Pods on {{ $labels.instance }} cannot reach pods or the API on {{ $labels.peer }}. Run `kubestead status`.",
    },
    Alert {
        name: "KubesteadTargetDown",
        expression: "up{job=~'apiserver|kubelet|kube-etcd|kube-controller-manager|kube-scheduler|kube-proxy|\
            coredns|containerd|kubestead-network'} == 0 and on (instance) kubestead_healthy == 1",
        delay: "10m",
        severity: WARNING,
        summary: "{{ $labels.job }} on {{ $labels.instance }} cannot be scraped. Its target in Prometheus says why.",
    },
    Alert {
        name: "KubesteadComponentRestarting",
        expression: "increase(kubestead_restarts_total[30m]) > 8 unless on (instance) kubestead_faults > 0",
        delay: "10m",
        severity: WARNING,
        summary: "{{ $labels.component }} keeps restarting on {{ $labels.instance }}. Read `kubestead logs`.",
    },
    Alert {
        name: "KubesteadNodePaused",
        expression: "kubestead_paused == 1",
        delay: "6h",
        severity: WARNING,
        summary: "Nothing is repaired on {{ $labels.instance }}. Run `kubestead resume {{ $labels.instance }}`.",
    },
    Alert {
        name: "KubesteadDiskFilling",
        expression: "(kubestead_disk_free_bytes / kubestead_disk_size_bytes < 0.15 \
            or kubestead_disk_free_inodes / kubestead_disk_inodes < 0.1) \
            unless on (instance) kubestead_faults{kind='disk'}",
        delay: "15m",
        severity: WARNING,
        summary: "The disk of {{ $labels.folders }} on {{ $labels.instance }} is running out of space or inodes.",
    },
];

const UPKEEP: &[Alert] = &[
    Alert {
        name: "KubesteadBackupFailing",
        expression: "kubestead_backup_failing == 1",
        delay: "3m",
        severity: WARNING,
        summary: "Scheduled backups or their uploads fail on {{ $labels.instance }}. `kubestead status` says why.",
    },
    // One node's backup is enough, so the latest due time counts.
    Alert {
        name: "KubesteadBackupOverdue",
        expression: "time() - max without (instance) (kubestead_backup_due_timestamp_seconds) > 3600",
        delay: "10m",
        severity: CRITICAL,
        summary: "No node has taken the backup that was due over an hour ago. Run `kubestead status`.",
    },
    Alert {
        name: "KubesteadDutyFailing",
        expression: "kubestead_duty_failing == 1 and on (instance) kubestead_healthy == 1",
        delay: "10m",
        severity: WARNING,
        summary: "The duty {{ $labels.duty }} keeps failing on {{ $labels.instance }}. `kubestead status` says why.",
    },
    Alert {
        name: "KubesteadAddonNotReady",
        expression: "min without (instance) (kubestead_addon_ready) == 0",
        delay: "15m",
        severity: WARNING,
        summary: "The add-on {{ $labels.addon }} is not ready. `kubestead status` says why.",
    },
    Alert {
        name: "KubesteadEtcdFilling",
        expression: "kubestead_etcd_size_bytes / kubestead_etcd_quota_bytes > 0.8 \
            unless on (instance) kubestead_etcd_space_alarm == 1",
        delay: "10m",
        severity: WARNING,
        summary: "etcd on {{ $labels.instance }} nears its quota. Delete objects, or raise quota-backend-bytes.",
    },
    Alert {
        name: "KubesteadEtcdFull",
        expression: "max without (instance) (kubestead_etcd_space_alarm) == 1",
        delay: "2m",
        severity: CRITICAL,
        summary: "etcd is at its quota and refuses writes. Raise its flag quota-backend-bytes.",
    },
    Alert {
        name: "KubesteadEtcdDamaged",
        expression: "kubestead_etcd_damaged == 1",
        delay: "2m",
        severity: CRITICAL,
        summary: "etcd's data on {{ $labels.instance }} is damaged. `kubestead status` has the cure.",
    },
];

const EXPIRY: &[Alert] = &[
    Alert {
        name: "KubesteadCertificateNotRenewed",
        expression: "max without (certificate) (kubestead_certificate_overdue) == 1",
        delay: "15m",
        severity: WARNING,
        summary: "{{ $labels.instance }} has not renewed a certificate in time. Run `kubestead status`.",
    },
    Alert {
        name: "KubesteadCaExpiring",
        expression: "min without (instance) (kubestead_ca_expiry_timestamp_seconds) - time() < 90 * 86400",
        delay: "15m",
        severity: WARNING,
        summary: "The CA {{ $labels.ca }} ends within 90 days. Run `kubestead rotate ca`.",
    },
    Alert {
        name: "KubesteadApiCertificateExpiring",
        expression: "min without (instance) (kubestead_api_certificate_expiry_timestamp_seconds) - time() < 14 * 86400",
        delay: "15m",
        severity: WARNING,
        summary: "The certificate in api.certificate ends within 14 days. Replace it, and run `kubestead apply`.",
    },
    Alert {
        name: "KubesteadUpgradeUnfinished",
        expression: "count without (version) (count without (instance, component) \
            (kubestead_version_info{component=~'kube-apiserver|kubelet'})) > 1",
        delay: "12h",
        severity: WARNING,
        summary: "The nodes run several versions of Kubernetes. Run `kubestead apply`.",
    },
    Alert {
        name: "KubesteadEndOfLife",
        expression: "min without (instance) (kubestead_end_of_life_timestamp_seconds) - time() < 30 * 86400",
        delay: "15m",
        severity: WARNING,
        summary: "Upstream's patches for Kubernetes {{ $labels.minor }} have ended, or will within 30 days. Upgrade.",
    },
];

fn group(name: &str, alerts: &[Alert]) -> Value {
    let rule = |alert: &Alert| {
        json!({
            "alert": alert.name,
            "expr": alert.expression,
            "for": alert.delay,
            "labels": {"severity": alert.severity},
            "annotations": {"summary": alert.summary},
        })
    };
    json!({"name": name, "rules": alerts.iter().map(rule).collect::<Vec<_>>()})
}

/// Returns a file of rules, in Prometheus' format.
pub(super) fn rules() -> Value {
    let groups =
        [group("kubestead-nodes", NODES), group("kubestead-upkeep", UPKEEP), group("kubestead-expiry", EXPIRY)];
    json!({"groups": groups})
}
