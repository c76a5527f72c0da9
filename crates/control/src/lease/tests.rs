//! Tests an agent's hold on the lease against real agents, each with its own folder and loopback address.

use std::net::Ipv4Addr;

use jiff::Timestamp;
use kubestead_node::{Root, listen_tls};
use kubestead_pki::Secrets;
use kubestead_protocol::{Call, Enrolment, LEASE_EXPIRY};
use kubestead_spec::node::{File, Generation, NodeSpec};
use kubestead_spec::roster::Member;
use kubestead_spec::{Cidr, Interval, layout};
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::*;

struct Cluster {
    agents: Vec<Arc<Agent>>,
    _folder: tempfile::TempDir,
}

async fn ask<T>(agent: &Arc<Agent>, call: Call<T>) -> T {
    connect_in_process(agent.clone()).await.unwrap().ask(&call, LEASE_EXPIRY).await.unwrap()
}

/// Returns a generation that runs nothing, and holds the signing key.
fn generation(name: &Name, secrets: &Secrets) -> Generation {
    let spec = NodeSpec {
        name: name.clone(),
        address: Ipv4Addr::LOCALHOST,
        kubernetes: "1.34.3".parse().unwrap(),
        files: [(layout::SIGNING_KEY.into(), File::Secret(secrets.signing_keys[0].clone()))].into(),
        binaries: BTreeMap::new(),
        built_images: Vec::new(),
        components: Default::default(),
        host: Default::default(),
        backup: None,
        certificates: None,
        firewall: None,
        keys: None,
        network: None,
    };
    Generation { number: 1, no_return: false, replaces: None, health_timeout: Interval::minutes(1), spec }
}

impl Cluster {
    /// Starts `size` control-plane agents. Only the first `listening` of them answer on their port.
    async fn start(size: u8, listening: u8) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let secrets = Secrets::generate(&"demo".parse().unwrap(), Timestamp::now()).unwrap();
        let range = Cidr::around([10, 244, 0, 0], 16);
        let mut agents = Vec::new();
        let mut members = BTreeMap::new();
        let mut port = 0;
        for index in 1..=size {
            let name: Name = format!("cp-{index}").parse().unwrap();
            let address = Ipv4Addr::new(127, 0, 8, index);
            let listener = TcpListener::bind((address, port)).await.unwrap();
            port = listener.local_addr().unwrap().port();
            let agent = Agent::open(Root(folder.path().join(name.as_str())), port).unwrap();
            let signers = secrets.trusted_signers().unwrap();
            ask(&agent, call::enrol(Enrolment { cluster: secrets.cluster_id, name: name.clone(), signers })).await;
            ask(&agent, call::put_generation(secrets.sign(&generation(&name, &secrets)).unwrap())).await;
            members.insert(name, Member::new(None, address, range, ask(&agent, call::last_report()).await.identity));
            if index <= listening {
                tokio::spawn(listen_tls(agent.clone(), listener));
            }
            agents.push(agent);
        }
        let roster = Roster::new(1, range, range, members);
        for agent in &agents {
            ask(agent, call::put_roster(secrets.sign(&roster).unwrap())).await;
        }
        Self { agents, _folder: folder }
    }

    fn serials(&self) -> Vec<u64> {
        self.agents.iter().map(|agent| agent.roster().unwrap().serial).collect()
    }

    async fn refusal_for(&self, index: usize) -> String {
        AgentLease::take(&self.agents[index]).await.err().unwrap().to_string()
    }

    async fn await_release(&self) {
        let released = async {
            while self.agents.iter().any(|agent| agent.is_leased()) {
                sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::time::timeout(LEASE_EXPIRY / 2, released).await.unwrap();
    }
}

#[tokio::test]
async fn a_majority_stores_the_roster_and_the_next_holder_starts_from_it() {
    let cluster = Cluster::start(3, 2).await;
    let lease = AgentLease::take(&cluster.agents[0]).await.unwrap();
    assert!(!lease.is_unanimous());
    lease.write(lease.roster().unwrap()).await.unwrap();
    lease.write(lease.roster().unwrap()).await.unwrap();
    assert_eq!(cluster.serials(), [3, 3, 1]);
    assert!(cluster.refusal_for(1).await.starts_with("the cluster is being changed by `kubestead agent`"));
    assert!(AgentLease::take(&cluster.agents[1]).await.err().unwrap().is::<Postponed>());
    assert!(!cluster.agents[0].is_leased_to_run());

    drop(lease);
    cluster.await_release().await;
    let next = AgentLease::take(&cluster.agents[2]).await.unwrap();
    assert!(next.is_unanimous());
    assert_eq!(next.during(async { Ok(next.roster()?.serial) }).await.unwrap(), 3);
}

#[tokio::test]
async fn a_minority_does_not_grant_the_lease() {
    let cluster = Cluster::start(3, 1).await;
    assert_eq!(cluster.refusal_for(0).await, "only 1 of 3 control-plane agents answer");
}

#[tokio::test(start_paused = true)]
async fn an_agent_keeps_the_lease_for_long_work_and_does_no_work_once_it_has_lost_it() {
    let cluster = Cluster::start(1, 1).await;
    let agent = &cluster.agents[0];
    let lease = AgentLease::take(agent).await.unwrap();
    let slow = async {
        sleep(LEASE_EXPIRY * 2).await;
        Ok(AgentLease::take(agent).await.is_err())
    };
    assert!(lease.during(slow).await.unwrap());
    drop(lease);
    cluster.await_release().await;

    let expired = AgentLease::take(agent).await.unwrap();
    sleep(LEASE_EXPIRY).await;
    drop(AgentLease::take(agent).await.unwrap());
    cluster.await_release().await;
    assert!(expired.write(expired.roster().unwrap()).await.is_err());
    assert_eq!(expired.during(async { Ok(()) }).await.unwrap_err().to_string(), "the lease is lost");
}
