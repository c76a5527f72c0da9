//! Real agents in folders of their own, over both transports. No pass runs, so nothing touches the host.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kubestead_node::{Agent, Caller, Root, listen_tls, session};
use kubestead_pki::{Certificate, Key, Secrets};
use kubestead_protocol::{Channel, Enrolment, Report, Request, Response, tls};
use kubestead_spec::lock::Artifact;
use kubestead_spec::node::{Authority, Binary, Certificates, File, Generation, Leaf, NodeSpec};
use kubestead_spec::roster::{Founding, Member, Roster};
use kubestead_spec::{Cidr, Digest, Interval, Name, PublicKey};
use tokio::net::TcpListener;

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

async fn call(channel: &mut Channel, request: Request) -> Result<Response, String> {
    channel
        .call(&request, &[], Duration::from_secs(60))
        .await
        .map(|(response, _)| response)
        .map_err(|error| error.to_string())
}

#[track_caller]
fn assert_refused(answer: Result<Response, String>, words: &str) {
    assert!(answer.as_ref().is_err_and(|reason| reason.contains(words)), "{answer:?}");
}

/// An enrolled node named `cp`.
struct Node {
    secrets: Secrets,
    agent: Arc<Agent>,
    folder: tempfile::TempDir,
}

impl Node {
    async fn new() -> Self {
        let secrets = Secrets::generate(&name("demo"), Timestamp::now()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let node = Self { agent: Agent::open(Root(folder.path().into()), 0).unwrap(), secrets, folder };
        node.call(Request::Enrol(node.enrolment())).await.unwrap();
        node
    }

    fn enrolment(&self) -> Enrolment {
        Enrolment {
            cluster: self.secrets.cluster_id,
            name: name("cp"),
            signers: self.secrets.trusted_signers().unwrap(),
        }
    }

    fn restart(&mut self) {
        self.agent = Agent::open(Root(self.folder.path().into()), 0).unwrap();
    }

    async fn connect(&self) -> Channel {
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        tokio::spawn(session(self.agent.clone(), theirs, Caller::Root));
        Channel::open(ours).await.unwrap()
    }

    async fn call(&self, request: Request) -> Result<Response, String> {
        call(&mut self.connect().await, request).await
    }

    async fn report(&self) -> Report {
        let Ok(Response::Report(report)) = self.call(Request::Report { since: Some(u64::MAX) }).await else { panic!() };
        *report
    }

    fn generation(&self, number: u64, replaces: Option<u64>) -> Generation {
        let authority = Authority::Kubernetes;
        let certificates =
            Certificates { any_signer: false, lifetime: Interval::hours(1), leaves: Vec::new(), api_names: Vec::new() };
        let key = File::Secret(self.secrets.pairs(authority)[0].key.clone());
        let spec = NodeSpec {
            built_images: vec![],
            keys: None,
            firewall: None,
            backup: None,
            name: name("cp"),
            address: Ipv4Addr::LOCALHOST,
            kubernetes: "1.34.3".parse().unwrap(),
            binaries: BTreeMap::new(),
            components: Default::default(),
            host: Default::default(),
            files: [(authority.trust_path(), File::Text(self.secrets.trust(authority))), (authority.key_path(), key)]
                .into(),
            certificates: Some(certificates),
            network: None,
        };
        Generation { number, no_return: false, replaces, health_timeout: Interval::minutes(1), spec }
    }

    async fn put(&self, generation: &Generation) -> Result<Response, String> {
        self.call(Request::PutGeneration(self.secrets.sign(generation).unwrap())).await
    }

    fn roster(&self, serial: u64, members: &[(&str, &PublicKey)]) -> Request {
        let range = Cidr::around([10, 244, 0, 0], 16);
        let member = |(node, identity): &(&str, &PublicKey)| {
            let pool = (!node.starts_with("cp")).then(|| name("web"));
            (name(node), Member::new(pool, [192, 0, 2, 7].into(), range, (*identity).clone()))
        };
        let roster = Roster::new(serial, range, range, members.iter().map(member).collect());
        Request::PutRoster(self.secrets.sign(&roster).unwrap())
    }
}

#[tokio::test]
async fn a_node_takes_only_the_next_generation_of_its_own_cluster() {
    let mut node = Node::new().await;
    let stranger = Node::new().await;
    assert_refused(node.call(Request::Enrol(stranger.enrolment())).await, "another cluster");
    assert_refused(
        node.call(Request::PutGeneration(stranger.secrets.sign(&node.generation(1, None)).unwrap())).await,
        "another cluster",
    );
    node.put(&node.generation(2, None)).await.unwrap();
    node.put(&node.generation(2, None)).await.unwrap();
    assert_refused(node.put(&node.generation(1, Some(2))).await, "not newer");
    assert_refused(node.put(&node.generation(3, Some(1))).await, "the node runs 2");
    let mut next = node.generation(3, Some(2));
    next.spec.name = name("other");
    assert_refused(node.put(&next).await, "for another node");
    next.spec.name = name("cp");
    next.spec.files.insert("/etc/../escape".into(), File::Text(String::new()));
    assert_refused(node.put(&next).await, "not a plain absolute path");

    let before = node.report().await;
    assert!(!serde_json::to_string(&before).unwrap().contains("PRIVATE KEY"));
    node.restart();
    assert_eq!(node.report().await.generation, before.generation);
    assert_eq!(node.report().await.identity, before.identity);

    // Emptied state must not make a node look as if it had never served.
    for file in ["ledger.json", "2.json"] {
        std::fs::write(node.folder.path().join("var/lib/kubestead/generations").join(file), "").unwrap();
    }
    node.restart();
    assert!(node.report().await.has_served());
}

#[tokio::test]
async fn binaries_are_staged_before_their_generation() {
    let node = Node::new().await;
    let artifact = Artifact { sha256: Digest::of(b"abcd"), size: 4 };
    let mut generation = node.generation(1, None);
    generation.spec.binaries.insert(name("tool"), Binary { version: "1".into(), file: artifact });
    assert_refused(node.put(&generation).await, "tool has not been staged");
    for (offset, piece) in [(0, b"ab"), (2, b"cd")] {
        let Ok(Response::Missing(missing)) = node.call(Request::Stage([(name("tool"), artifact)].into())).await else {
            panic!()
        };
        assert_eq!(missing, [(name("tool"), offset)].into());
        let request = Request::PutArtifact { name: name("tool"), artifact, offset };
        node.connect().await.call(&request, piece, Duration::from_secs(60)).await.unwrap();
    }
    node.put(&generation).await.unwrap();
}

#[tokio::test]
async fn a_founding_stands_once_the_node_is_configured() {
    let node = Node::new().await;
    let found = |token: &str| {
        let record =
            Founding { token: token.into(), members: [(name("cp"), Ipv4Addr::LOCALHOST)].into(), existing: false };
        node.call(Request::Found(node.secrets.sign(&record).unwrap()))
    };
    found("first").await.unwrap();
    found("second").await.unwrap();
    node.put(&node.generation(1, None)).await.unwrap();
    found("second").await.unwrap();
    assert_refused(found("third").await, "cannot found another");
}

#[tokio::test]
async fn the_port_serves_the_roster_alone_and_a_worker_gets_only_its_own_certificates() {
    let node = Node::new().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let own = node.report().await.identity;
    let [worker, stranger, leaf] = [(); 3].map(|()| Key::generate().unwrap());
    node.call(node.roster(1, &[("cp", &own), ("web", &worker.public())])).await.unwrap();
    node.put(&node.generation(1, None)).await.unwrap();
    tokio::spawn(listen_tls(node.agent.clone(), listener));
    let connect = async |key: &Key, pinned: &PublicKey| Channel::open(tls::connect(address, key, pinned).await?).await;

    assert!(connect(&stranger, &own).await.is_err());
    assert!(connect(&worker, &stranger.public()).await.is_err());
    let mut channel = connect(&worker, &own).await.unwrap();
    let sign = |wanted| Request::Sign([(wanted, leaf.public())].into());
    let Ok(Response::Certificates(issued)) = call(&mut channel, sign(Leaf::KubeletServer)).await else { panic!() };
    let profile = Certificate::parse(&issued[&Leaf::KubeletServer]).unwrap().profile;
    assert_eq!(
        (profile.user.as_str(), Vec::from_iter(profile.serves)),
        ("system:node:web", vec!["192.0.2.7".into(), "web".into()])
    );
    let usual = Certificate::parse(&issued[&Leaf::KubeletServer]).unwrap().not_after;
    for (limit, end) in
        [(Interval::minutes(10), Timestamp::now() + Duration::from_secs(600)), (Interval::hours(99_999), usual)]
    {
        let request = Request::SignWithin([(Leaf::KubeProxy, leaf.public())].into(), limit);
        let Ok(Response::Certificates(issued)) = call(&mut channel, request).await else { panic!() };
        let found = Certificate::parse(&issued[&Leaf::KubeProxy]).unwrap().not_after;
        assert!(found.duration_since(end).as_secs().abs() < 120, "{limit} gave {found}");
    }
    assert_refused(call(&mut channel, sign(Leaf::ControllerManager)).await, "may not have");
    for request in [Request::Report { since: None }, Request::Relay(name("cp")), node.roster(2, &[])] {
        assert_refused(call(&mut channel, request).await, "web may not ask");
    }

    let artifact = Root(node.folder.path().into()).store().add(&name("tool"), &b"content"[..]).unwrap();
    let fetch = Request::GetArtifact { name: name("tool"), artifact, offset: 3 };
    assert_eq!(channel.call(&fetch, &[], Duration::from_secs(60)).await.unwrap().1, b"tent");

    assert_refused(node.call(node.roster(1, &[("cp", &own)])).await, "does not follow");
    node.call(node.roster(2, &[("cp", &own)])).await.unwrap();
    assert_refused(call(&mut channel, sign(Leaf::KubeletClient)).await, "not in the roster");
}
