//! The secrets from one revision to the next.

use std::time::Duration;

use jiff::Timestamp;
use kubestead_pki::{Certificate, Key, KeyKind, Phase, Profile, Secrets};
use kubestead_spec::node::Authority;
use serde_json::json;

fn secrets() -> Secrets {
    Secrets::generate(&"demo".parse().unwrap(), Timestamp::now()).unwrap()
}

fn begun(secrets: &Secrets, kinds: &[KeyKind]) -> Secrets {
    secrets.begun(&kinds.iter().copied().collect(), &secrets.draw_new_keys(None, Timestamp::now()).unwrap())
}

#[test]
fn a_rotation_trusts_both_then_switches_then_retires() {
    let old = secrets();
    let trust = begun(&old, &KeyKind::ALL);
    let switch = trust.advanced();
    let new = trust.advanced().advanced();
    for kind in KeyKind::ALL {
        assert_eq!(
            [&old, &trust, &switch, &new].map(|secrets| secrets.phase(kind)),
            [None, Some(Phase::Trust), Some(Phase::Switch), None]
        );
    }
    for authority in Authority::ALL {
        let was = old.trust(authority);
        let is = new.trust(authority);
        assert!(was != is && trust.trust(authority) == was.clone() + &is && switch.trust(authority) == is + &was);
    }
    let text = new.to_value().to_string();
    let keys = old.service_account_keys.iter().chain(&old.signing_keys).chain([&old.encryption_keys[0].secret]);
    assert!(keys.into_iter().all(|key| !text.contains(&json!(key).to_string())));
    assert_eq!(Secrets::from_value(switch.to_value()).unwrap(), switch);

    let bridge = Certificate::parse(&new.pairs(Authority::Kubernetes)[0].bridge).unwrap();
    let [was, is] = [&old, &new].map(|secrets| secrets.signer(Authority::Kubernetes).unwrap().certificate);
    assert!(bridge.is_signed_by(&was) && bridge.key == is.key && bridge.is_authority);
}

#[test]
fn only_later_revisions_know_earlier_ones() {
    let first = secrets();
    let ours = begun(&first, &[KeyKind::Encryption]);
    let theirs = begun(&first, &[KeyKind::Encryption]);
    let last = ours.advanced().advanced().with_new_admins().touched();
    assert!(last.knows(&first.revision()) && last.knows(&ours.revision()) && last.admin_group() != first.admin_group());
    assert!(!first.knows(&last.revision()) && !theirs.touched().touched().knows(&ours.revision()));
    assert_eq!(last.authorities, first.authorities);

    let mut edited = last.clone();
    edited.encryption_keys = secrets().encryption_keys;
    assert!(!edited.knows(&last.revision()) && !edited.touched().knows(&last.revision()));
}

#[test]
fn a_backup_from_before_a_rotation_lends_only_its_encryption_key() {
    let then = secrets();
    let now = begun(&then, &KeyKind::ALL).advanced().advanced();
    let both = now.for_data_of(&then);
    assert_eq!(
        (&both.authorities, &both.signing_keys, &both.service_account_keys),
        (&now.authorities, &now.signing_keys, &now.service_account_keys)
    );
    assert_eq!(both.encryption_keys, [now.encryption_keys.clone(), then.encryption_keys.clone()].concat());
    assert_eq!(
        (both.rotating(), both.advanced().encryption_keys),
        ([KeyKind::Encryption].into(), now.encryption_keys.clone())
    );
    assert!(both.for_data_of(&then) == both && then.for_data_of(&now) == now && now.for_data_of(&now) == now);
}

#[test]
fn a_user_has_each_of_several_groups() {
    let signer = secrets().signer(Authority::Kubernetes).unwrap();
    let profile = Profile::client("ada", Some("dev,ops,été"));
    let pem =
        signer.sign(&profile, &Key::generate().unwrap().public(), Timestamp::now(), Duration::from_secs(60)).unwrap();
    let certificate = Certificate::parse(&pem).unwrap();
    assert!(certificate.profile == profile && certificate.is_signed_by(&signer.certificate));
}
