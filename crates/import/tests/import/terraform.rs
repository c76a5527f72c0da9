use serde_json::{Value, json};

use super::*;

fn claiming() -> Options {
    Options { claim: true, ..Options::default() }
}

fn variables(cluster: Value, options: &Options) -> Imported {
    let text = json!({"environment": "e", "aws_region": "eu-west-1", "k8s_cluster": cluster}).to_string();
    from(&[("e.tfvars.json", &text)], options).unwrap()
}

fn group(name: &str, count: u32, class: &str) -> Value {
    json!({"group_name": name, "machine_count": count, "machine_type": "cx23", "component_classes": [class]})
}

#[test]
fn an_environment_becomes_a_short_file() {
    let imported = import(&sample("shop.tfvars"), &Options::default()).unwrap();
    let wanted = "\
apiVersion: kubestead.dev/v1
kind: Cluster
metadata:
  name: shop
spec:
  version: 1.34.3
  provider:
    hetzner:
      location: nbg1
      sshKeys:
        - \"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA\"
        - \"on call\"
  controlPlane:
    count: 3
    runWorkloads: true
    machineType: cx23
    image: ubuntu-22.04
  pools:
    - name: big-disk
      ids: [2, 7]
      machineType: cx43
      image: ubuntu-22.04
      volume: {size: 200, format: xfs}
  loadBalancer:
    ports:
      - {name: http, listen: 80, destination: 8080}
      - {name: https, listen: 443, destination: 8443}
  dns:
    zone: example.org
    provider: route53
    names: [www.shop, api.shop]
    spf: true
    spfName: shop
";
    assert_eq!(imported.text, wanted.replace("1.34.3", &kubestead_spec::Version::NEWEST_TESTED.to_string()));
    reports(&imported, &["[0].volume: left out", "so it is big-disk", "hcloud_token: left out", "With --claim"]);
}

#[test]
fn claims_and_records_keep_the_names_that_terraform_gave() {
    let options = Options { name: "new".parse().ok(), version: "1.32".parse().ok(), claim: true };
    let imported = import(&sample("shop.tfvars"), &options).unwrap();
    let spec = &imported.cluster["spec"];
    let claims = json!({
        "new-cp-1": "shop-cps-01", "new-cp-2": "shop-cps-02", "new-cp-3": "shop-cps-03",
        "new-big-disk-2": "shop-Big_Disk-2", "new-big-disk-7": "shop-Big_Disk-7",
    });
    assert_eq!(spec["provider"]["hetzner"]["claim"], claims);
    assert_eq!((&spec["version"], &spec["dns"]["names"][0]), (&json!("1.32"), &json!("www.shop")));
    assert!(!imported.text.contains("image"));
    reports(&imported, &["Kubestead's to delete", "blank of Kubernetes", "terraform state rm"]);
}

#[test]
fn control_plane_groups_merge_and_an_even_machine_becomes_a_worker() {
    let groups = [group("a", 2, "controlplane"), group("cp", 2, "controlplane"), group("db", 1, "cassandra")];
    let imported = variables(json!({"cloud": "hetzner", "machine_groups": groups}), &claiming());
    let spec = &imported.cluster["spec"];
    assert_eq!(spec["controlPlane"], json!({"count": 3, "machineType": "cx23"}));
    assert_eq!(spec["pools"], json!([{"name": "cp-2", "ids": [2], "machineType": "cx23"}]));
    let claims = json!({"e-cp-1": "e-a-01", "e-cp-2": "e-a-02", "e-cp-3": "e-cp-01", "e-cp-2-2": "e-cp-02"});
    assert_eq!(spec["provider"]["hetzner"]["claim"], claims);
    reports(&imported, &["not 4; these become workers: cp-02", "a, cp become one", "this group is left out"]);
}

#[test]
fn a_port_is_carried_where_the_cloud_can() {
    let ports = json!([
        {"name": "https", "protocol": "https", "listen": 443, "destination": 30443},
        {"protocol": "udp", "listen": 53, "destination": 53},
        {"name": "kube-api", "listen": 6443, "destination": 6443},
    ]);
    let on = |cloud| {
        let groups = [group("a", 1, "controlplane")];
        variables(json!({"cloud": cloud, "load_balancer_ports": ports, "machine_groups": groups}), &Options::default())
    };
    let hetzner = on("hetzner");
    let aws = on("aws");
    let https = json!({"name": "https", "listen": 443, "destination": 30443});
    assert_eq!(hetzner.cluster["spec"]["loadBalancer"], json!({"ports": [https]}));
    reports(&hetzner, &["ports[1]: left out, since Hetzner's balancers carry no UDP", "plain TCP", "port 80 to 8080"]);
    assert_eq!(aws.cluster["spec"]["loadBalancer"]["ports"][1], json!({"listen": 53, "protocol": "udp"}));
    assert_eq!(aws.cluster["spec"]["provider"], json!({"aws": {"region": "eu-west-1"}}));
}

#[test]
fn bad_variables_are_refused_with_their_line() {
    let good = fs::read_to_string(sample("shop.tfvars")).unwrap();
    for (old, new, line, cause) in [
        ("\"hunter2\"", "hunter2", 5, "only plain values"),
        ("\"hunter2\"", "\"hunter2\" x", 5, "not valid HCL"),
        ("= 3", "= 2.5", 22, "machine_count is not a whole number"),
        ("= 3", "=\u{a0}3", 22, "line 22 has a no-break space"),
        ("= 3", "= -3", 22, "machine_count is not a whole number"),
        ("\"hetzner\"", "\"gcp\"", 17, "no cloud that"),
        ("\"controlplane\", ", "", 19, "has no control plane"),
        ("\"Big_Disk\"", "\"cps\"", 28, "earlier group"),
        ("\"2\", 7", "7, 7", 29, "repeats an ID"),
        ("environment ", "stage ", 1, "environment is missing"),
        ("k8s_cluster =", "k8s_cluster", 16, "no blocks"),
        ("= 3", "= 150", 19, "takes 100 servers"),
    ] {
        refuses("a.tfvars", &good.replace(old, new), line, cause);
    }
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_for_terraform_is_carried() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/machine-groups.tfvars");

    let spec = &import(&path, &claiming()).unwrap().cluster["spec"];
    assert_eq!((&spec["controlPlane"]["count"], &spec["pools"][0]["count"]), (&json!(3), &json!(4)));
    assert_eq!(spec["provider"]["hetzner"]["claim"].as_object().unwrap().len(), 7);
    assert_eq!(spec["loadBalancer"]["ports"][0]["listen"], 443);
}
