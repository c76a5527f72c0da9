//! The parsers that we wrote, given the fixtures with seeded damage. None may panic, and what each lets through must be sound.
//!
//! `FUZZ_CASES` and `FUZZ_SEED` ask for more than CI has time for.

use std::cell::Cell;
use std::fs;
use std::io::{Read, Write};
use std::time::Duration;

use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use kubestead_backup::Contents;
use kubestead_node::{Agent, Caller, Root, session};
use kubestead_pki::{Secrets, sops};
use kubestead_protocol::{Channel, Error, Request, Response};
use kubestead_sim::world::World;
use kubestead_spec::lock::Lock;
use kubestead_spec::{cluster, yaml};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Fixture, fixtures};

/// The pieces of text that the fuzzer inserts, separated by `|`.
const PIECES: &str = "|\n|\r\n| |\t|\0|\"|'|[|]|{|}|:|: |=|#|,|-|- |.|/|\\|&a |*a|<<: |!!binary |---\n|? |>\n|%|~|null|true|é|\u{85}|\u{feff}|\u{1f600}|\
    0|-1|1.5|1e999|255|65536|4294967295|4294967296|18446744073709551615|99999999999999999999|0s|99999999999d|0%|999%|\
    0.0.0.0/0|255.255.255.255/32|::/0|../|[1:4]|{{|ENC[|[]|{}|\"\"";

#[derive(Debug, Clone)]
enum Edit {
    /// This many bytes are replaced by a piece.
    Splice(Index, usize, &'static str),
    Byte(Index, u8),
    /// A word is replaced by a piece, or by another of the file's words. The syntax often stays valid.
    Word(Index, Result<&'static str, Index>),
    DropLine(Index),
    CopyLine(Index, Index),
    Cut(Index),
}

fn edit() -> impl Strategy<Value = Edit> {
    let at = any::<Index>;
    let piece = || select(PIECES.split('|').collect::<Vec<_>>());
    prop_oneof![
        3 => (at(), 0..4_usize, piece()).prop_map(|(at, length, piece)| Edit::Splice(at, length, piece)),
        1 => (at(), any::<u8>()).prop_map(|(at, byte)| Edit::Byte(at, byte)),
        6 => (at(), prop::result::maybe_ok(piece(), at())).prop_map(|(at, new)| Edit::Word(at, new)),
        2 => at().prop_map(Edit::DropLine),
        1 => (at(), at()).prop_map(|(from, to)| Edit::CopyLine(from, to)),
        1 => at().prop_map(Edit::Cut),
    ]
}

/// Returns the longest range around `at` whose bytes all satisfy `belongs`.
fn run_at(bytes: &[u8], at: Index, belongs: fn(&u8) -> bool) -> std::ops::Range<usize> {
    let at = at.index(bytes.len() + 1);
    at - bytes[..at].iter().rev().take_while(|byte| belongs(byte)).count()
        ..at + bytes[at..].iter().take_while(|byte| belongs(byte)).count()
}

fn damage(mut bytes: Vec<u8>, edits: &[Edit]) -> Vec<u8> {
    for edit in edits {
        let span =
            |at: Index, length: usize| at.index(bytes.len() + 1)..(at.index(bytes.len() + 1) + length).min(bytes.len());
        let word = |at| run_at(&bytes, at, |byte| byte.is_ascii_alphanumeric() || b"./-_%".contains(byte));
        let line = |at| run_at(&bytes, at, |byte| *byte != b'\n');
        let (old, new) = match *edit {
            Edit::Splice(at, length, piece) => (span(at, length), piece.into()),
            Edit::Byte(at, byte) => (span(at, 1), vec![byte]),
            Edit::Word(at, new) => (word(at), new.map_or_else(|other| bytes[word(other)].into(), Into::into)),
            Edit::DropLine(at) => (line(at), Vec::new()),
            Edit::CopyLine(from, to) => (line(to).end..line(to).end, [b"\n", &bytes[line(from)]].concat()),
            Edit::Cut(at) => (span(at, bytes.len()), Vec::new()),
        };
        bytes.splice(old, new);
    }
    bytes
}

/// Calls `parse` with a sample's number and its damaged bytes. `parse` returns whether it accepted them, and it must
/// accept some inputs and refuse others.
fn fuzz(cases: u32, samples: &[Vec<u8>], parse: impl Fn(usize, &[u8]) -> bool) {
    let number = |name: &str| std::env::var(name).ok().map(|text| text.parse::<u32>().unwrap());
    let cases = number("FUZZ_CASES").unwrap_or(cases);
    let rng_seed = RngSeed::Fixed(number("FUZZ_SEED").unwrap_or(1).into());
    let mut runner = TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() });
    let taken = Cell::new(0);
    let outcome = runner.run(&(0..samples.len(), prop::collection::vec(edit(), 1..4)), |(sample, edits)| {
        taken.update(|taken| taken + u32::from(parse(sample, &damage(samples[sample].clone(), &edits))));
        Ok(())
    });
    if let Err(proptest::test_runner::TestError::Fail(why, (sample, edits))) = &outcome {
        panic!("{why}\n{edits:?}\n{:.8000}", String::from_utf8_lossy(&damage(samples[*sample].clone(), edits)));
    }
    assert!(outcome.is_ok() && (1..cases).contains(&taken.get()), "{} of {cases} were taken", taken.get());
}

