//! Builds the values with which the chart kube-prometheus-stack finds every component.

use kubestead_spec::cluster::Cluster;
use kubestead_spec::metrics::MetricsSource;
use serde_json::{Value, json};

use super::{alerts, scrape};

pub(super) fn values(cluster: &Cluster) -> Value {
    // The chart looks for these components among pods, and would find none. They stay enabled, because that setting
    // also brings their dashboards and rules.
    let through_agents = json!({"service": {"enabled": false}, "serviceMonitor": {"enabled": false}});
    let has_proxy = scrape::is_served(cluster, MetricsSource::KubeProxy);
    let proxy = if has_proxy { through_agents.clone() } else { json!({"enabled": false}) };
    // The chart's own monitor finds CoreDNS's pods. They serve plain HTTP, so it must not send them its token.
    let dns_pods = json!({"serviceMonitor": {"bearerTokenFile": ""}});
    let dns = if scrape::is_served(cluster, MetricsSource::CoreDns) { through_agents.clone() } else { dns_pods };
    json!({
        "kubelet": {"serviceMonitor": {"insecureSkipVerify": false}},
        "kubeEtcd": through_agents,
        "kubeControllerManager": through_agents,
        "kubeScheduler": through_agents,
        "kubeProxy": proxy,
        "coreDns": dns,
        "prometheus": {"prometheusSpec": {"additionalScrapeConfigs": scrape::agent_jobs(cluster)}},
        "additionalPrometheusRulesMap": {"kubestead": alerts::rules()},
    })
}
