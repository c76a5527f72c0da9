//! The model's cloud and its zones.

use std::collections::BTreeSet;

use kubestead_plan::{Action, Learned, Operation, Records, Step, Target, dns};
use kubestead_spec::lock::Arch;
use kubestead_spec::site::{Balancer, Catalogue, Edit, Offer, Prices, Server, Site, Volume, label};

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
    pub fn site(&mut self) -> &mut Site {
        self.observed.site.as_mut().unwrap()
    }

    /// As a look at the cloud would, after an edit or a step.
    pub(super) fn look_at_cloud(&mut self) {
        let cluster = &self.desired.cluster;
        let zones = cluster.zone().into_iter().chain(self.desired.lock.zones.clone());
        zones.for_each(|zone| _ = self.observed.zones.entry(zone).or_default());
        if cluster.spec.provider.is_cloud() {
            let mut site = self.observed.site.take().unwrap_or(Site { catalogue: catalogue(), ..Site::default() });
            let [has, wants] =
                [site.balancer.is_some(), cluster.spec.load_balancer.is_some()].map(|is| is.then(|| "lb11".to_owned()));
            site.balancer_edits = Vec::from_iter((has != wants).then(|| Edit::new("balancer", has, wants)));
            self.desired.learned = Learned::from(cluster, &site);
            self.observed.set_site(cluster, site);
        }
    }

    fn update_dns(&mut self, going: &[kubestead_spec::Name]) {
        let (cluster, id) = (&self.desired.cluster, self.desired.secrets.as_ref().map(|secrets| secrets.cluster_id));
        let wanted = dns::wanted(cluster, &self.observed, going).unwrap();
        for (zone, found) in &mut self.observed.zones {
            let wanted = if Some(zone) == cluster.zone().as_ref() { &wanted } else { &BTreeSet::new() };
            let edits = dns::edits(zone, id, found, wanted).unwrap();
            *found = &(&(&*found | &edits.announce) | &edits.add) - &(&edits.remove | &edits.retract);
        }
        self.desired.lock.zones = Vec::from_iter(cluster.zone());
    }

    /// The cloud's part of a step. Returns whether that is all of it.
    pub(super) fn run_in_cloud(&mut self, step: &Step) -> bool {
        if let Operation::UpdateDns { records, .. } = &step.operation {
            self.update_dns(if let Records::Without(going) = records { going } else { &[] });
            return true;
        }
        let cluster = &self.desired.cluster;
        let (Target::Node(node) | Target::Volume(node) | Target::Cluster(node)) = step.target() else { return false };
        let node = node.clone();
        let declared = self.observed.describe(cluster, &node);
        let (kind, image) =
            declared.as_ref().map(|node| (cluster.machine_type(node), cluster.image(node))).unwrap_or_default();
        let Some(site) = &mut self.observed.site else { return false };
        match step.action() {
            Action::CreateMachine => {
                let made = server(node.as_str(), self.counter, kind.unwrap_or("medium"), image.unwrap_or("debian-13"));
                assert!(site.catalogue.types[&made.kind].available && site.servers.insert(node, made).is_none());
            }
            Action::ClaimMachine => _ = site.servers.insert(node.clone(), site.claimable.remove(&node).unwrap()),
            Action::ResizeMachine => site.servers.get_mut(&node).unwrap().kind = kind.unwrap().into(),
            Action::DeleteMachine => {
                site.servers.remove(&node).unwrap();
                site.volumes.get_mut(&node).into_iter().for_each(|volume| volume.server = None);
            }
            Action::UpdateVolume => {
                let (size, server) = (declared.unwrap().volume().unwrap().size, Some(site.servers[&node].id.clone()));
                let new = Volume {
                    id: self.counter.to_string(),
                    size,
                    server: None,
                    made_for: server.clone(),
                    device: format!("/dev/v{}", self.counter),
                    protected: false,
                };
                let volume = site.volumes.entry(node).or_insert(new);
                (volume.size, volume.server) = (size, server);
            }
            Action::DeleteVolume => _ = site.volumes.remove(&node).unwrap(),
            Action::UpdateBalancer => {
                site.balancer = cluster.spec.load_balancer.as_ref().map(|_| Balancer {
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
