//! The steps for the volumes that a cloud attaches to nodes.

use std::collections::BTreeSet;

use kubestead_spec::Name;
use kubestead_spec::cloud_state::Volume;
use kubestead_spec::cluster::NodeDecl;

use super::cloud;
use crate::planner::omission::Omission;
use crate::planner::picture::Picture;
use crate::planner::segment::Segment;
use crate::planner::wanted::Wanted;
use crate::{Change, Disruption, Observed, Operation, Refusal, Setting, Step, Target};

/// Returns whether the file gives a node a volume that the cloud does not have.
pub fn is_missing(observed: &Observed, node: &NodeDecl<'_>) -> bool {
    let cloud_state = observed.cloud_state.as_ref();
    node.volume().is_some() && cloud_state.is_some_and(|cloud_state| !cloud_state.volumes.contains_key(&node.name))
}

/// Returns the step that creates, attaches or grows a node's volume, if one is needed. The node's machine must exist,
/// or have just been planned.
pub fn update(picture: &Picture<'_>, node: &NodeDecl<'_>) -> Option<Step> {
    let size = node.volume()?.size;
    let found = picture.observed.cloud_state.as_ref()?.volumes.get(&node.name);
    let server = cloud::server(picture, &node.name);
    let is_attached = found.zip(server).is_some_and(|(volume, server)| volume.server.as_ref() == Some(&server.id));
    let has_size = found.is_some_and(|volume| volume.size == size);
    let reason = match found {
        None => "it has no volume",
        Some(_) if !is_attached => "its volume is attached, with the data on it",
        Some(_) if !has_size => "its volume grows",
        Some(_) => return None,
    };
    let step = Step::new(Operation::UpdateVolume(node.name.clone()), reason);
    if has_size {
        return Some(step);
    }
    let old = found.map(|volume| format!("{} GB", volume.size));
    Some(step.changing(vec![Change::live(Setting::other("size"), old, Some(format!("{size} GB")))]))
}

pub fn delete(node: &Name, volume: &Volume) -> Step {
    let size =
        Change::live(Setting::Other(Target::Volume(node).to_string()), Some(format!("{} GB", volume.size)), None);
    Step::new(Operation::DeleteVolume(node.clone()), "with all data on it")
        .disrupting(Disruption::Destroy)
        .changing(vec![size])
}

/// Plans the deletion of volumes that have left the file. A volume is deleted only if the user names it with
/// `--delete`, and only after its node has stopped using it.
pub fn delete_unlisted(wanted: &Wanted<'_>, picture: &Picture<'_>) -> Result<Segment, Refusal> {
    let mut segment = Segment::default();
    let Some(cloud_state) = &picture.observed.cloud_state else { return Ok(segment) };
    let with_volumes = wanted.cluster.nodes().into_iter().filter(|node| node.volume().is_some());
    let listed: BTreeSet<Name> = with_volumes.map(|node| node.name).collect();
    let mut deletions = Vec::new();
    for (node, volume) in cloud_state.volumes.iter().filter(|(node, _)| !listed.contains(*node)) {
        let title = Target::Volume(node).to_string();
        if !wanted.orders.may_delete(&title) {
            segment.note(Omission::VolumeWithoutConsent(node.clone()));
        } else if !picture.is_retired(node)
            && let Some(why) = picture.why_unreachable(node)
        {
            segment.note(Omission::VolumeInUse { node: node.clone(), why });
        } else if volume.protected {
            return Err(Refusal::new(
                format!("{title} is protected"),
                "lift that in the cloud's console if you mean it",
            ));
        } else {
            deletions.push(delete(node, volume));
        }
    }
    segment.stage(deletions);
    Ok(segment)
}
