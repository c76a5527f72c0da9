//! Signing, checking and signed documents. openssl is the independent judge.

use std::process::Command;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kubestead_pki::{Certificate, Key, Profile, Secrets, Signer, Unfit};
use kubestead_spec::node::{Authority, Leaf};
use kubestead_spec::roster::{Founding, Roster};
use kubestead_spec::{ClusterId, Secret};

const DAY: Duration = Duration::from_secs(86_400);

fn secrets() -> Secrets {
    Secrets::generate(&"demo".parse().unwrap(), Timestamp::now()).unwrap()
}

fn profile(leaf: Leaf) -> Profile {
    Profile::of(leaf, &"n1".parse().unwrap(), [192, 0, 2, 7].into(), &["10.96.0.1".into(), "kubernetes".into()])
}

fn shell(folder: &tempfile::TempDir, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_leaf_reads_back_as_its_profile_and_none_is_a_master() {
    let secrets = secrets();
    let key = Key::generate().unwrap().public();
    let now = Timestamp::now();
    for leaf in Leaf::CONTROL_PLANE.into_iter().chain(Leaf::EVERY_NODE) {
        let signer = secrets.signer(leaf.authority()).unwrap();
        let certificate = Certificate::parse(&signer.sign(&profile(leaf), &key, now, DAY).unwrap()).unwrap();
        assert_eq!(certificate.check(&profile(leaf), &key, &signer.certificate, now), Ok(()), "{leaf:?}");
        assert_ne!(certificate.profile.group.as_deref(), Some("system:masters"));
    }
}

#[test]
fn each_fault_of_a_leaf_is_found() {
    let secrets = secrets();
    let key = Key::generate().unwrap().public();
    let now = Timestamp::now();
    let signer = secrets.signer(Authority::Kubernetes).unwrap();
    let wanted = profile(Leaf::KubeletServer);
    let leaf = Certificate::parse(&signer.sign(&wanted, &key, now, 3 * DAY).unwrap()).unwrap();
    let at = |minutes| leaf.check(&wanted, &key, &signer.certificate, now + SignedDuration::from_mins(minutes));
    assert_eq!(
        [at(-6), at(-4), at(2591), at(2881), at(4321)],
        [Err(Unfit::NotYetValid), Ok(()), Ok(()), Err(Unfit::Due), Err(Unfit::Expired)]
    );
    let other_key = Key::generate().unwrap().public();
    assert_eq!(leaf.check(&wanted, &other_key, &signer.certificate, now), Err(Unfit::OtherKey));
    assert_eq!(leaf.check(&profile(Leaf::KubeletClient), &key, &signer.certificate, now), Err(Unfit::OtherProfile));
    let namesake = self::secrets().signer(Authority::Kubernetes).unwrap();
    assert_eq!(leaf.check(&wanted, &key, &namesake.certificate, now), Err(Unfit::OtherSigner));
}

#[test]
fn authorities_that_openssl_made_sign_leaves_that_it_accepts() {
    let keys = [
        "openssl genrsa -traditional 2048",
        "openssl genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:3072",
        "openssl ecparam -genkey -name prime256v1",
        "openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384",
    ];
    for make_key in keys {
        let folder = tempfile::tempdir().unwrap();
        let key = shell(&folder, &format!("{make_key} | tee ca.key"));
        let cert = shell(&folder, "openssl req -x509 -key ca.key -subj '/C=DE/O=Example/CN=own' -days 1 | tee ca.crt");
        let signer = Signer::new(&cert, &Secret::new(key)).unwrap();
        let leaf =
            signer.sign(&profile(Leaf::ApiServer), &Key::generate().unwrap().public(), Timestamp::now(), 9 * DAY);
        let leaf = leaf.unwrap();
        assert_eq!(Certificate::parse(&leaf).unwrap().not_after, signer.certificate.not_after);
        std::fs::write(folder.path().join("leaf.crt"), leaf).unwrap();
        let verdict = shell(&folder, "openssl verify -CAfile ca.crt -purpose sslserver -verify_ip 10.96.0.1 leaf.crt");
        assert_eq!(verdict.trim(), "leaf.crt: OK");
    }
}

#[test]
fn a_signed_document_opens_only_for_its_cluster_key_and_kind() {
    let ours = secrets();
    let theirs = secrets();
    let id = ours.cluster_id;
    let trusted = ours.trusted_signers().unwrap();
    let founding = Founding { token: "t".into(), members: Default::default(), existing: false };
    let signed = ours.sign(&founding).unwrap();
    assert_eq!(signed.open::<Founding>(id, &trusted).unwrap(), founding);
    assert!(signed.open::<Roster>(id, &trusted).unwrap_err().to_string().contains("not signed"));
    assert!(signed.open::<Founding>(ClusterId([0; 16]), &trusted).unwrap_err().to_string().contains("another cluster"));
    assert!(signed.open::<Founding>(id, &theirs.trusted_signers().unwrap()).is_err());
    let edited = serde_json::to_string(&signed).unwrap().replace(r#"\"t\""#, r#"\"u\""#);
    assert!(serde_json::from_str::<kubestead_pki::Signed>(&edited).unwrap().open::<Founding>(id, &trusted).is_err());
}

#[test]
fn secrets_do_not_print_and_wrong_ones_are_named() {
    let secrets = secrets();
    assert!(!format!("{secrets:?}").contains("PRIVATE KEY"));
    assert_eq!(Secrets::from_value(secrets.to_value()).unwrap(), secrets);
    let refused = |pointer: &str, value: serde_json::Value| {
        let mut edited = secrets.to_value();
        *edited.pointer_mut(pointer).unwrap() = value;
        Secrets::from_value(edited).unwrap_err().to_string()
    };
    let stranger = Key::generate().unwrap().pem().expose().to_owned();
    assert!(refused("/authorities/etcd/0/key", stranger.clone().into()).contains("etcd-ca does not belong to its key"));
    assert!(!refused("/signingKeys", stranger.into()).contains("PRIVATE KEY"));
    assert!(refused("/format", 2.into()).contains("has format 2"));
    assert!(refused("/encryptionKeys/0/secret", "c2hvcnQ=".into()).contains("32 bytes"));
}

#[test]
fn jitter_only_brings_a_renewal_forward() {
    let key = Key::generate().unwrap().public();
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap();
    let signer = secrets().signer(Authority::Kubernetes).unwrap();
    for (minutes, latest) in [(10, 4), (18, 12), (43_200, 28_800)] {
        let sign = |_| signer.sign(&profile(Leaf::KubeProxy), &key, now, Duration::from_secs(minutes * 60)).unwrap();
        let leaves: Vec<_> = (0..50).map(sign).map(|pem| Certificate::parse(&pem).unwrap()).collect();
        let due: std::collections::BTreeSet<i64> =
            leaves.iter().map(|leaf| leaf.due_at().duration_since(now).as_secs()).collect();
        assert!(due.len() > 5 && due.iter().all(|due| (latest * 54..=latest * 60).contains(due)), "{due:?}");
        assert!(leaves.iter().all(|leaf| !leaf.ends_before_reload(leaf.due_at() + SignedDuration::from_secs(30))));
    }
}

#[test]
fn a_kubelet_has_its_whole_window_before_the_agent_steps_in() {
    let key = Key::generate().unwrap().public();
    let now = Timestamp::now();
    let pem = secrets().signer(Authority::Kubernetes).unwrap().sign(
        &profile(Leaf::KubeletClient),
        &key,
        now,
        Duration::from_secs(600),
    );
    let leaf = Certificate::parse(&pem.unwrap()).unwrap();
    let before_end = |seconds| leaf.not_after - SignedDuration::from_secs(seconds);
    assert_eq!([90, 46, 44].map(|seconds| leaf.is_overdue(before_end(seconds))), [false, false, true]);
    assert_eq!([600, 60].map(|seconds| leaf.outlasts(Duration::from_secs(seconds), now)), [false, true]);
}

#[test]
fn a_request_that_says_more_than_we_read_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let request = |options: &str| shell(&folder, &format!("openssl req -new -nodes -keyout key -newkey {options}"));
    let parse = |pem: &str| kubestead_pki::SigningRequest::parse(pem.as_bytes()).map_err(|error| error.to_string());
    let good = request("rsa:2048 -subj /O=a/O=b/CN=c -addext subjectAltName=DNS:d,IP:192.0.2.7");
    let read = parse(&good).unwrap();
    assert_eq!(
        (read.user.as_str(), read.groups, read.names, read.addresses),
        ("c", vec!["a".into(), "b".into()], vec!["d".into()], vec![[192, 0, 2, 7].into()])
    );

    for more in [
        "/O=a/CN=c/CN=d",
        "/O=a",
        "/O=a/OU=b/CN=c",
        "/CN=c -addext basicConstraints=CA:TRUE",
        "/CN=c -addext subjectAltName=URI:spiffe://a/b",
        "/CN=c -addext subjectAltName=email:a@example.com",
        "/CN=c -addext subjectAltName=IP:::1",
    ] {
        assert!(parse(&request(&format!("ec -pkeyopt ec_paramgen_curve:P-256 -subj {more}"))).is_err(), "{more}");
    }
    assert!(parse(&good.repeat(2)).is_err() && parse("").is_err());
    let mut der = pem::parse(&good).unwrap().into_contents();
    *der.last_mut().unwrap() ^= 1;
    assert!(
        parse(&pem::encode(&pem::Pem::new("CERTIFICATE REQUEST", der)))
            .unwrap_err()
            .contains("not signed by its own key")
    );
}
