//! The variables of a Terraform environment of wire-server-deploy.

mod block;
mod groups;
pub mod hcl;

use kubestead_spec::yaml::Node;
use kubestead_spec::{Problem, SshKey, Version};
use serde_json::{Value, json};

use self::block::Block;
use crate::Options;
use crate::draft::{Draft, mend};

// These are the values that wire-server-deploy's Terraform module gave every cluster.
const LOCATION: &str = "nbg1";
const IMAGE: &str = "ubuntu-22.04";
const PORTS: [(&str, u16, u16); 2] = [("http", 80, 8080), ("https", 443, 8443)];
const API_PORT: u16 = 6443;

pub fn draft(root: &Node, options: &Options) -> Result<Draft, Problem> {
    let mut top = Block::new(String::new(), root)?;
    let mut cluster =
        top.block("k8s_cluster")?.ok_or_else(|| top.missing("k8s_cluster", "{ machine_groups = [...] }"))?;
    let given = options.name.as_ref().map(ToString::to_string);
    let environment = top.text("environment")?.or(given.clone());
    let environment =
        environment.ok_or_else(|| top.wrong("environment", "is missing", "add it, or give it as --name"))?;
    let mut draft = Draft::new(given.unwrap_or(mend(&environment, "cluster")), options.version);
    if options.name.is_none() && draft.name() != environment {
        draft.note("environment", format!("it is no valid name, so the cluster is {}", draft.name()));
    }
    if options.version.is_none() {
        draft.note(
            "--version",
            format!("Terraform names no release of Kubernetes, so it is {}", Version::NEWEST_TESTED),
        );
    }
    let cloud = cluster.text("cloud")?.ok_or_else(|| cluster.missing("cloud", "\"hetzner\""))?;
    draft.spec["provider"] = match cloud.as_str() {
        "hetzner" => json!({"hetzner": {"location": LOCATION}}),
        "aws" if options.claim => {
            return Err(cluster.wrong(
                "cloud",
                "is not Hetzner, whose servers alone can be claimed",
                "leave --claim out",
            ));
        }
        "aws" => {
            json!({"aws": {"region": top.text("aws_region")?.ok_or_else(|| top.missing("aws_region", "\"eu-central-1\""))?}})
        }
        _ => {
            let cure = "use \"hetzner\" or \"aws\", or import an inventory of the servers";
            return Err(cluster.wrong("cloud", "is no cloud that Kubestead makes machines in", cure));
        }
    };
    // No image is set with `--claim`, because a claimed server would be replaced if its image differed from the file's.
    let image = (cloud == "hetzner" && !options.claim).then_some(IMAGE);
    draft.place = cluster.place("machine_groups");
    let servers = groups::carry(&mut cluster, image, &mut draft)?;
    ssh_keys(&mut top, &cloud, &mut draft)?;
    if cloud == "hetzner" {
        claim(servers, &environment, options.claim, &mut draft);
        for (key, used) in [("hcloud_location", LOCATION), ("hcloud_image", IMAGE)] {
            if top.text(key)?.is_some_and(|own| own != used) {
                draft.note(key, format!("left out: Terraform did not apply it to the cluster, which got {used}"));
            }
        }
    }
    balancer(&mut cluster, &mut draft)?;
    dns(&mut top, &environment, &mut draft)?;
    cluster.report_rest(&mut draft);
    top.report_rest(&mut draft);
    Ok(draft)
}

fn claim(servers: Vec<(String, String)>, environment: &str, is_wanted: bool, draft: &mut Draft) {
    let terms = "become Kubestead's to delete, must be blank of Kubernetes, and must be taken out of Terraform's state \
        with `terraform state rm`";
    if !is_wanted {
        let offer = "`apply` will make new servers. With --claim, those of Terraform are the nodes. They then";
        return draft.note("--claim", format!("{offer} {terms}"));
    }
    let claims = servers.into_iter().map(|(node, server)| (node, format!("{environment}-{server}")));
    draft.spec["provider"]["hetzner"]["claim"] = claims.collect();
    draft.note("--claim", format!("the claimed servers {terms}"));
    let rest = "Terraform's network, volumes and balancer are not claimed; to use that network, set provider.hetzner.networkId";
    draft.note("--claim", rest);
}

