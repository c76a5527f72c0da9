//! Manages the load balancer. It selects its targets by label, so adding a server needs no request here.

use kubestead_spec::cloud_state::{self, Edit, label, stamp};
use kubestead_spec::cluster::LoadBalancer;
use kubestead_spec::layout::CONTROL_PLANE_GROUP;
use kubestead_spec::layout::port;
use kubestead_spec::{ClusterId, Diagnostic};
use serde_json::{Value, json};

use super::Hetzner;
use super::catalogue::Offers;
use super::found::Found;
use super::model::{BalancerType, address_in, monthly};
use super::shared::{Work, made};

/// Returns the load balancer's services. Each target has a health check for each service, so only API servers get the
/// API's traffic. An API server that is about to stop reports that for five seconds, and the check notices within
/// three.
fn services(wanted: &LoadBalancer) -> Vec<Value> {
    let service = |listen: u16, destination: u16| {
        let check = json!({"protocol": "tcp", "port": destination, "interval": 3, "timeout": 2, "retries": 1});
        json!({"protocol": "tcp", "listen_port": listen, "destination_port": destination, "proxyprotocol": false, "health_check": check})
    };
    let mut api = service(port::API, port::API);
    api["health_check"]["protocol"] = "http".into();
    api["health_check"]["http"] = json!({"domain": null, "path": "/readyz", "tls": true, "status_codes": ["200"]});
    wanted
        .api
        .then_some(api)
        .into_iter()
        .chain(wanted.ports.iter().map(|port| service(port.listen, port.destination())))
        .collect()
}

fn title(service: &Value) -> String {
    format!("balancer port {}", service["listen_port"])
}

fn describe(service: &Value) -> String {
    let check = &service["health_check"];
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let path = if check["protocol"] == "http" { text(&check["http"]["path"]) } else { String::new() };
    let proxy = if service["proxyprotocol"] == true { " with the PROXY protocol" } else { "" };
    format!(
        "{} to {}{proxy}, checked at {}{path}",
        text(&service["protocol"]),
        service["destination_port"],
        check["port"]
    )
}

pub(super) fn summary(found: &Found) -> Option<cloud_state::Balancer> {
    let balancer = found.balancer.as_ref()?;
    let address = balancer.own.public_net.ipv4.as_ref().and_then(|address| address.ip);
    Some(cloud_state::Balancer {
        id: balancer.id.to_string(),
        address: address.map(|address| address.to_string()),
        alias_zone: None,
    })
}