fn newest() -> Fixture {
    fixtures().pop().unwrap()
}

#[test]
fn a_cluster_file_is_refused_with_a_place_or_can_be_written_again_and_planned() {
    let fixture = newest();
    let names = [fixture.cluster_files(), vec!["cluster.yaml".into()]].concat();
    fuzz(1500, &names.iter().map(|name| fixture.read(name)).collect::<Vec<_>>(), |_, bytes| {
        match cluster::load("", bytes) {
            Ok(loaded) => {
                assert_eq!(
                    cluster::load("", yaml::to_string(&loaded.cluster).as_bytes()).unwrap().cluster,
                    loaded.cluster
                );
                let mut world = World::new("");
                world.desired.cluster = loaded.cluster;
                drop(world.plan());
                true
            }
            Err(problems) => {
                assert!(
                    !problems.list.is_empty() && problems.list.iter().all(|problem| !problem.cure.is_empty()),
                    "{problems}"
                );
                let places: Vec<_> = problems.list.iter().map(|problem| problems.position(problem)).collect();
                assert!(!places.is_empty() && problems.diagnostics().count() == places.len());
                false
            }
        }
    });
}

#[test]
fn a_lock_is_refused_or_can_be_written_again() {
    fuzz(300, &[newest().read("cluster.lock")], |_, bytes| {
        Lock::parse("", bytes).map(|lock| assert_eq!(Lock::parse("", lock.to_yaml().as_bytes()).unwrap(), lock)).is_ok()
    });
}

#[test]
fn a_sops_file_gives_the_very_secrets_or_none() {
    let fixture = newest();
    let keyring = newest().keyring();
    let secrets = newest().secrets();
    fuzz(400, &[fixture.read("secrets.sops.yaml")], |_, bytes| {
        let Ok(Ok(root)) = yaml::decode(bytes).map(|text| yaml::parse(&text)) else { return false };
        let opened = sops::decrypt(&root, &keyring).map_err(|error| error.to_string());
        match opened.and_then(|value| Secrets::from_value(value).map_err(|error| error.to_string())) {
            Ok(opened) => assert_eq!(opened, secrets),
            Err(error) => return error.contains("PRIVATE KEY").then(|| panic!("{error}")).is_some(),
        }
        true
    });
}