fn ssh_keys(top: &mut Block<'_>, cloud: &str, draft: &mut Draft) -> Result<(), Problem> {
    let Some(mut keys) = top.block("operator_ssh_public_keys")? else { return Ok(()) };
    let path = format!("provider.{cloud}.sshKeys");
    if let Some(mut managed) = keys.block("terraform_managed")? {
        for name in managed.keys() {
            match managed.text(name)?.unwrap_or_default().parse() {
                Ok(SshKey::Public(key)) => draft.offer(managed.path(name), &path, [key]),
                _ => draft.note(managed.path(name), "left out, since it is not a public key"),
            }
        }
    }
    for name in keys.texts("preuploaded_key_names")?.unwrap_or_default() {
        draft.offer(keys.path("preuploaded_key_names"), &path, [name]);
    }
    keys.report_rest(draft);
    Ok(())
}

fn port(name: Option<&str>, listen: u16, destination: u16) -> Value {
    let fields = [
        ("name", json!(name)),
        ("listen", json!(listen)),
        ("destination", json!((destination != listen).then_some(destination))),
    ];
    fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
}

fn balancer(cluster: &mut Block<'_>, draft: &mut Draft) -> Result<(), Problem> {
    let listed = cluster.blocks("load_balancer_ports")?;
    let setting = cluster.path("load_balancer_ports");
    if !cluster.flag("load_balancer")?.unwrap_or(!listed.is_empty()) {
        if !listed.is_empty() {
            draft.note(setting, "left out, since load_balancer is false");
        }
        return Ok(());
    }
    if listed.is_empty() {
        draft.spec["loadBalancer"] = json!({"ports": PORTS.map(|(name, listen, to)| port(Some(name), listen, to))});
        return Ok(());
    }
    draft.spec["loadBalancer"] = json!({"ports": []});
    let mut unlisted = PORTS.to_vec();
    for mut own in listed {
        let name = own.text("name")?;
        let listen = own.number("listen")?.ok_or_else(|| own.missing("listen", "443"))?;
        let usual = PORTS.iter().find(|usual| usual.1 == listen).map_or(listen, |usual| usual.2);
        let destination = own.number("destination")?.unwrap_or(usual);
        let mut entry = port(name.as_deref(), listen, destination);
        match own.text("protocol")?.unwrap_or("tcp".into()).to_lowercase().as_str() {
            "tcp" => {}
            "http" | "https" => {
                draft.note(own.path("protocol"), "the balancer passes plain TCP: it ends no TLS and adds no headers")
            }
            other => entry["protocol"] = other.into(),
        }
        unlisted.retain(|usual| usual.1 != listen && name.as_deref() != Some(usual.0));
        // The API's port needs no entry, because the balancer serves the API by default.
        if (listen, destination) != (API_PORT, API_PORT) {
            draft.offer(own.path(""), "loadBalancer.ports", [entry]);
        }
        own.report_rest(draft);
    }
    for (_, listen, to) in unlisted {
        draft.note(
            &setting,
            format!("Terraform also led port {listen} to {to}, unasked; list it in loadBalancer.ports to keep it"),
        );
    }
    Ok(())
}

fn dns(top: &mut Block<'_>, environment: &str, draft: &mut Draft) -> Result<(), Problem> {
    let zone = top.text("root_domain")?;
    let subs = top.texts("sub_domains")?.unwrap_or_default();
    let spf = top.flag("create_spf_record")?.unwrap_or(false);
    let environment = environment.to_lowercase();
    let Some(zone) = zone.as_ref().filter(|_| !subs.is_empty()) else {
        let given = [("root_domain", zone.is_some()), ("sub_domains", !subs.is_empty()), ("create_spf_record", spf)];
        for (key, _) in given.into_iter().filter(|(_, given)| *given) {
            draft.note(key, "left out: Terraform made records only with both root_domain and sub_domains");
        }
        return Ok(());
    };
    let names: Vec<_> = subs.iter().map(|sub| format!("{}.{environment}", sub.to_lowercase())).collect();
    let dns = json!({"zone": zone.trim_end_matches('.').to_lowercase(), "provider": "route53"});

    draft.offer("root_domain", "dns", dns);
    for name in names {
        draft.offer("sub_domains", "dns.names", [name]);
    }
    if spf {
        draft.offer("create_spf_record", "dns", json!({"spf": true, "spfName": environment}));
    }
    Ok(())
}
