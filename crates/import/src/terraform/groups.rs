//! Turns Terraform's machine groups into the control plane and pools, without adding or losing a machine.

use std::collections::BTreeSet;

use kubestead_spec::Problem;
use kubestead_spec::cluster::MAX_NODES;
use kubestead_spec::layout::CONTROL_PLANE_GROUP;
use serde_json::{Value, json};

use super::block::Block;
use crate::draft::{Draft, control_plane_size, few, mend, unique};

#[derive(Clone)]
struct Group {
    setting: String,
    name: String,
    /// The machines' IDs, spelled as they are at the end of the servers' names.
    ids: Vec<String>,
    machine_type: Option<String>,
    volume: Option<Value>,
    is_control_plane: bool,
    is_node: bool,
}

impl Group {
    fn read(mut block: Block<'_>, draft: &mut Draft) -> Result<Self, Problem> {
        let name = block.text("group_name")?.ok_or_else(|| block.missing("group_name", "\"workers\""))?;
        let ids: Vec<_> = match (block.number("machine_count")?, block.texts("machine_ids")?) {
            (Some(_), Some(_)) => {
                return Err(block.wrong(
                    "machine_ids",
                    "and machine_count both say which machines there are",
                    "keep one",
                ));
            }
            (_, Some(ids)) => ids.into_iter().map(String::from).collect(),
            (count, _) => (1..=count.unwrap_or(1)).map(|id| format!("{id:02}")).collect(),
        };
        if ids.len() > MAX_NODES {
            return Err(block.wrong(
                "machine_count",
                &format!("is over the limit of {MAX_NODES}"),
                "use several clusters",
            ));
        } else if BTreeSet::from_iter(&ids).len() < ids.len() {
            return Err(block.wrong("machine_ids", "repeats an ID", "list each once"));
        }
        let classes =
            block.texts("component_classes")?.ok_or_else(|| block.missing("component_classes", "[\"node\"]"))?;
        let is_control_plane = classes.contains(&"controlplane");
        let is_node = classes.contains(&"node");
        if classes.is_empty() || classes.len() > usize::from(is_control_plane) + usize::from(is_node) {
            let left = if is_control_plane || is_node { "the other classes are" } else { "this group is" };
            draft.note(
                block.path("component_classes"),
                format!("only controlplane and node make nodes, so {left} left out"),
            );
        }
        let volume = block.block("volume")?.map(|own| volume(own, draft)).transpose()?;
        let machine_type = block.text("machine_type")?;
        if machine_type.is_none() {
            draft.note(block.path("machine_type"), "it is not given, so new machines get Kubestead's default type");
        }
        block.report_rest(draft);
        Ok(Self { setting: block.path(""), name, ids, machine_type, volume, is_control_plane, is_node })
    }

    fn servers(&self) -> impl Iterator<Item = String> {
        self.ids.iter().map(|id| format!("{}-{id}", self.name))
    }
}

fn volume(mut block: Block<'_>, draft: &mut Draft) -> Result<Value, Problem> {
    let mut volume = json!({"size": block.number("size")?.ok_or_else(|| block.missing("size", "50"))?});
    match block.text("format")?.as_deref() {
        Some("ext4") => {}
        Some("xfs") => volume["format"] = "xfs".into(),
        _ => draft.note(block.path("format"), "it is neither ext4 nor xfs, so a blank volume gets ext4"),
    }
    block.report_rest(draft);
    Ok(volume)
}

/// Fills in the control plane or the pool at `path` from the machine groups that form it. Returns each node's name with
/// the name of its server.
fn fill(
    block: &mut Value,
    path: &str,
    groups: &[Group],
    image: Option<&str>,
    draft: &mut Draft,
) -> Vec<(String, String)> {
    let label = block["name"].as_str().unwrap_or(CONTROL_PLANE_GROUP).to_owned();
    let own: Vec<_> = groups.iter().flat_map(|group| &group.ids).map(|id| id.parse::<u32>().unwrap_or(0)).collect();
    let counted: Vec<_> = (1..=own.len() as u32).collect();
    let is_usable = !own.contains(&0) && BTreeSet::from_iter(&own).len() == own.len();
    let ids = if is_usable { &own } else { &counted };
    let first = &groups[0];
    if !is_usable {
        draft.note(
            &first.setting,
            format!("the IDs are not distinct numbers above 0, so the nodes of {label} count from 1"),
        );
    }
    if *ids != counted {
        block["ids"] = json!(ids);
    } else if ids.len() != 1 {
        block["count"] = ids.len().into();
    }
    if groups.iter().any(|group| group.machine_type != first.machine_type) {
        draft
            .note(&first.setting, "the control plane's groups differ in machine_type, so set controlPlane.machineType");
    } else if let Some(kind) = &first.machine_type {
        draft.offer(format!("{}.machine_type", first.setting), format!("{path}.machineType"), kind.as_str());
    }
    if let Some(image) = image {
        draft.offer(&first.setting, format!("{path}.image"), image);
    }
    ids.iter().map(|id| format!("{}-{label}-{id}", draft.name())).zip(groups.iter().flat_map(Group::servers)).collect()
}

