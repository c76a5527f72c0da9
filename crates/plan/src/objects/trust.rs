//! Removes retired CAs from the list by which extension API servers authenticate their clients. API servers only ever
//! add to that list, so a retired CA would give access to the extension servers until it expires.

use kubestead_k8s::ConfigMap;
use kubestead_pki::Certificate;
use kubestead_spec::Name;
use kubestead_spec::node::Authority;
use serde_json::{Map, json};

use super::{Method, Write};
use crate::{Api, Change, Desired, Observed, Setting};

pub const PATH: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";

/// Returns the write that removes retired CAs, but only once no API server would put them back.
pub(super) fn write(desired: &Desired, observed: &Observed, api: &Api) -> Option<Write> {
    let secrets = desired.secrets.as_ref()?;
    let found = api.object::<ConfigMap>(PATH)?;
    let mut data = Map::new();
    for (key, authority) in
        [("client-ca-file", Authority::Kubernetes), ("requestheader-client-ca-file", Authority::FrontProxy)]
    {
        let ours = secrets.trust(authority);
        let listed = Certificate::parse_all(found.text(key)?).ok()?;
        let agrees =
            |name: &Name| observed.spec(name).and_then(|spec| spec.file(&authority.trust_path())) == Some(&ours);
        let has_other = listed.iter().any(|certificate| !ours.contains(&certificate.to_pem()));
        data.extend(
            (has_other && observed.control_plane_nodes(&desired.cluster).iter().all(agrees))
                .then(|| (key.into(), ours.as_str().into())),
        );
    }
    let change = Change::live(
        Setting::other("ConfigMap extension-apiserver-authentication"),
        Some("has a retired CA".into()),
        Some("current".into()),
    );
    let body = json!({"metadata": {"resourceVersion": found.metadata.resource_version}, "data": data});
    (!data.is_empty()).then(|| Write { method: Method::Merge, path: PATH.into(), body, changes: vec![change] })
}
