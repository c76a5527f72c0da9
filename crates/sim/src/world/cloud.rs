//! The model's cloud and its DNS zones.

use std::collections::BTreeSet;

use kubestead_plan::{Action, Learned, Operation, Records, Step, Target, dns};
use kubestead_spec::cloud_state::{Balancer, Catalogue, CloudState, Edit, Offer, Prices, Server, Volume, label};
use kubestead_spec::lock::Arch;

use super::World;

pub fn server(node: &str, number: u32, kind: &str, image: &str) -> Server {
    Server {
        id: number.to_string(),
        name: node.into(),
        provider_id: format!("hcloud://{number}"),
        kind: kind.into(),
        arch: Arch::OURS,
        disk: catalogue().types[kind].disk,
        running: true,
        public: Some((0xc000_0200 + number).into()),
        keeps_address: true,
        private: Some((0xc612_0000 + number).into()),
        protected: false,
        labels: [(label::IMAGE.into(), image.into())].into(),
    }
}

fn catalogue() -> Catalogue {
    let offer = |(kind, disk, monthly): (&str, u32, f64)| {
        (kind.into(), Offer { arch: Arch::OURS, disk: Some(disk), available: true, monthly: Some(monthly) })
    };
    Catalogue {
        default_type: "medium".into(),
        default_image: "debian-13".into(),
        types: [("small", 20, 2.0), ("medium", 40, 4.0), ("large", 80, 8.0)].map(offer).into(),
        prices: Some(Prices { currency: "EUR".into(), volume_per_gb: 0.05, balancer: (0.0, 0.0) }),
    }
}

impl World {
    pub fn cloud_state(&mut self) -> &mut CloudState {
        self.observed.cloud_state.as_mut().unwrap()
    }

    /// Updates the observed state after an edit or a step, as observing a real cloud would.
    pub(super) fn observe_cloud(&mut self) {
        let cluster = &self.desired.cluster;
        let zones = cluster.zone().into_iter().chain(self.desired.lock.zones.clone());
        zones.for_each(|zone| _ = self.observed.zones.entry(zone).or_default());
        if cluster.spec.provider.is_cloud() {
            let mut cloud_state = self
                .observed
                .cloud_state
                .take()
                .unwrap_or(CloudState { catalogue: catalogue(), ..CloudState::default() });
            let [has, wants] = [cloud_state.balancer.is_some(), cluster.spec.load_balancer.is_some()]
                .map(|is| is.then(|| "lb11".to_owned()));
            cloud_state.balancer_edits = Vec::from_iter((has != wants).then(|| Edit::new("balancer", has, wants)));
            self.desired.learned = Learned::from(cluster, &cloud_state);
            self.observed.set_cloud_state(cluster, cloud_state);
        }
    }

    fn update_dns(&mut self, going: &[kubestead_spec::Name]) {
        let cluster = &self.desired.cluster;
        let id = self.desired.secrets.as_ref().map(|secrets| secrets.cluster_id);
        let wanted = dns::wanted(cluster, &self.observed, going).unwrap();
        for (zone, found) in &mut self.observed.zones {
            let wanted = if Some(zone) == cluster.zone().as_ref() { &wanted } else { &BTreeSet::new() };
            let edits = dns::edits(zone, id, found, wanted).unwrap();
            *found = &(&(&*found | &edits.announce) | &edits.add) - &(&edits.remove | &edits.retract);
        }
        self.desired.lock.zones = Vec::from_iter(cluster.zone());
    }

    /// Does the part of a step that changes the cloud. Returns whether the step is then complete.
    pub(super) fn run_in_cloud(&mut self, step: &Step) -> bool {
        if let Operation::UpdateDns { records, .. } = &step.operation {
            self.update_dns(if let Records::Without(going) = records { going } else { &[] });
            return true;
        }
        if self.observed.cloud_state.is_none() {
            return false;
        }
        let cluster = &self.desired.cluster;
        let (Target::Node(node) | Target::Volume(node) | Target::Cluster(node)) = step.target() else { return false };
        let node = node.clone();
        let declared = self.observed.describe(cluster, &node);
        let (kind, image) =
            declared.as_ref().map(|node| (cluster.machine_type(node), cluster.image(node))).unwrap_or_default();
        let Some(cloud_state) = &mut self.observed.cloud_state else { return false };
        match step.action() {
            Action::CreateMachine => {
                let made = server(node.as_str(), self.counter, kind.unwrap_or("medium"), image.unwrap_or("debian-13"));
                assert!(
                    cloud_state.catalogue.types[&made.kind].available
                        && cloud_state.servers.insert(node, made).is_none()
                );
            }
            Action::ClaimMachine => {
                _ = cloud_state.servers.insert(node.clone(), cloud_state.claimable.remove(&node).unwrap())
            }
            Action::ResizeMachine => cloud_state.servers.get_mut(&node).unwrap().kind = kind.unwrap().into(),
            Action::DeleteMachine => {
                cloud_state.servers.remove(&node).unwrap();
                cloud_state.volumes.get_mut(&node).into_iter().for_each(|volume| volume.server = None);
            }
            Action::UpdateVolume => {
                let size = declared.unwrap().volume().unwrap().size;
                let server = Some(cloud_state.servers[&node].id.clone());
                let new = Volume {
                    id: self.counter.to_string(),
                    size,
                    server: None,
                    made_for: server.clone(),
                    device: format!("/dev/v{}", self.counter),
                    protected: false,
                };
                let volume = cloud_state.volumes.entry(node).or_insert(new);
                volume.size = size;
                volume.server = server;
            }
            Action::DeleteVolume => _ = cloud_state.volumes.remove(&node).unwrap(),
            Action::UpdateBalancer => {
                cloud_state.balancer = cluster.spec.load_balancer.as_ref().map(|_| Balancer {
                    id: "1".into(),
                    address: Some("198.51.100.1".into()),
                    alias_zone: None,
                })
            }
            _ => return false,
        }
        !matches!(step.action(), Action::CreateMachine | Action::DeleteMachine)
    }
}