/// Adds the control plane and the pools to the draft. Returns each node's name with the name of its server, which lacks
/// the environment's prefix.
pub fn carry(
    cluster: &mut Block<'_>,
    image: Option<&str>,
    draft: &mut Draft,
) -> Result<Vec<(String, String)>, Problem> {
    let mut groups = Vec::<Group>::new();
    let setting = cluster.path("machine_groups");
    for mut block in cluster.blocks("machine_groups")? {
        if block.text("group_name")?.is_some_and(|name| groups.iter().any(|group| group.name == name)) {
            return Err(block.wrong("group_name", "is that of an earlier group", "give each group its own"));
        }
        groups.push(Group::read(block, draft)?);
    }
    let asked = groups.iter().filter(|group| group.is_control_plane).map(|group| group.ids.len()).sum();
    if asked == 0 {
        return Err(cluster.wrong(
            "machine_groups",
            "has no control plane",
            "give a group of machines the class \"controlplane\"",
        ));
    }
    let mut room = control_plane_size(asked);
    let mut control_plane_nodes = Vec::new();
    let mut pools = Vec::new();
    for mut group in groups.into_iter().filter(|group| group.is_control_plane || group.is_node) {
        if group.is_control_plane {
            let ids: Vec<_> = group.ids.drain(..room.min(group.ids.len())).collect();
            room -= ids.len();
            if !ids.is_empty() {
                control_plane_nodes.push(Group { ids, ..group.clone() });
            }
            if group.ids.is_empty() {
                continue;
            }
            let workers = few(group.servers());
            draft.note(
                &group.setting,
                format!("a control plane has 1, 3 or 5 nodes, not {asked}; these become workers: {workers}"),
            );
        }
        pools.push(group);
    }
    if control_plane_nodes.len() > 1 {
        draft.note(
            &setting,
            format!("{} become one control plane", few(control_plane_nodes.iter().map(|group| &group.name))),
        );
    }
    for group in control_plane_nodes.iter().filter(|group| group.volume.is_some()) {
        draft.note(format!("{}.volume", group.setting), "left out of the control plane: etcd stays on the local disk");
    }
    let mut control_plane = json!({});
    let mut servers = fill(&mut control_plane, "controlPlane", &control_plane_nodes, image, draft);
    let runs_workloads = control_plane_nodes.iter().any(|group| group.is_node);
    if runs_workloads && !control_plane_nodes.iter().all(|group| group.is_node) {
        draft.note(&setting, "only some control-plane nodes ran workloads, and now all do");
    }
    if runs_workloads != pools.is_empty() {
        control_plane["runWorkloads"] = runs_workloads.into();
    }
    draft.spec["controlPlane"] = control_plane;
    let mut taken = BTreeSet::from([CONTROL_PLANE_GROUP.to_owned()]);
    let mut blocks = Vec::new();
    for (index, group) in pools.iter().enumerate() {
        let name = unique(&mend(&group.name, "workers"), &mut taken);
        let path = format!("pools.{index}");
        if name != group.name {
            draft.note(format!("{}.group_name", group.setting), format!("no pool can have this name, so it is {name}"));
        }
        let mut pool = json!({"name": name});
        servers.extend(fill(&mut pool, &path, std::slice::from_ref(group), image, draft));
        if let Some(volume) = group.volume.clone() {
            draft.offer(format!("{}.volume", group.setting), format!("{path}.volume"), volume);
        }
        blocks.push(pool);
    }
    if !blocks.is_empty() {
        draft.spec["pools"] = blocks.into();
    }
    Ok(servers)
}
