//! Adds the refusals and answers that AWS documents and that moto lacks.

use base64::prelude::*;
use kubestead_cloud::aws::Element;

use super::proxy::{Call, Proxy, Refusal, walk};

const INSTANCES: &str = "reservationSet/item/instancesSet/item";

fn refuse_if(is_wrong: bool, code: &'static str) -> Result<(), Refusal> {
    if is_wrong { Err((400, code, "The stand-in refuses this.".into())) } else { Ok(()) }
}

/// Returns a call's zone or subnet and its client token, because a token is valid only within one zone.
fn token(call: &Call) -> Option<(String, String)> {
    let place = [call.get("AvailabilityZone"), call.get("NetworkInterface.1.SubnetId")].concat();
    Some((place, call.fields.get("ClientToken")?.clone()))
}

impl Proxy {
    pub(super) fn query_moto(&self, near: &Call, call: Call, path: &str) -> Vec<Element> {
        let answer = self.forward(&Call { region: near.region.clone(), ..call }).unwrap_or_default();
        answer.all(path).into_iter().cloned().collect()
    }

    pub(super) fn instance(&self, near: &Call, id: &str) -> Element {
        self.query_moto(near, Call::new("ec2", "DescribeInstances", &[("InstanceId.1", id)]), INSTANCES)
            .pop()
            .unwrap_or_default()
    }

    /// Returns the answer to a call that repeats an earlier one, or `None` if the call is new.
    pub(super) fn replay(&self, call: &Call) -> Result<Option<Element>, Refusal> {
        if call.action == "TerminateInstances"
            && self.instance(call, call.get("InstanceId.1")).get("instanceState/name") == "terminated"
        {
            return Ok(Some(Element::leaf("TerminateInstancesResponse", "")));
        }
        let Some((fields, answer)) = token(call).and_then(|token| self.tokens.get(&token)) else { return Ok(None) };
        refuse_if(*fields != call.fields, "IdempotentParameterMismatch")?;
        let instance = answer.search("instanceId").map(|id| self.instance(call, id)).unwrap_or_default();
        refuse_if(instance.get("instanceState/name") == "terminated", "IdempotentInstanceTerminated")?;
        Ok(Some(answer.clone()))
    }

    fn check_batch(&self, call: &Call) -> Result<(), Refusal> {
        let listing = Call { body: String::new(), path: call.path.trim_end_matches('/').into(), ..call.clone() };
        let mut sets = self.query_moto(call, listing, "ResourceRecordSets/ResourceRecordSet");
        let name = |set: &Element| set.get("Name").replace("\\052", "*");
        let content = |set: &Element| {
            ["TTL", "ResourceRecords/ResourceRecord/Value", "AliasTarget/DNSName"]
                .map(|path| set.texts(path).join("\n"))
        };
        for change in Element::parse(&call.body).unwrap().all("ChangeBatch/Changes/Change") {
            let set = change.all("ResourceRecordSet")[0];
            let is_same = |old: &Element| {
                name(old) == name(set) && ["Type", "SetIdentifier"].iter().all(|field| old.get(field) == set.get(field))
            };
            let old = sets.iter().position(is_same).map(|index| sets.remove(index));
            if change.get("Action") == "DELETE" {
                refuse_if(old.is_none_or(|old| content(&old) != content(set)), "InvalidChangeBatch")?;
                continue;
            }
            let is_cname = |set: &Element| set.get("Type") == "CNAME";
            let clashes = sets.iter().any(|other| name(other) == name(set) && is_cname(other) != is_cname(set));
            let is_long = content(set)[1].split(['\n', '"']).any(|string| string.len() > 255 && !string.contains('\\'));
            refuse_if(old.is_some() && change.get("Action") == "CREATE" || clashes || is_long, "InvalidChangeBatch")?;
            sets.push(set.clone());
        }
        Ok(())
    }

    fn is_in_use(&self, call: &Call, id: &str) -> bool {
        let instances = self.query_moto(call, Call::new("ec2", "DescribeInstances", &[]), INSTANCES);
        let alive = instances.into_iter().filter(|instance| instance.get("instanceState/name") != "terminated");
        let balancers = self.query_moto(
            call,
            Call::new("elasticloadbalancing", "DescribeLoadBalancers", &[]),
            "DescribeLoadBalancersResult",
        );
        let groups = self.query_moto(call, Call::new("ec2", "DescribeSecurityGroups", &[]), "securityGroupInfo/item");
        alive
            .chain(balancers)
            .chain(groups.into_iter().filter(|group| group.get("groupId") != id))
            .any(|user| user.content().contains(id))
    }

    pub(super) fn check(&self, call: &Call) -> Result<(), Refusal> {
        let state = |field| self.instance(call, call.get(field)).get("instanceState/name").to_owned();
        let capacity = |kind: &str| match self.faults.sold_out.contains(kind) {
            true => Err((500, "InsufficientInstanceCapacity", format!("There is no {kind} left."))),
            false => Ok(()),
        };
        match call.action.as_str() {
            "RunInstances" => capacity(call.get("InstanceType")),
            "StartInstances" => capacity(self.instance(call, call.get("InstanceId.1")).get("instanceType")),
            "ModifyInstanceAttribute" if call.fields.contains_key("InstanceType.Value") => {
                refuse_if(state("InstanceId") != "stopped", "IncorrectInstanceState")
            }
            "RegisterTargets" => refuse_if(state("Targets.member.1.Id") != "running", "InvalidTarget"),
            "AttachVolume" => {
                let query = Call::new("ec2", "DescribeVolumes", &[("VolumeId.1", call.get("VolumeId"))]);
                let volume = self.query_moto(call, query, "volumeSet/item").pop().unwrap_or_default();
                let instance = self.instance(call, call.get("InstanceId"));
                refuse_if(volume.get("status") == "in-use", "VolumeInUse")?;
                refuse_if(
                    volume.get("availabilityZone") != instance.get("placement/availabilityZone"),
                    "InvalidVolume.ZoneMismatch",
                )
            }
            "DeleteSubnet" => refuse_if(self.is_in_use(call, call.get("SubnetId")), "DependencyViolation"),
            "DeleteSecurityGroup" => refuse_if(self.is_in_use(call, call.get("GroupId")), "DependencyViolation"),
            "ChangeResourceRecordSets" => self.check_batch(call),
            _ => Ok(()),
        }
    }

    /// Records what moto forgets, and adds to the answer what moto leaves out.
    pub(super) fn complete(&mut self, call: &Call, answer: &mut Element) {
        self.tokens.extend(token(call).map(|token| (token, (call.fields.clone(), answer.clone()))));
        match call.action.as_str() {
            "ImportKeyPair" => {
                let key = String::from_utf8(BASE64_STANDARD.decode(call.get("PublicKeyMaterial")).unwrap()).unwrap();
                self.public_keys.insert(call.get("KeyName").into(), key);
            }
            "DescribeKeyPairs" if call.get("IncludePublicKey") == "true" => walk(answer, &mut |pair| {
                let key = self.public_keys.get(pair.get("keyName"));
                pair.children.extend(key.map(|key| Element::leaf("publicKey", key)));
            }),
            "DescribeNetworkInterfaces" => walk(answer, &mut |parent| {
                let is_gone =
                    |id: &str| !id.is_empty() && self.instance(call, id).get("instanceState/name") == "terminated";
                parent.children.retain(|interface| !is_gone(interface.get("attachment/instanceId")));
            }),
            "ListResourceRecordSets" => walk(answer, &mut |field| {
                if field.name == "Name" {
                    field.text = field.text.replace('*', "\\052");
                }
            }),
            _ => {}
        }
    }
}
