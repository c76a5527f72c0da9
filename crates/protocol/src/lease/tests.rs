//! Tests the lease against three fake agents, whose answers each test sets.

use super::*;

#[derive(Clone, Copy)]
enum Behaviour {
    Grants(u64),
    HasRival,
    Hangs,
}

/// The fake agents, each with its behaviour and the number of votes that it has granted.
#[derive(Default)]
struct Agents(Mutex<BTreeMap<Name, (Behaviour, usize)>>);

impl Agents {
    fn set(&self, node: &str, behaviour: Behaviour) {
        self.0.locked().insert(name(node), (behaviour, 0));
    }
}

impl Voters for Agents {
    async fn vote(&self, node: &Name, _: &Holder) -> Result<Term> {
        let behaviour = self.0.locked()[node].0;
        match behaviour {
            Behaviour::Grants(term) => {
                self.0.locked().entry(node.clone()).and_modify(|(_, count)| *count += 1);
                Ok(Term(term))
            }
            Behaviour::HasRival => Err(LeaseHeld(holder()).into()),
            Behaviour::Hangs => std::future::pending().await,
        }
    }

    fn release(&self) {}
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn holder() -> Holder {
    Holder::new("apply", "user".into(), "host".into())
}

async fn take(behaviours: [Behaviour; 3]) -> Result<(Lease<Agents>, Arc<Agents>)> {
    let agents = Arc::new(Agents::default());
    let nodes = ["a", "b", "c"];
    for (node, behaviour) in nodes.into_iter().zip(behaviours) {
        agents.set(node, behaviour);
    }
    let lease = Lease::new(holder(), agents.clone());
    lease.gather(nodes.map(name).into(), |_| true).await?;
    Ok((lease, agents))
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_hangs_holds_up_no_renewal_at_the_others() {
    let (lease, agents) = take([Behaviour::Grants(1); 3]).await.unwrap();
    agents.set("a", Behaviour::Hangs);
    sleep(RENEWAL * 10 + TICK).await;
    assert_eq!(agents.0.locked()[&name("b")].1, 11);
    lease.confirm().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_rival_with_one_vote_of_three_does_not_end_the_run_and_one_with_two_does() {
    let (lease, agents) = take([Behaviour::Grants(1), Behaviour::Grants(1), Behaviour::HasRival]).await.unwrap();
    lease.require_majority().unwrap();
    lease.confirm().await.unwrap();
    agents.set("b", Behaviour::HasRival);
    assert!(is_lost(&lease.guard(std::future::pending::<Result<()>>()).await.unwrap_err()));

    let refused = take([Behaviour::HasRival, Behaviour::Grants(1), Behaviour::Grants(1)]).await;
    assert!(refused.is_err_and(|error| error.is::<LeaseHeld>()));
}

#[tokio::test(start_paused = true)]
async fn no_work_goes_on_once_another_run_has_come_and_gone() {
    let (lease, agents) = take([Behaviour::Grants(1); 3]).await.unwrap();
    ["a", "b", "c"].into_iter().for_each(|node| agents.set(node, Behaviour::Grants(3)));
    assert_eq!(lease.confirm().await.unwrap_err().downcast_ref(), Some(&Lapsed::Superseded));
    let mut has_run = false;
    let work = async {
        has_run = true;
        Ok(())
    };
    assert!(lease.guard(work).await.is_err() && !has_run);
}
