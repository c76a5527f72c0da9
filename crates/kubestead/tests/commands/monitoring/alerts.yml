# Cases for `promtool test rules`. Each compares all the alerts that fire, so a second alert for one cause fails it.
rule_files: [kubestead-rules.yml]
evaluation_interval: 1m
tests:
  - name: a sound cluster raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="kubestead", instance="a"}', values: 1x60}
      - {series: 'up{job="kube-etcd", instance="a"}', values: 1x60}
      - {series: 'up{job="their-own", instance="a"}', values: 0x60}
      - {series: 'kubestead_healthy{instance="a"}', values: 1x60}
      - {series: 'kubestead_paused{instance="a"}', values: 0x60}
      - {series: 'kubestead_check_passing{instance="a", check="dns"}', values: 1x60}
      - {series: 'kubestead_disk_size_bytes{instance="a", folders="/d"}', values: 100x60}
      - {series: 'kubestead_disk_free_bytes{instance="a", folders="/d"}', values: 20x60}
      - {series: 'kubestead_disk_inodes{instance="a", folders="/d"}', values: 0x60}
      - {series: 'kubestead_disk_free_inodes{instance="a", folders="/d"}', values: 0x60}
      - {series: 'kubestead_backup_failing{instance="a"}', values: 0x60}
      - {series: 'kubestead_backup_due_timestamp_seconds{instance="a"}', values: 3600x60}
      - {series: 'kubestead_addon_ready{instance="a", addon="shop"}', values: 1x60}
      - {series: 'kubestead_etcd_size_bytes{instance="a"}', values: 70x60}
      - {series: 'kubestead_etcd_quota_bytes{instance="a"}', values: 100x60}
      - {series: 'kubestead_etcd_space_alarm{instance="a"}', values: 0x60}
      - {series: 'kubestead_etcd_damaged{instance="a"}', values: 0x60}
      - {series: 'kubestead_certificate_overdue{instance="a", certificate="agent"}', values: 0x60}
      - {series: 'kubestead_ca_expiry_timestamp_seconds{instance="a", ca="ca"}', values: 8000000x60}
      - {series: 'kubestead_api_certificate_expiry_timestamp_seconds{instance="a"}', values: 1300000x60}
      - {series: 'kubestead_end_of_life_timestamp_seconds{instance="a", minor="1.34"}', values: 2700000x60}
      - {series: 'kubestead_version_info{instance="a", component="kubelet", version="1.34.3"}', values: 1x60}
      - {series: 'kubestead_version_info{instance="a", component="etcd", version="3.5.16"}', values: 1x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1h, exp_samples: []}

  - name: a rolling upgrade with a reboot raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="kubestead", instance="a"}', values: 1x60}
      - {series: 'up{job="kubestead", instance="b"}', values: 1x4 0x6 1x48}
      - {series: 'kubestead_healthy{instance="a"}', values: 1x60}
      - {series: 'kubestead_healthy{instance="b"}', values: 1x4 stale _x6 0x3 1x44}
      - {series: 'kubestead_check_passing{instance="a", check="peer", peer="b"}', values: 1x4 0x10 1x44}
      - {series: 'kubestead_check_passing{instance="b", check="dns"}', values: 1x4 stale _x6 0x1 1x46}
      - {series: 'kubestead_restarts_total{instance="a", component="kube-scheduler"}', values: 0+1x4 4x55}
      - {series: 'kubestead_version_info{instance="a", component="kubelet", version="1.34.3"}', values: 1x60}
      - {series: 'kubestead_version_info{instance="b", component="kubelet", version="1.33.5"}', values: 1x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: a node that is off raises one alert
    interval: 1m
    input_series:
      - {series: 'up{job="kubestead", instance="a"}', values: 1x20}
      - {series: 'up{job="kubestead", instance="b"}', values: 1 0x19}
      - {series: 'up{job="kubelet", instance="b"}', values: 1 0x19}
      - {series: 'kubestead_healthy{instance="a"}', values: 1x20}
      - {series: 'kubestead_healthy{instance="b"}', values: 1 stale}
      - {series: 'kubestead_check_passing{instance="a", check="peer", peer="b"}', values: 1 0x19}
      - {series: 'kubestead_check_passing{instance="b", check="dns"}', values: 1 stale}
    promql_expr_test:
      - expr: &firing count without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KubesteadAgentDown", instance="b"}', value: 1}

  - name: a peer is reported only between two healthy nodes that both have checks
    interval: 1m
    input_series:
      - {series: 'up{job="kubestead", instance="a"}', values: 1x20}
      - {series: 'kubestead_healthy{instance="a"}', values: 1x20}
      - {series: 'kubestead_healthy{instance="b"}', values: 1x20}
      - {series: 'kubestead_healthy{instance="old"}', values: 1x20}
      - {series: 'kubestead_healthy{instance="walled"}', values: 0x20}
      - {series: 'kubestead_faults{instance="walled", kind="firewall"}', values: 1x20}
      - {series: 'kubestead_check_passing{instance="a", check="peer", peer="b"}', values: 0x20}
      - {series: 'kubestead_check_passing{instance="a", check="peer", peer="old"}', values: 0x20}
      - {series: 'kubestead_check_passing{instance="a", check="peer", peer="walled"}', values: 0x20}
      - {series: 'kubestead_check_passing{instance="b", check="dns"}', values: 1x20}
      - {series: 'kubestead_check_passing{instance="walled", check="dns"}', values: 0x20}
      - {series: 'kubestead_check_passing{instance="walled", check="peer", peer="a"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KubesteadPeerUnreachable", instance="a", check="peer", peer="b"}', value: 1}
          - {labels: '{alertname="KubesteadNodeFault", instance="walled", kind="firewall"}', value: 1}

  - name: each node raises the alert that is closest to its cause
    interval: 1m
    input_series:
      - {series: 'up{job="kubestead", instance="a"}', values: 1x40}
      - {series: 'kubestead_healthy{instance="a"}', values: 0x40}
      - {series: 'up{job="kube-proxy", instance="a"}', values: 0x40}
      - {series: 'kubestead_healthy{instance="b"}', values: 0x40}
      - {series: 'kubestead_check_passing{instance="b", check="dns"}', values: 0x40}
      - {series: 'kubestead_healthy{instance="c"}', values: 1x40}
      - {series: 'up{job="coredns", instance="c"}', values: 0x40}
      - {series: 'kubestead_restarts_total{instance="d", component="kubelet"}', values: 0+1x40}
      - {series: 'kubestead_disk_size_bytes{instance="e", folders="/d"}', values: 100x40}
      - {series: 'kubestead_disk_free_bytes{instance="e", folders="/d"}', values: 14x40}
      - {series: 'kubestead_disk_inodes{instance="f", folders="/d"}', values: 100x40}
      - {series: 'kubestead_disk_free_inodes{instance="f", folders="/d"}', values: 9x40}
      - {series: 'kubestead_disk_size_bytes{instance="g", folders="/d"}', values: 100x40}
      - {series: 'kubestead_disk_free_bytes{instance="g", folders="/d"}', values: 0x40}
      - {series: 'kubestead_faults{instance="g", kind="disk"}', values: 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="KubesteadNodeUnhealthy", instance="a"}', value: 1}
          - {labels: '{alertname="KubesteadCheckFailing", instance="b", check="dns"}', value: 1}
          - {labels: '{alertname="KubesteadTargetDown", instance="c"}', value: 1}
          - {labels: '{alertname="KubesteadComponentRestarting", instance="d", component="kubelet"}', value: 1}
          - {labels: '{alertname="KubesteadDiskFilling", instance="e", folders="/d"}', value: 1}
          - {labels: '{alertname="KubesteadDiskFilling", instance="f", folders="/d"}', value: 1}
          - {labels: '{alertname="KubesteadNodeFault", instance="g", kind="disk"}', value: 1}

  - name: a bucket that stays away is reported, and one failed upload is not
    interval: 1m
    input_series:
      - {series: 'kubestead_backup_failing{instance="a"}', values: 1x10}
      - {series: 'kubestead_backup_failing{instance="b"}', values: 0x3 1 0x5}
    alert_rule_test:
      - alertname: KubesteadBackupFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Scheduled backups or their uploads fail on a. `kubestead status` says why.

  - name: backups are overdue only when no node has taken one
    interval: 1m
    input_series:
      - {series: 'up{job="kubestead", instance="a"}', values: 1x150}
      - {series: 'kubestead_backup_due_timestamp_seconds{instance="a"}', values: 0x150}
      - {series: 'kubestead_backup_due_timestamp_seconds{instance="b"}', values: 3600x150}
    promql_expr_test:
      - {expr: *firing, eval_time: 2h, exp_samples: []}
      - expr: *firing
        eval_time: 135m
        exp_samples:
          - {labels: '{alertname="KubesteadBackupOverdue"}', value: 1}

  - name: the control plane's upkeep fails
    interval: 1m
    input_series:
      - {series: 'up{job="kubestead", instance="a"}', values: 1x20}
      - {series: 'kubestead_healthy{instance="a"}', values: 1x20}
      - {series: 'kubestead_duty_failing{instance="a", duty="nodes"}', values: 1x20}
      - {series: 'kubestead_addon_ready{instance="a", addon="shop"}', values: 0x20}
      - {series: 'kubestead_addon_ready{instance="b", addon="shop"}', values: 0x20}
      - {series: 'kubestead_etcd_size_bytes{instance="a"}', values: 81x20}
      - {series: 'kubestead_etcd_quota_bytes{instance="a"}', values: 100x20}
      - {series: 'kubestead_etcd_size_bytes{instance="b"}', values: 100x20}
      - {series: 'kubestead_etcd_quota_bytes{instance="b"}', values: 100x20}
      - {series: 'kubestead_etcd_space_alarm{instance="b"}', values: 1x20}
      - {series: 'kubestead_etcd_damaged{instance="c"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KubesteadDutyFailing", instance="a", duty="nodes"}', value: 1}
          - {labels: '{alertname="KubesteadAddonNotReady", addon="shop"}', value: 1}
          - {labels: '{alertname="KubesteadEtcdFilling", instance="a"}', value: 1}
          - {labels: '{alertname="KubesteadEtcdFull"}', value: 1}
          - {labels: '{alertname="KubesteadEtcdDamaged", instance="c"}', value: 1}

  - name: what ends is reported once for the cluster
    interval: 1m
    input_series:
      - {series: 'up{job="kubestead", instance="a"}', values: 1x20}
      - {series: 'kubestead_certificate_overdue{instance="a", certificate="agent"}', values: 1x20}
      - {series: 'kubestead_certificate_overdue{instance="a", certificate="coredns"}', values: 1x20}
      - {series: 'kubestead_ca_expiry_timestamp_seconds{instance="a", ca="ca"}', values: 7000000x20}
      - {series: 'kubestead_ca_expiry_timestamp_seconds{instance="b", ca="ca"}', values: 7000000x20}
      - {series: 'kubestead_api_certificate_expiry_timestamp_seconds{instance="a"}', values: 1200000x20}
      - {series: 'kubestead_end_of_life_timestamp_seconds{instance="a", minor="1.31"}', values: 0x20}
      - {series: 'kubestead_end_of_life_timestamp_seconds{instance="b", minor="1.31"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KubesteadCertificateNotRenewed", instance="a"}', value: 1}
          - {labels: '{alertname="KubesteadCaExpiring", ca="ca"}', value: 1}
          - {labels: '{alertname="KubesteadApiCertificateExpiring"}', value: 1}
          - {labels: '{alertname="KubesteadEndOfLife", minor="1.31"}', value: 1}

  - name: a pause and an upgrade are forgotten
    interval: 1m
    input_series:
      - {series: 'up{job="kubestead", instance="a"}', values: 1x730}
      - {series: 'kubestead_paused{instance="a"}', values: 1x730}
      - {series: 'kubestead_version_info{instance="a", component="kube-apiserver", version="1.34.3"}', values: 1x730}
      - {series: 'kubestead_version_info{instance="a", component="kubelet", version="1.33.5"}', values: 1x730}
    promql_expr_test:
      - expr: *firing
        eval_time: 725m
        exp_samples:
          - {labels: '{alertname="KubesteadNodePaused", instance="a"}', value: 1}
          - {labels: '{alertname="KubesteadUpgradeUnfinished"}', value: 1}

  - name: a Prometheus that finds no node says so
    interval: 1m
    input_series:
      - {series: 'up{job="their-own", instance="a"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KubesteadAgentsMissing"}', value: 1}
