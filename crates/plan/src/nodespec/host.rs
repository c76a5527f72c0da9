//! A node's operating system, and its runtime's way to images.

use std::net::Ipv4Addr;

use kubestead_spec::cluster::{NodeDecl, Swap};
use kubestead_spec::lock::Release;
use kubestead_spec::node::{Component, Containerd, File, HostSetup, Login, NodeSpec, Proxy, Registry};
use kubestead_spec::{Secret, layout};

use super::{add_file, tuned};
use crate::preflight::needs;
use crate::{Desired, Refusal};

fn login(desired: &Desired, username: &Option<String>, file: &Option<String>) -> Result<Option<Login>, Refusal> {
    let Some((username, file)) = username.as_ref().zip(file.as_ref()) else { return Ok(None) };
    let password = Secret::new(desired.file(file)?.expose().trim_end_matches(['\r', '\n']));
    Ok(Some(Login { username: username.clone(), password }))
}

fn proxy(desired: &Desired, address: Ipv4Addr) -> Result<Option<Proxy>, Refusal> {
    let spec = &desired.cluster.spec;
    let Some(proxy) = &spec.system.proxy else { return Ok(None) };
    let mut exempt = ["localhost", "127.0.0.1", ".svc"].map(String::from).to_vec();
    exempt.extend([format!(".{}", layout::CLUSTER_DOMAIN), address.to_string()]);
    let ranges = [spec.network.pod_cidr, spec.network.service_cidr].into_iter().chain(spec.network.node_cidr);
    exempt.extend(ranges.map(|range| range.to_string()).chain(spec.api.all_names()).chain(proxy.no_proxy.clone()));
    let (http, https) = (proxy.http.clone(), proxy.https.clone().or(proxy.http.clone()));
    Ok(Some(Proxy { http, https, login: login(desired, &proxy.username, &proxy.password_file)?, exempt }))
}

pub(super) fn setup(
    desired: &Desired,
    release: &Release,
    node: &NodeDecl<'_>,
    address: Ipv4Addr,
) -> Result<HostSetup, Refusal> {
    let (spec, system) = (&desired.cluster.spec, &desired.cluster.spec.system);
    let own = node.pool.map_or(&spec.control_plane.prepare, |pool| &pool.prepare);
    Ok(HostSetup {
        modules: system.modules.clone(),
        sysctls: system.sysctls.iter().map(|(key, value)| (key.clone(), value.to_string())).collect(),
        swap_off: system.swap == Swap::Disable,
        needs: needs(release.kubernetes.minor, release.is_from_debian()).into_iter().map(String::from).collect(),
        packages: system.packages.clone(),
        prepare: [spec.prepare.as_slice(), own].concat(),
        timeout: Some(system.timeout),
        resolvers: system.resolvers.clone(),
        proxy: proxy(desired, address)?,
    })
}

pub(super) fn runtime(
    spec: &mut NodeSpec,
    desired: &Desired,
    release: &Release,
    node: &NodeDecl<'_>,
) -> Result<Containerd, Refusal> {
    let tuning = desired.cluster.tuning(node, Component::Containerd);
    let mut runtime = Containerd {
        flags: tuned(Default::default(), &tuning),
        config: tuning.config,
        sandbox_image: layout::SANDBOX_IMAGE.into(),
        registries: Default::default(),
        images: release.images().cloned().collect(),
    };
    for (host, declared) in &desired.cluster.spec.registries {
        let trust = declared.ca_file.as_ref().map(|file| desired.file(file)).transpose()?;
        let path = format!("{}/registries/{host}/ca.pem", layout::CONFIG);
        let registry = Registry {
            mirrors: declared.mirrors.clone(),
            plain_http: declared.plain_http,
            trust: trust.map(|pem| add_file(spec, path, File::Text(pem.expose().into()))),
            login: login(desired, &declared.username, &declared.password_file)?,
        };
        runtime.registries.insert(host.clone(), registry);
    }
    Ok(runtime)
}