impl Hetzner {
    /// Chooses the cheapest allowed load balancer type that has room for the targets and ports. Existing servers count
    /// as targets too, so the type shrinks only after they have been deleted.
    pub(super) fn balancer_type<'o>(
        &self,
        found: &Found,
        offers: &'o Offers,
    ) -> Result<Option<&'o BalancerType>, Diagnostic> {
        let Some(wanted) = &self.cluster.spec.load_balancer else { return Ok(None) };
        let is_for_all = !wanted.ports.is_empty();
        let place = &self.settings.location;
        let listed =
            self.cluster.nodes().into_iter().filter(|node| is_for_all || node.is_control_plane()).map(|node| node.name);
        let present = found.servers.iter().filter(|(node, server)| {
            node.stands_in_for().is_none() && (is_for_all || server.label(label::GROUP) == Some(CONTROL_PLANE_GROUP))
        });
        let targets =
            listed.chain(present.map(|(node, _)| node.clone())).collect::<std::collections::BTreeSet<_>>().len();
        let ports = services(wanted).len();
        let mut offered: Vec<(&BalancerType, f64)> =
            offers.balancers.iter().filter_map(|kind| Some((kind, monthly(&kind.prices, place)?))).collect();
        offered.sort_by(|(_, one), (_, other)| one.total_cmp(other));
        let is_current = |kind: &BalancerType| {
            found.balancer.as_ref().is_some_and(|own| own.own.load_balancer_type.name == kind.name)
        };
        let may_be = |kind: &BalancerType| {
            wanted.kind.as_ref().map_or(kind.deprecated.is_none() || is_current(kind), |given| *given == kind.name)
        };
        let chosen = offered
            .iter()
            .map(|(kind, _)| *kind)
            .find(|kind| may_be(kind) && kind.max_targets >= targets && kind.max_services >= ports);
        chosen.map(Some).ok_or_else(|| {
            let all: Vec<String> = offered
                .iter()
                .map(|(kind, _)| format!("{} takes {} and {}", kind.name, kind.max_targets, kind.max_services))
                .collect();
            let which = wanted.kind.as_ref().map(|given| format!(" of the type {given}")).unwrap_or_default();
            Diagnostic::new(
                format!("{place} has no balancer{which} for {targets} servers and {ports} ports"),
                all.join("; "),
            )
        })
    }

    pub(super) fn balancer_work(&self, found: &Found, offers: &Offers, id: ClusterId) -> Result<Vec<Work>, Diagnostic> {
        let Some((wanted, kind)) = self.cluster.spec.load_balancer.as_ref().zip(self.balancer_type(found, offers)?)
        else {
            let address = summary(found).and_then(|own| own.address).unwrap_or_default();
            return Ok(Vec::from_iter(
                found
                    .balancer
                    .as_ref()
                    .map(|own| Work::delete("balancer".into(), address, format!("load_balancers/{}", own.id))),
            ));
        };
        let services = services(wanted);
        let network = self.network_id(found);
        let Some(balancer) = &found.balancer else {
            let edits = [made("balancer", &kind.name)]
                .into_iter()
                .chain(services.iter().map(|service| made(title(service), describe(service))));
            let body = json!({
                "name": self.shared_name(), "labels": stamp(id, self.cluster.name()), "load_balancer_type": kind.name,
                "location": self.settings.location, "network": network, "services": services,
            });
            return Ok(vec![Work::post(edits, "load_balancers", body)]);
        };
        let own = &balancer.own;
        let mut work = Vec::new();
        let mut act = |edit: Edit, action: &str, body: Value| {
            work.push(Work::post([edit], format!("load_balancers/{}/actions/{action}", balancer.id), body))
        };
        let like = |service: &Value, list: &[Value]| {
            list.iter().find(|other| other["listen_port"] == service["listen_port"]).map(describe)
        };
        let selector = format!(
            "{}={id}{}",
            label::CLUSTER,
            if wanted.ports.is_empty() { format!(",{}=cp", label::GROUP) } else { String::new() }
        );
        let is_wanted = |target: &&Value| target["label_selector"]["selector"] == selector.as_str();
        let add_target = |act: &mut dyn FnMut(Edit, &str, Value)| {
            let body =
                json!({"type": "label_selector", "label_selector": {"selector": selector}, "use_private_ip": true});
            act(
                made("balancer targets", if wanted.ports.is_empty() { "the control plane" } else { "all nodes" }),
                "add_target",
                body,
            )
        };
        // Targets are removed before a change to a smaller type, and added after a change to a larger one. The new
        // selector is added before the old one is removed, so the API always has targets.
        let lacks_target = !own.targets.iter().any(|target| is_wanted(&target));
        let is_attached = address_in(&own.private_net, network).is_some();
        let shrinks = kind.max_targets < own.load_balancer_type.max_targets;
        if !is_attached {
            act(made("network of the balancer", "the cluster's"), "attach_to_network", json!({"network": network}));
        }
        for gone in own.services.iter().filter(|service| like(service, &services).is_none()) {
            act(
                Edit::new(title(gone), Some(describe(gone)), None),
                "delete_service",
                json!({"listen_port": gone["listen_port"]}),
            );
        }
        let resize = |act: &mut dyn FnMut(Edit, &str, Value)| {
            let edit = Edit::new("balancer type", Some(own.load_balancer_type.name.clone()), Some(kind.name.clone()));
            (edit.old != edit.new).then(|| act(edit, "change_type", json!({"load_balancer_type": kind.name})))
        };
        if !shrinks {
            resize(&mut act);
        }
        if lacks_target {
            add_target(&mut act);
        }
        // Targets that are single servers or addresses belong to someone else, and are left alone.
        let is_ours = |target: &&Value| {
            target["label_selector"]["selector"].as_str().is_some_and(|text| text.starts_with(label::CLUSTER))
        };
        for old in own.targets.iter().filter(is_ours).filter(|target| !is_wanted(target)) {
            let edit = Edit::new("balancer targets", old["label_selector"]["selector"].as_str().map(Into::into), None);
            act(edit, "remove_target", json!({"type": "label_selector", "label_selector": old["label_selector"]}));
        }
        if shrinks {
            resize(&mut act);
        }
        for service in &services {
            let edit = Edit::new(title(service), like(service, &own.services), Some(describe(service)));
            let action = if edit.old.is_some() { "update_service" } else { "add_service" };
            (edit.old != edit.new).then(|| act(edit, action, service.clone()));
        }
        Ok(work)
    }
}
