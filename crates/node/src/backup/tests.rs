//! Tests the copying of backups between real agents, each with its own folder and loopback address.

use std::net::Ipv4Addr;

use kubestead_pki::Secrets;
use kubestead_protocol::Enrolment;
use kubestead_spec::roster::{Member, Roster};
use kubestead_spec::{Cidr, Name};
use tokio::net::TcpListener;

use super::*;

const NAMES: [&str; 4] = ["cp", "w-1", "w-2", "w-3"];

struct Nodes {
    agents: Vec<Arc<Agent>>,
    secrets: Secrets,
    _folder: tempfile::TempDir,
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn address(index: usize) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 7, 1 + index as u8)
}

fn backup(hour: u8, reason: &str, size: usize) -> BackupFile {
    BackupFile::parse(&format!("20200102T{hour:02}0000Z-{reason}.tar.gz.age"), size as u64).unwrap()
}

impl Nodes {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let secrets = Secrets::generate(&name("demo"), Timestamp::now()).unwrap();
        let mut agents = Vec::new();
        let mut port = 0;
        for (index, node) in NAMES.into_iter().enumerate() {
            let listener = TcpListener::bind((address(index), port)).await.unwrap();
            port = listener.local_addr().unwrap().port();
            let agent = Agent::open(Root(folder.path().join(node)), port).unwrap();
            let signers = secrets.trusted_signers().unwrap();
            let enrolment = Enrolment { cluster: secrets.cluster_id, name: name(node), signers };
            agent.change(|state| state.enrol(enrolment)).unwrap();
            tokio::spawn(crate::listen_tls(agent.clone(), listener));
            agents.push(agent);
        }
        let nodes = Self { agents, secrets, _folder: folder };
        nodes.put_roster(1, &[0, 1, 2, 3]);
        nodes
    }

    fn put_roster(&self, serial: u64, indices: &[usize]) {
        let range = Cidr::around([10, 244, 0, 0], 16);
        let member = |index: usize| {
            Member::new((index > 0).then(|| name("w")), address(index), range, self.agents[index].identity().public())
        };
        let members = indices.iter().map(|index| (name(NAMES[*index]), member(*index))).collect();
        let roster = Roster::new(serial, range, range, members);
        for index in indices {
            self.agents[*index].change(|state| state.put_roster(self.secrets.sign(&roster).unwrap())).unwrap();
        }
    }

    /// Puts a backup on the control-plane node, and has that node send its copies.
    async fn take(&self, file: &BackupFile) -> Vec<u8> {
        let content: Vec<u8> = (0..file.size).map(|offset| (offset % 251) as u8).collect();
        files::write(&path_of(&self.agents[0].root, &file.name()).unwrap(), &content, files::PRIVATE).unwrap();
        spread(&self.agents[0]).await.unwrap();
        content
    }

    /// Returns the reasons of the backups on each worker.
    fn copies(&self) -> Vec<String> {
        let reasons = |agent: &Arc<Agent>| list(&agent.root).unwrap().into_iter().map(|file| file.reason).collect();
        self.agents[1..].iter().map(reasons).collect()
    }
}

#[tokio::test]
async fn two_workers_hold_the_newest_backup_as_workers_come_and_go() {
    let nodes = Nodes::start().await;
    let first = backup(1, "first", MAX_PIECE + 5);
    let content = nodes.take(&first).await;
    assert_eq!(nodes.copies(), ["first", "first", ""]);
    assert!(fs::read(path_of(&nodes.agents[2].root, &first.name()).unwrap()).unwrap() == content);

    nodes.take(&backup(2, "second", 9)).await;
    nodes.take(&backup(3, "salvaged-7", 9)).await;
    nodes.take(&backup(4, "before-restore", 9)).await;
    assert_eq!(nodes.copies(), ["second", "second", ""]);

    nodes.put_roster(2, &[0, 2, 3]);
    spread(&nodes.agents[0]).await.unwrap();
    assert_eq!(nodes.copies(), ["second", "second", "second"]);
    nodes.put_roster(3, &[0, 1, 2, 3]);
    nodes.take(&backup(5, "third", 9)).await;
    assert_eq!(nodes.copies(), ["third", "third", ""]);
}

#[tokio::test]
async fn a_copy_takes_the_place_of_an_older_one_only_once_it_is_whole() {
    let nodes = Nodes::start().await;
    let control_plane_node = &nodes.agents[0];
    let worker = &nodes.agents[1];
    let old = backup(1, "old", 2);
    let new = backup(2, "new", 4);
    copies::receive(worker, &old, 1, 0, b"ab").unwrap();
    copies::receive(worker, &new, 2, 0, b"ab").unwrap();
    assert!(copies::receive(worker, &new, 3, 2, b"cd").unwrap_err().to_string().contains("is missing"));
    assert!(copies::receive(worker, &new, 2, 2, b"cde").unwrap_err().to_string().contains("beyond"));
    assert_eq!(nodes.copies()[0], "old");
    for _ in 0..2 {
        copies::receive(worker, &new, 2, 2, b"cd").unwrap();
    }
    copies::receive(worker, &old, 4, 0, b"ab").unwrap();
    assert_eq!(nodes.copies()[0], "new");

    let escaping = BackupFile { reason: "../x".into(), ..old.clone() };
    assert!(copies::receive(worker, &escaping, 5, 0, b"ab").is_err());
    copies::receive(control_plane_node, &old, 1, 0, b"ab").unwrap();
    copies::receive(control_plane_node, &new, 2, 0, b"abcd").unwrap();
    assert!(copies::discard(control_plane_node, &old).is_err());
    assert_eq!(list(&control_plane_node.root).unwrap(), [old, new]);
}