#[test]
fn an_import_is_refused_or_gives_a_file_that_loads() {
    let names = ["shop.tfvars", "ini/hosts.ini", "yaml/hosts.yaml"];
    let samples =
        names.map(|name| fs::read(format!("{}/../import/tests/data/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap());
    let folder = tempfile::tempdir().unwrap();
    fuzz(600, &samples, |sample, bytes| {
        let path = folder.path().join(names[sample].rsplit('/').next().unwrap());
        fs::write(&path, bytes).unwrap();
        kubestead_import::import(&path, &Default::default())
            .map(|made| cluster::load("", made.text.as_bytes()).unwrap())
            .is_ok()
    });
}

/// The cipher would refuse all damage from outside, so it is done within: anyone can encrypt for a public key.
#[test]
fn a_backup_is_refused_or_has_all_its_parts() {
    let fixture = newest();
    let keyring = newest().keyring();
    let mut snapshot = tempfile::tempfile().unwrap();
    let (mut whole, _) =
        Contents::read("", fixture.read("saved.backup").as_slice(), &keyring, std::io::sink()).unwrap();
    whole.secrets = kubestead_spec::Secret::new("{}");
    whole.lock = String::new();
    snapshot.write_all(b"data").and_then(|()| std::io::Seek::rewind(&mut snapshot)).unwrap();
    let mut sealed = Vec::new();
    let mut tar = Vec::new();
    whole.write(&snapshot, &mut sealed).unwrap();
    GzDecoder::new(keyring.open(sealed.as_slice()).unwrap()).read_to_end(&mut tar).unwrap();

    fuzz(300, &[tar, sealed], |sample, bytes| {
        let mut file = bytes.to_vec();
        let mut snapshot = Vec::new();
        if sample == 0 {
            let sealing = sops::encryptor(&whole.manifest.recipients).unwrap().wrap_output(Vec::new()).unwrap();
            let mut packing = GzEncoder::new(sealing, flate2::Compression::fast());
            file = packing.write_all(bytes).and_then(|()| packing.finish()?.finish()).unwrap();
        }
        let Ok((read, measured)) = Contents::read("", file.as_slice(), &keyring, &mut snapshot) else { return false };
        assert!(measured.size == snapshot.len() as u64 && (sample == 0 || (read == whole && snapshot == b"data")));
        true
    });
}

/// A real agent gets the bytes. They are requests that would be harmless even to a real host.
#[test]
fn an_agent_answers_or_hangs_up_and_keeps_its_records() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let root = newest().node();
    let secrets = newest().secrets();
    let agent = Agent::open(Root(root.path().into()), 0).unwrap();
    let roster = agent.roster().unwrap();
    let generation = agent.generation().unwrap();
    let artifact = Root(root.path().into()).store().add(&"tool".parse().unwrap(), &b"content"[..]).unwrap();
    let piece = json!({"name": "tool", "artifact": artifact, "offset": 3});
    let holder =
        json!({"run": 1, "command": "apply", "user": "u", "host": "h", "pid": 1, "since": "2026-01-01T00:00:00Z"});
    let requests = [
        json!({"putRoster": secrets.sign(&*roster).unwrap()}),
        json!({"getArtifact": piece}),
        json!({"putArtifact": piece}),
        json!({"stage": {"tool": artifact}}),
        json!({"lease": holder}),
        json!({"rosterAfter": 0}),
        json!({"sign": {"kubeProxy": kubestead_pki::Key::generate().unwrap().public()}}),
        json!({"backup": {"read": {"name": "20260101T000000Z-manual.tar.gz.age", "offset": 0}}}),
    ];
    let frame = |json: &[u8]| {
        [b"kubestead-agent 1\n".as_slice(), &(json.len() as u32).to_be_bytes(), &2_u32.to_be_bytes(), json, b"ab"]
            .concat()
    };
    let texts =
        requests.map(|request| serde_json::to_vec(&serde_json::from_value::<Request>(request).unwrap()).unwrap());
    let samples = [texts.as_slice(), &[frame(&texts[1])]].concat();

    fuzz(1000, &samples, |sample, bytes| {
        let sent = if sample < texts.len() { frame(bytes) } else { bytes.into() };
        let exchange = async {
            let (mut ours, theirs) = tokio::io::duplex(1 << 20);
            let (reader, mut replay) = tokio::io::duplex(1 << 20);
            let mut answer = Vec::new();
            ours.write_all(&sent).await.and(ours.shutdown().await).unwrap();
            session(agent.clone(), theirs, Caller::Root).await;
            ours.read_to_end(&mut answer)
                .await
                .and(replay.write_all(&answer).await)
                .and(replay.shutdown().await)
                .unwrap();
            match Channel::open(reader).await.unwrap().receive::<Response>().await {
                Ok((Response::Refused(_), _)) | Err(Error::Closed) => false,
                answer => answer.map(|_| true).unwrap(),
            }
        };
        let is_taken =
            runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), exchange).await }).unwrap();
        assert!(agent.roster().unwrap() == roster && agent.generation().unwrap() == generation);
        is_taken
    });
}
