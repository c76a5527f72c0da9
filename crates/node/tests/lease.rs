//! An agent's vote for the one writer.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kubestead_node::{Agent, Caller, Root, session};
use kubestead_protocol::{Channel, Holder, LEASE_EXPIRY, Request, Response, Term};
use kubestead_spec::applied::Applied;
use tokio::time::sleep;

const LIMIT: Duration = Duration::from_secs(600);

fn agent(folder: &tempfile::TempDir) -> Arc<Agent> {
    Agent::open(Root(folder.path().into()), 0).unwrap()
}

async fn connect(agent: &Arc<Agent>) -> Channel {
    let (ours, theirs) = tokio::io::duplex(1 << 16);
    tokio::spawn(session(agent.clone(), theirs, Caller::Root));
    Channel::open(ours).await.unwrap()
}

async fn call(channel: &mut Channel, request: Request) -> Result<Term, Holder> {
    match channel.call(&request, &[], LIMIT).await.unwrap() {
        (Response::Held(holder), _) => Err(holder),
        (_, body) => Ok(Term::from_body(&body)),
    }
}

async fn take(channel: &mut Channel, run: u64) -> Result<Term, Holder> {
    let user = format!("user{run}");
    let host = "h".into();
    call(channel, Request::Lease(Holder { run, command: "apply".into(), user, host, pid: 1, since: Timestamp::now() }))
        .await
}

/// Returns the run that a write is refused for, if any.
async fn write(channel: &mut Channel) -> Option<u64> {
    let applied = Applied { serial: 1, file: serde_json::json!({}), former: None, revision: None };
    call(channel, Request::PutApplied(applied.into())).await.err().map(|holder| holder.run)
}

async fn hang_up(channel: Channel) {
    drop(channel);
    sleep(Duration::from_millis(1)).await;
}

#[tokio::test(start_paused = true)]
async fn the_vote_ends_with_its_connection_or_expires() {
    let folder = tempfile::tempdir().unwrap();
    let agent = agent(&folder);
    let mut first = connect(&agent).await;
    let mut second = connect(&agent).await;
    take(&mut first, 1).await.unwrap();
    assert_eq!(take(&mut second, 2).await.unwrap_err().run, 1);
    assert_eq!((write(&mut second).await, write(&mut first).await), (Some(1), None));
    call(&mut second, Request::GetRoster).await.unwrap();

    sleep(LEASE_EXPIRY).await;
    take(&mut second, 2).await.unwrap();
    assert_eq!(write(&mut first).await, Some(2));
    hang_up(second).await;
    take(&mut first, 1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_run_that_has_been_overtaken_writes_no_more_and_learns_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let before = agent(&folder);
    let mut sleeper = connect(&before).await;
    let mut rival = connect(&before).await;
    let term = take(&mut sleeper, 1).await.unwrap();
    sleep(LEASE_EXPIRY).await;
    take(&mut rival, 2).await.unwrap();
    hang_up(rival).await;
    assert_eq!(write(&mut sleeper).await, Some(2));
    let later = take(&mut sleeper, 1).await.unwrap();
    assert!(!later.continues(term));

    // An agent's restart neither breaks a run's term nor hides a rival's.
    assert_eq!(take(&mut connect(&agent(&folder)).await, 1).await, Ok(later));
    take(&mut connect(&agent(&folder)).await, 3).await.unwrap();
    assert!(!take(&mut connect(&agent(&folder)).await, 1).await.unwrap().continues(later));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_dies_in_a_long_write_is_waited_for_and_not_named() {
    let folder = tempfile::tempdir().unwrap();
    let agent = agent(&folder);
    let mut dying = connect(&agent).await;
    let mut next = connect(&agent).await;
    take(&mut dying, 1).await.unwrap();
    // This waits for a pass, which an agent that does not run never makes.
    dying.send(&Request::StepDown, &[]).await.unwrap();
    sleep(Duration::from_millis(1)).await;
    assert_eq!(take(&mut next, 2).await.unwrap_err().command, "apply");
    hang_up(dying).await;
    assert_eq!(take(&mut next, 2).await.unwrap_err().command, Holder::AGENT);
    sleep(LEASE_EXPIRY).await;
    take(&mut next, 2).await.unwrap();
}
