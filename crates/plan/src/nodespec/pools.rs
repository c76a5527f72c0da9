//! Builds the template that a pool publishes for joining machines, and the parts that the control plane withholds from
//! it and keeps for them.

use std::net::Ipv4Addr;

use kubestead_spec::cluster::{NodeDecl, Pool};
use kubestead_spec::lock::Release;
use kubestead_spec::node::{File, NodeSpec};
use kubestead_spec::pool::{Template, Withheld, withheld_path};
use kubestead_spec::roster::{Member, Roster};
use kubestead_spec::{PublicKey, Secret};

use super::node_spec;
use crate::{Desired, Refusal};

fn any_node(desired: &Desired, release: &Release, pool: &Pool) -> Result<(NodeSpec, Withheld), Refusal> {
    let range = desired.cluster.spec.network.pod_cidr;
    let member = Member {
        joined: true,
        ..Member::new(Some(pool.name.clone()), Ipv4Addr::UNSPECIFIED, range, PublicKey(String::new()))
    };
    // The spec is built under a name that has no entry in `nodes`, so that no single node's settings apply.
    let names = (0..).filter_map(|number| format!("any-{number}").parse().ok());
    let name =
        names.into_iter().find(|name| desired.cluster.node_settings(name).is_none()).unwrap_or(pool.name.clone());
    let mut spec = node_spec(desired, release, &NodeDecl { name, pool: Some(pool), host: None }, &member)?;
    spec.name = pool.name.clone();
    let withheld = Withheld::take_from(&mut spec);
    Ok((spec, withheld))
}

pub fn template(desired: &Desired, release: &Release, pool: &Pool, roster: &Roster) -> Result<Template, Refusal> {
    Ok(Template {
        pool: pool.name.clone(),
        allow_join: desired.cluster.takes_tokens(pool),
        control_plane: roster
            .control_plane()
            .map(|(_, member)| Member {
                other_identity: member.other_identity.clone(),
                ..Member::new(None, member.address, member.pod_range, member.identity.clone())
            })
            .collect(),
        health_timeout: desired.cluster.rollout(Some(pool)).health_timeout,
        spec: any_node(desired, release, pool)?.0,
    })
}

pub(super) fn add_withheld(spec: &mut NodeSpec, desired: &Desired, release: &Release) -> Result<(), Refusal> {
    for pool in desired.cluster.spec.pools.iter().filter(|pool| desired.cluster.takes_tokens(pool)) {
        let (_, withheld) = any_node(desired, release, pool)?;
        if withheld != Withheld::default() {
            let text = serde_json::json!(withheld).to_string();
            spec.files.insert(withheld_path(&pool.name), File::Secret(Secret::new(text)));
        }
    }
    Ok(())
}
