//! `export monitoring`, and what real Prometheus makes of it.

use kubestead_spec::yaml;
use kubestead_testkit::{Background, Cluster, run};
use serde_json::{Value, json};

const RULES_FILE: &str = "kubestead-rules.yml";
const CASES: &str = include_str!("alerts.yml");

fn user(spec: Value) -> Cluster {
    Cluster::new(env!("CARGO_BIN_EXE_kubestead"), spec)
}

fn exported(user: &Cluster) -> Value {
    user.run(&["export", "monitoring", "-o", "json"]).json()
}

fn part(user: &Cluster, name: &str) -> String {
    user.run(&["export", "monitoring", "--part", name]).ok()
}

fn read(text: &str) -> Value {
    yaml::typed(&yaml::parse(text).unwrap()).unwrap()
}

fn job_names(jobs: &Value) -> String {
    let names: Vec<&str> = jobs.as_array().unwrap().iter().map(|job| job["job_name"].as_str().unwrap()).collect();
    names.join(" ")
}

fn chart_jobs(export: &Value) -> String {
    job_names(&export["chartValues"]["prometheus"]["prometheusSpec"]["additionalScrapeConfigs"])
}

#[test]
fn monitoring_is_exported_whole_and_in_parts_with_no_cluster() {
    let user = user(json!({}));
    let export = exported(&user);
    for (name, field) in [("config", "config"), ("rules", "rules"), ("rbac", "rbac"), ("chart-values", "chartValues")] {
        assert_eq!(read(&part(&user, name)), export[field]);
    }
    let whole = user.run(&["export", "monitoring"]).ok();
    let (config, rules) = whole.split_once("\n---\n").unwrap();
    assert_eq!(read(config), export["config"]);
    assert_eq!(read(rules), export["rules"]);

    let rbac = user.run(&["export", "monitoring", "--part", "rbac", "--namespace", "eyes", "-o", "json"]).json();
    assert_eq!(rbac["items"][0]["metadata"], json!({"name": "prometheus", "namespace": "eyes"}));
    assert_eq!(rbac["items"][2]["subjects"][0]["namespace"], "eyes");
    user.run(&["export", "monitoring", "--namespace", "Eyes"]).fails(2, &["not a valid name"]);
}

#[test]
fn the_monitoring_jobs_follow_the_file_and_send_the_token_only_over_verified_tls() {
    let always = "kubestead kube-etcd kube-controller-manager kube-scheduler";
    let export = exported(&user(json!({"network": {"runAs": "daemonset"}})));
    assert_eq!(chart_jobs(&export), format!("{always} kube-proxy coredns containerd kubestead-network"));
    assert_eq!(
        job_names(&export["config"]["scrape_configs"]),
        format!("apiserver kubelet kubelet-cadvisor kubelet-probes {}", chart_jobs(&export))
    );
    for job in export["config"]["scrape_configs"].as_array().unwrap() {
        assert_eq!(job["scheme"], "https");
        assert_eq!(job["tls_config"], json!({"ca_file": "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"}));
    }

    let export =
        exported(&user(json!({"network": {"plugin": "none", "kubeProxy": "off", "dns": {"runAs": "deployment"}}})));
    assert_eq!(chart_jobs(&export), format!("{always} containerd"));
    assert_eq!(export["chartValues"]["kubeProxy"], json!({"enabled": false}));
    assert_eq!(export["chartValues"]["coreDns"], json!({"serviceMonitor": {"bearerTokenFile": ""}}));
    let dns = export["config"]["scrape_configs"].as_array().unwrap().last().unwrap();
    assert!(dns["job_name"] == "coredns" && dns["authorization"].is_null(), "{dns}");
}

#[test]
fn every_alert_has_a_case_and_is_in_the_manual() {
    let manual = include_str!("../../../../../docs/monitoring.md");
    let export = exported(&user(json!({})));
    for group in export["rules"]["groups"].as_array().unwrap() {
        for rule in group["rules"].as_array().unwrap() {
            let name = rule["alert"].as_str().unwrap();
            assert!(CASES.contains(name) && manual.contains(name), "{name}");
        }
    }
}

#[test]
#[ignore = "needs promtool"]
fn real_promtool_fires_each_alert_for_its_cause_alone() {
    let user = user(json!({}));
    user.write(RULES_FILE, part(&user, "rules"));
    user.write("cases.yml", CASES);
    let promtool = |arguments: &[&str]| run(user.as_user("promtool".as_ref()).args(arguments), &[]).ok();
    promtool(&["test", "rules", "cases.yml"]);

    // Debian builds promtool without discovery for Kubernetes. The next test has Prometheus read that part.
    let mut config = read(&part(&user, "config"));
    for job in config["scrape_configs"].as_array_mut().unwrap() {
        job.as_object_mut().unwrap().remove("kubernetes_sd_configs");
    }
    user.write("prometheus.yml", config.to_string().replace("/var/run/secrets/kubernetes.io/serviceaccount/", ""));
    user.write("token", "");
    user.write("ca.crt", "");
    assert!(promtool(&["check", "config", "prometheus.yml"]).contains("22 rules found"));
}

#[test]
#[ignore = "needs prometheus"]
fn real_prometheus_loads_the_configuration() {
    let user = user(json!({"network": {"dns": {"runAs": "deployment"}}}));
    user.write(RULES_FILE, part(&user, "rules"));
    user.write("prometheus.yml", part(&user, "config"));
    let mut command = user.as_user("prometheus".as_ref());
    // Without this variable Prometheus looks for no API, even if the test itself runs in a pod.
    command.env_remove("KUBERNETES_SERVICE_HOST").arg("--web.listen-address=127.0.0.1:0");
    Background::start(&mut command).await_line("Server is ready");
}
