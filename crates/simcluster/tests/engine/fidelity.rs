//! A simulated machine's agent answers as a real agent does that has no model in front of it.

use std::net::Ipv4Addr;
use std::time::Duration;

use jiff::Timestamp;
use kubestead_node::{Agent, Caller, Root};
use kubestead_pki::Secrets;
use kubestead_protocol::{
    BackupCall, Channel, Enrolment, EtcdCall, Holder, LEASE_EXPIRY, Request, Response, RestoreCall,
};
use kubestead_simcluster::{SimCluster, with_one_seed};
use kubestead_spec::lock::Artifact;
use kubestead_spec::node::Generation;
use kubestead_spec::roster::{Founding, Roster};
use kubestead_spec::{Cidr, Digest, Name};
use serde_json::json;
use tokio::time::sleep;

const NODE: &str = "cp";

/// What the script does next. The numbers name two connections.
enum Line {
    Send(usize, Box<Request>),
    Wait(Duration),
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn enrol(secrets: &Secrets) -> Request {
    let signers = secrets.trusted_signers().unwrap();
    Request::Enrol(Enrolment { cluster: secrets.cluster_id, name: name(NODE), signers })
}

fn lease(run: u64) -> Request {
    let since = Timestamp::UNIX_EPOCH;
    Request::Lease(Holder { run, command: "apply".into(), user: "ann".into(), host: "laptop".into(), pid: 1, since })
}

fn roster(secrets: &Secrets, serial: u64) -> Request {
    let range = Cidr::around([10, 244, 0, 0], 16);
    let roster = Roster::new(serial, range, range, Default::default());
    Request::PutRoster(secrets.sign(&roster).unwrap())
}

fn found(secrets: &Secrets, token: &str) -> Request {
    let record = Founding { token: token.into(), members: [(name(NODE), Ipv4Addr::LOCALHOST)].into(), existing: false };
    Request::Found(secrets.sign(&record).unwrap())
}

fn generation(secrets: &Secrets, number: u64, replaces: Option<u64>) -> Request {
    let spec = json!({"name": NODE, "address": "192.0.2.7", "kubernetes": "1.34.3", "binaries": {}, "components": {}});
    let generation = json!({"number": number, "replaces": replaces, "healthTimeout": "1h", "spec": spec});
    Request::PutGeneration(secrets.sign(&serde_json::from_value::<Generation>(generation).unwrap()).unwrap())
}

/// Returns requests that are right and wrong in each way that the engine's tests rely on. Those that a real agent would
/// pass to etcd or systemd are sent only where the lease forbids them.
fn script() -> Vec<Line> {
    let [ours, theirs] = [(); 2].map(|()| Secrets::generate(&name("demo"), Timestamp::now()).unwrap());
    let tool = Artifact { sha256: Digest::of(b"tool"), size: 4 };
    let first = |request: Request| Line::Send(0, request.into());
    let second = |request: Request| Line::Send(1, request.into());
    vec![
        first(roster(&ours, 1)),
        first(enrol(&ours)),
        first(enrol(&theirs)),
        first(lease(1)),
        second(lease(2)),
        second(roster(&ours, 1)),
        second(Request::Etcd(EtcdCall::Remove(1))),
        second(Request::StepDown),
        first(roster(&theirs, 1)),
        first(roster(&ours, 2)),
        first(roster(&ours, 1)),
        second(Request::GetRoster),
        first(found(&ours, "one")),
        first(Request::Stage([(name("tool"), tool)].into())),
        first(generation(&ours, 2, None)),
        first(generation(&ours, 1, Some(2))),
        first(generation(&ours, 3, Some(1))),
        first(found(&ours, "two")),
        first(Request::Restore(RestoreCall::Start)),
        first(Request::Backup(BackupCall::List)),
        first(Request::GetApplied),
        Line::Wait(LEASE_EXPIRY),
        second(lease(2)),
        first(generation(&ours, 3, Some(2))),
        first(Request::Etcd(EtcdCall::Remove(1))),
        first(Request::Report { since: Some(u64::MAX) }),
    ]
}

/// Returns the parts of an answer that do not depend on the host or on its random identity.
fn comparable(answer: kubestead_protocol::Result<(Response, Vec<u8>)>) -> String {
    match answer {
        Ok((Response::Report(report), _)) => {
            let generation = report.generation.as_ref().map(|running| (running.number, &running.spec));
            json!([report.enrolment, report.roster, report.founding, generation, report.last_generation]).to_string()
        }
        Ok(answer) => json!(answer).to_string(),
        Err(error) => format!("refused: {error}"),
    }
}

async fn play(script: &[Line], mut channels: [Channel; 2]) -> Vec<String> {
    let mut answers = Vec::new();
    for line in script {
        match line {
            Line::Send(index, request) => {
                answers.push(comparable(channels[*index].call(request, &[], LEASE_EXPIRY).await))
            }
            Line::Wait(time) => sleep(*time).await,
        }
    }
    answers
}

#[test]
fn the_same_requests_get_the_same_answers() {
    with_one_seed(async |seed| {
        let script = script();
        let folder = tempfile::tempdir().unwrap();
        let agent = Agent::open(Root(folder.path().into()), 0).unwrap();
        let connect = async || {
            let (ours, theirs) = tokio::io::duplex(1 << 16);
            tokio::spawn(kubestead_node::session(agent.clone(), theirs, Caller::Root));
            Channel::open(ours).await.unwrap()
        };
        let real = play(&script, [connect().await, connect().await]).await;

        let cluster = SimCluster::new(seed);
        cluster.add_blank_agent(NODE);
        let simulated = play(&script, [cluster.connect(NODE).await, cluster.connect(NODE).await]).await;
        assert_eq!(simulated, real);
        let count = |words: &str| real.iter().filter(|answer| answer.starts_with(words)).count();
        assert_eq!((count("refused"), count(r#"[{"held""#)), (8, 6), "{real:#?}");
    });
}
