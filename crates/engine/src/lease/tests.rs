//! Tests a run's lease against three fake agents, whose answers each test sets.

use anyhow::bail;
use async_trait::async_trait;
use kubestead_protocol::{Channel, Request, Response};
use kubestead_providers::{ApiRoute, Claim, Inventory, Machines, Provider, Reach, Transport};

use super::*;
use crate::lease_loss::is_lost;

#[derive(Clone, Copy)]
enum Mood {
    Grants(u64),
    HasRival,
    Hangs,
}

/// The fake agents, each with its behaviour and the number of votes that it has granted.
#[derive(Clone, Default)]
struct Agents(Arc<Mutex<BTreeMap<Name, (Mood, usize)>>>);

impl Agents {
    fn set(&self, node: &str, mood: Mood) {
        self.0.locked().insert(name(node), (mood, 0));
    }

    async fn serve(self, node: Name, mut channel: Channel) -> kubestead_protocol::Result<()> {
        loop {
            channel.receive::<Request>().await?;
            let mood = self.0.locked()[&node].0;
            match mood {
                Mood::Grants(term) => {
                    self.0.locked().entry(node.clone()).and_modify(|(_, count)| *count += 1);
                    channel.send(&Response::Done, &Term(term).to_body()).await?;
                }
                Mood::HasRival => channel.send(&Response::Held(holder("apply")), &[]).await?,
                Mood::Hangs => {}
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

async fn take(moods: [Mood; 3]) -> Result<(Lease, Agents)> {
    let (agents, nodes) = (Agents::default(), ["a", "b", "c"]);
    nodes.into_iter().zip(moods).for_each(|(node, mood)| agents.set(node, mood));
    let links = Links::new(Arc::new(agents.clone()), Duration::from_secs(3600));
    let lease = Lease::new(holder("apply"), links.into());
    lease.gather(nodes.map(name).into(), |_| true).await?;
    Ok((lease, agents))
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_hangs_holds_up_no_renewal_at_the_others() {
    let (lease, agents) = take([Mood::Grants(1); 3]).await.unwrap();
    agents.set("a", Mood::Hangs);
    sleep(RENEWAL * 10 + TICK).await;
    assert_eq!(agents.0.locked()[&name("b")].1, 11);
    lease.confirm().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_rival_with_one_vote_of_three_does_not_end_the_run_and_one_with_two_does() {
    let (lease, agents) = take([Mood::Grants(1), Mood::Grants(1), Mood::HasRival]).await.unwrap();
    lease.require_majority().unwrap();
    lease.confirm().await.unwrap();
    agents.set("b", Mood::HasRival);
    assert!(is_lost(&lease.guard(std::future::pending::<Result<()>>()).await.unwrap_err()));

    let refused = take([Mood::HasRival, Mood::Grants(1), Mood::Grants(1)]).await;
    assert!(refused.is_err_and(|error| error.is::<LeaseHeld>()));
}

#[tokio::test(start_paused = true)]
async fn no_work_goes_on_once_another_run_has_come_and_gone() {
    let (lease, agents) = take([Mood::Grants(1); 3]).await.unwrap();
    ["a", "b", "c"].into_iter().for_each(|node| agents.set(node, Mood::Grants(3)));
    assert_eq!(lease.confirm().await.unwrap_err().downcast_ref(), Some(&Lapsed::Superseded));
    let mut has_run = false;
    let work = async {
        has_run = true;
        Ok(())
    };
    assert!(lease.guard(work).await.is_err() && !has_run);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_refused_for_the_lease_is_known_as_that() {
    let (lease, agents) = take([Mood::Grants(1); 3]).await.unwrap();
    agents.set("a", Mood::HasRival);
    let refused = lease.shared.links.etcd(&name("a"), kubestead_protocol::EtcdCall::Remove(1)).await;
    assert!(refused.unwrap_err().is::<LeaseHeld>());
}
