//! Tests the lease over a run's connections to three fake agents, whose answers each test sets.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::bail;
use async_trait::async_trait;
use kubestead_protocol::lease::{Lapsed, LeaseHeld};
use kubestead_protocol::{Channel, EtcdCall, Request, Response, Term, call};
use kubestead_providers::{ApiRoute, Claim, Inventory, Machines, Provider, Reach, Transport};
use kubestead_spec::Locked;
use tokio::time::sleep;

use super::*;

#[derive(Clone, Copy)]
enum Behaviour {
    Grants(u64),
    HasRival,
    Hangs,
}

/// The fake agents, each with its behaviour and the number of votes that it has granted.
#[derive(Clone, Default)]
struct Agents(Arc<Mutex<BTreeMap<Name, (Behaviour, usize)>>>);

impl Agents {
    fn set(&self, node: &str, behaviour: Behaviour) {
        self.0.locked().insert(name(node), (behaviour, 0));
    }

    async fn serve(self, node: Name, mut channel: Channel) -> kubestead_protocol::Result<()> {
        loop {
            channel.receive::<Request>().await?;
            let behaviour = self.0.locked()[&node].0;
            match behaviour {
                Behaviour::Grants(term) => {
                    self.0.locked().entry(node.clone()).and_modify(|(_, count)| *count += 1);
                    channel.send(&Response::Done, &Term(term).to_body()).await?;
                }
                Behaviour::HasRival => channel.send(&Response::Held(holder("apply")), &[]).await?,
                Behaviour::Hangs => {}
            }
        }
    }
}

#[async_trait]
impl Provider for Agents {
    async fn reach(&self, node: &Name, _: Duration, _: Duration) -> Result<Reach> {
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let (ours, theirs) = tokio::try_join!(Channel::open(ours), Channel::open(theirs))?;
        tokio::spawn(self.clone().serve(node.clone(), theirs));
        Ok(Reach::Agent(ours, None))
    }

    async fn inventory(&self) -> Result<Inventory> {
        bail!("there are only agents")
    }

    fn check(&self) -> Result<()> {
        bail!("there are only agents")
    }

    fn claim(&self, _: &Holder) -> Result<Claim> {
        bail!("there are only agents")
    }

    fn machines(&self) -> Result<&dyn Machines> {
        unreachable!()
    }

    async fn transport(&self, _: &Name) -> Result<Transport> {
        bail!("there are only agents")
    }

    async fn api(&self, _: &Name) -> Result<ApiRoute> {
        bail!("there are only agents")
    }
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

async fn take(behaviours: [Behaviour; 3]) -> Result<(Lease, Arc<Links>, Agents)> {
    let agents = Agents::default();
    let nodes = ["a", "b", "c"];
    nodes.into_iter().zip(behaviours).for_each(|(node, behaviour)| agents.set(node, behaviour));
    let links = Arc::new(Links::new(Arc::new(agents.clone()), Duration::from_secs(3600)));
    let lease = Lease::new(holder("apply"), links.clone());
    lease.gather(nodes.map(name).into(), |_| true).await?;
    Ok((lease, links, agents))
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_hangs_holds_up_no_renewal_at_the_others() {
    let (lease, _, agents) = take([Behaviour::Grants(1); 3]).await.unwrap();
    agents.set("a", Behaviour::Hangs);
    sleep(Duration::from_secs(101)).await;
    assert_eq!(agents.0.locked()[&name("b")].1, 11);
    lease.confirm().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_vote_that_another_run_holds_is_known_as_that() {
    let refused = take([Behaviour::HasRival, Behaviour::Grants(1), Behaviour::Grants(1)]).await;
    assert!(refused.is_err_and(|error| error.is::<LeaseHeld>()));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_refused_for_the_lease_is_known_as_that() {
    let (_lease, links, agents) = take([Behaviour::Grants(1); 3]).await.unwrap();
    agents.set("a", Behaviour::HasRival);
    let refused = links.ask(&name("a"), &call::etcd(EtcdCall::Remove(1))).await;
    assert!(refused.unwrap_err().is::<LeaseHeld>());
}

#[tokio::test(start_paused = true)]
async fn a_confirmation_with_a_limit_does_not_wait_for_agents_that_hang() {
    let (lease, _, agents) = take([Behaviour::Grants(1); 3]).await.unwrap();
    agents.set("a", Behaviour::Hangs);
    agents.set("b", Behaviour::Hangs);
    sleep(Duration::from_secs(1)).await;
    let started = tokio::time::Instant::now();
    assert!(lease.confirm_within(Duration::from_secs(10)).await.unwrap_err().is::<Lapsed>());
    assert_eq!(started.elapsed().as_secs(), 10);
}
