//! The client against real members on loopback. `etcd`, `etcdctl` and `etcdutl` must be on `PATH`.
//!
//! `etcdctl` only sets the scene, by writing keys as the API server would.
#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use kubestead_etcd::{AlarmKind, Client, Connection, Credentials, Scratch, restore};
use kubestead_pki::{Key, Profile, Secrets};
use kubestead_protocol::EtcdMember;
use kubestead_spec::Secret;
use kubestead_spec::node::{Authority, Leaf};
use kubestead_sys::{files, process};
use tokio::net::TcpStream;
use tokio::process::Child;

const HOST: &str = "127.0.0.1";

fn program(name: &str) -> PathBuf {
    process::find(name).unwrap_or_else(|| panic!("{name} is not on PATH; `scripts/setup --tests` fetches it"))
}

fn free_port() -> u16 {
    TcpListener::bind((HOST, 0)).unwrap().local_addr().unwrap().port()
}

async fn eventually<T>(attempt: impl AsyncFn() -> Result<T>) -> T {
    let started = Instant::now();
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => assert!(started.elapsed() < Duration::from_secs(120), "{error:#}"),
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// A folder with the certificates that a node's etcd and its agent have.
struct Testbed {
    folder: tempfile::TempDir,
    credentials: Credentials,
}

struct Member {
    name: &'static str,
    client_port: u16,
    peer_url: String,
    client: Client,
    process: Option<Child>,
}

impl Testbed {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let node = "cp".parse().unwrap();
        let secrets = Secrets::generate(&node, Timestamp::now()).unwrap();
        let trust = secrets.trust(Authority::Etcd);
        fs::write(folder.path().join("ca.crt"), &trust).unwrap();
        let issue = |name: &str, leaf: Leaf| -> (String, Secret) {
            let key = Key::generate().unwrap();
            let profile = Profile::of(leaf, &node, Ipv4Addr::LOCALHOST, &[]);
            let signer = secrets.signer(Authority::Etcd).unwrap();
            let certificate =
                signer.sign(&profile, &key.public(), Timestamp::now(), Duration::from_secs(3600)).unwrap();
            fs::write(folder.path().join(format!("{name}.crt")), &certificate).unwrap();
            fs::write(folder.path().join(format!("{name}.key")), key.pem().expose()).unwrap();
            (certificate, key.pem().clone())
        };
        issue("server", Leaf::EtcdServer);
        let (certificate, key) = issue("admin", Leaf::EtcdAdmin);
        Self { credentials: Credentials::from_pem(&trust, &certificate, &key).unwrap(), folder }
    }

    fn member(&self, name: &'static str) -> Member {
        let client_port = free_port();
        let client = Client::new(HOST, client_port, self.credentials.clone());
        Member { name, client_port, peer_url: format!("http://{HOST}:{}", free_port()), client, process: None }
    }

    fn start(&self, member: &mut Member, flags: &[&str]) {
        let client_url = format!("https://{HOST}:{}", member.client_port);
        let process = tokio::process::Command::new(program("etcd"))
            .args(["--name", member.name, "--unsafe-no-fsync"])
            .args(["--listen-client-urls", &client_url, "--advertise-client-urls", &client_url])
            .args(["--listen-peer-urls", &member.peer_url, "--initial-advertise-peer-urls", &member.peer_url])
            .args(["--cert-file=server.crt", "--key-file=server.key", "--trusted-ca-file=ca.crt", "--client-cert-auth"])
            .args(flags)
            .env_clear()
            .current_dir(&self.folder)
            .stderr(File::create(self.folder.path().join(format!("{}.log", member.name))).unwrap())
            .kill_on_drop(true)
            .spawn();
        member.process = Some(process.unwrap());
    }

    async fn found(&self, flags: &[&str]) -> Member {
        let mut member = self.member("first");
        self.start(&mut member, flags);
        eventually(async || member.client.status().await).await;
        member
    }

    async fn put(&self, member: &Member, key: &str, value: &[u8]) -> Result<String> {
        let mut command = tokio::process::Command::new(program("etcdctl"));
        command.env_clear().current_dir(&self.folder).arg(format!("--endpoints=https://{HOST}:{}", member.client_port));
        command.args(["--cacert=ca.crt", "--cert=admin.crt", "--key=admin.key", "put", key]);
        process::finish(&mut command, value, process::QUICK).await
    }
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn real_etcd_takes_a_learner_promotes_it_hands_it_the_leadership_and_removes_the_founder() {
    let testbed = Testbed::new();
    let first = testbed.found(&[]).await;
    let first_id = first.client.members().await.unwrap().own_id();
    first.client.hand_on_leadership().await.unwrap();

    let mut second = testbed.member("second");
    first.client.add_learner(second.peer_url.clone()).await.unwrap();
    let learner = first.client.members().await.unwrap().members.into_iter().find(|member| member.is_learner).unwrap();
    assert_eq!((learner.name.as_str(), learner.peer_address()), ("", Some(Ipv4Addr::LOCALHOST)));
    let too_early = first.client.promote(learner.id).await.unwrap_err().to_string();
    assert!(too_early.starts_with("etcdserver: can only promote a learner"), "{too_early}");

    // The simulated etcd in `simcluster` has the rules that this test shows.
    let another = first.client.add_learner(testbed.member("third").peer_url).await.unwrap_err().to_string();
    assert!(another.contains("too many learner"), "{another}");

    let members = format!("--initial-cluster=first={},second={}", first.peer_url, second.peer_url);
    testbed.start(&mut second, &[&members, "--initial-cluster-state=existing"]);
    assert_eq!(eventually(async || second.client.status().await).await.member_id(), learner.id);
    let refused = second.client.members().await.unwrap_err().to_string();
    assert!(refused.contains("not supported for learner"), "{refused}");
    first.client.hand_on_leadership().await.unwrap();
    assert_eq!(first.client.status().await.unwrap().leader, first_id);

    eventually(async || first.client.promote(learner.id).await).await;
    eventually(async || first.client.require_healthy_cluster().await).await;
    first.client.hand_on_leadership().await.unwrap();
    assert_eq!(first.client.status().await.unwrap().leader, learner.id);

    eventually(async || second.client.remove_member(first_id).await).await;
    second.client.set_peer_url(learner.id, "http://127.0.0.2:2380".into()).await.unwrap();
    let left = second.client.members().await.unwrap().members;
    let moved =
        EtcdMember { id: learner.id, name: "second".into(), address: Some([127, 0, 0, 2].into()), learner: false };
    assert_eq!(left.iter().map(EtcdMember::from).collect::<Vec<_>>(), [moved]);
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn real_etcd_without_a_quorum_gives_its_status_but_no_members() {
    let testbed = Testbed::new();
    let mut first = testbed.member("first");
    let mut second = testbed.member("second");
    let members = format!("--initial-cluster=first={},second={}", first.peer_url, second.peer_url);
    testbed.start(&mut first, &[&members]);
    testbed.start(&mut second, &[&members]);
    eventually(async || first.client.require_healthy_cluster().await).await;

    // Adoption asks twice on the one stream that it has.
    let stream = TcpStream::connect((HOST, first.client_port)).await.unwrap();
    let mut connection = Connection::open(stream, "localhost", &testbed.credentials).await.unwrap();
    assert!(connection.version().await.unwrap().starts_with("3."));
    assert_eq!(connection.members().await.unwrap().members.len(), 2);

    second.process.take().unwrap().kill().await.unwrap();
    assert!(first.client.members().await.is_err());
    assert!(first.client.get("key").await.is_err());
    assert!(first.client.status().await.unwrap().size > 0);
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn real_etcd_that_is_full_takes_writes_again_once_it_is_compacted_defragmented_and_disarmed() {
    let testbed = Testbed::new();
    let member = testbed.found(&["--quota-backend-bytes=4000000"]).await;
    let etcd = &member.client;
    let full = eventually(async || {
        let _ = testbed.put(&member, "junk", &[b'x'; 1_000_000]).await;
        let status = etcd.status().await?;
        ensure!(!status.alarms().is_empty(), "there is no alarm");
        Ok(status)
    })
    .await;
    let alarm = &full.alarms()[0];
    assert_eq!((alarm.member_id, &alarm.kind), (full.member_id(), &AlarmKind::NoSpace));
    assert!(format!("{:#}", etcd.require_healthy_cluster().await.unwrap_err()).contains("alarm"));

    etcd.compact(etcd.status().await.unwrap().revision()).await.unwrap();
    etcd.defragment().await.unwrap();
    etcd.disarm_alarms().await.unwrap();
    let after = etcd.status().await.unwrap();
    assert!(after.size < full.size / 2 && after.used > 1_000_000, "{full:?} became {after:?}");
    assert_eq!(after.alarms(), []);
    testbed.put(&member, "room", b"again").await.unwrap();
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn real_etcd_saves_a_snapshot_that_etcdutl_accepts_and_a_scratch_member_serves() {
    let testbed = Testbed::new();
    let member = testbed.found(&[]).await;
    let value: Vec<u8> = (0..1_000_000).map(|index| (index % 251) as u8).collect();
    for key in ["/a/1", "/a/1/below", "/a/2", "/a0", "/b"] {
        testbed.put(&member, key, &value).await.unwrap();
    }
    let snapshot = testbed.folder.path().join("snapshot.db");
    member.client.save_snapshot(&snapshot).await.unwrap();
    assert_eq!(snapshot.metadata().unwrap().permissions().mode() & 0o777, files::PRIVATE);

    // The folder's path is longer than the address of a Unix socket may be.
    let folder = testbed.folder.path().join("x".repeat(120));
    files::make_private_folder(&folder).unwrap();
    restore(&program("etcdutl"), &snapshot, &folder.join("data"), &[]).await.unwrap();
    let scratch = Scratch::start(&program("etcd"), &folder).await.unwrap();
    let etcd = scratch.client();
    assert_eq!(etcd.count("/a/").await.unwrap(), 3);
    assert!(etcd.get("/b").await.unwrap() == Some(value));
    assert!(etcd.get("/c").await.unwrap().is_none());
    let first_page = etcd.page("/a/", None, 1).await.unwrap();
    assert!(first_page.more);
    let last_page = etcd.page("/a/", Some(&first_page.entries[0].key), 8).await.unwrap();
    assert!(!last_page.more);
    let keys: Vec<&[u8]> = last_page.entries.iter().map(|entry| entry.key.as_slice()).collect();
    assert_eq!(keys, [b"/a/1/below".as_slice(), b"/a/2"]);
    // A salvage takes its snapshot from a scratch member.
    etcd.save_snapshot(&folder.join("salvaged.db")).await.unwrap();
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn real_etcd_says_why_it_cannot_be_used() {
    let testbed = Testbed::new();
    let mut member = testbed.member("first");
    testbed.start(&mut member, &["--enable-grpc-gateway=false"]);
    eventually(async || {
        let error = member.client.status().await.unwrap_err().to_string();
        ensure!(error.contains("gateway is off"), "{error}");
        Ok(())
    })
    .await;

    let folder = testbed.folder.path().join("damaged");
    files::write(&folder.join("data/member/snap/db"), [1; 32768], files::PRIVATE).unwrap();
    let error = Scratch::start(&program("etcd"), &folder).await.err().unwrap().to_string();
    assert!(error.starts_with("etcd does not start on this data") && error.contains("invalid database"), "{error}");
}
