//! Kills, lost answers, throttling, short pages and late listings.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use kubestead_cloud::Cloud;
use kubestead_spec::cloud_state;
use kubestead_testkit::aws::{Call, Faults, Moto};
use serde_json::json;
use tokio::sync::Notify;

use crate::account::{File, Outcome, assert_fails, changes, name, wait};

/// Returns a cluster file that needs one resource of each kind.
fn small(moto: &Moto) -> File<'_> {
    let spec = json!({"pools": [{"name": "w", "volume": {"size": 1}}], "loadBalancer": {"ports": []}});
    File::new(moto, spec).with(json!({"provider": {"aws": {"zones": ["eu-west-1a"]}}}))
}

/// Asserts that there is one resource of each kind, counting those that AWS itself adds to a VPC and an instance.
#[track_caller]
fn assert_one_of_each(file: &File, before: &[String]) {
    let now = file.moto.everything();
    let mut counts = BTreeMap::new();
    assert!(before.iter().all(|id| now.contains(id)));
    for id in now.iter().filter(|id| !before.contains(id)) {
        *counts.entry(id.split(['-', '/']).next().unwrap()).or_insert(0) += 1;
    }
    let wanted = [
        ("i", 2),
        ("igw", 1),
        ("loadbalancer", 1),
        ("rtb", 2),
        ("sg", 3),
        ("subnet", 1),
        ("targetgroup", 1),
        ("vol", 3),
        ("vpc", 1),
    ];
    assert_eq!(counts, wanted.into());
    assert!(file.converged().volumes.values().all(|volume| volume.server.is_some()));
}

/// Returns whether the work was cancelled after a change that `is_fatal` picked, and before that change's answer.
fn is_killed(
    moto: &Moto,
    mut is_fatal: impl FnMut(&Call) -> bool + Send + 'static,
    work: impl Future<Output = Outcome>,
) -> bool {
    let signal = Arc::new(Notify::new());
    let own = signal.clone();
    let after = move |call: &Call| (call.is_change() && is_fatal(call)).then(|| own.notify_one()).is_none();
    moto.set_faults(Faults { after: Some(Box::new(after)), ..Faults::default() });
    let was_killed = wait(async {
        tokio::select! {
            biased;
            () = signal.notified() => true,
            outcome = work => outcome.map(|()| false).unwrap(),
        }
    });
    moto.set_faults(Faults::default());
    was_killed
}

/// Returns a predicate that is true only the first time that it sees each call.
fn first_time() -> impl FnMut(&Call) -> bool + Clone + Send + 'static {
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    move |call| seen.lock().unwrap().insert(call.fields.clone())
}

pub fn a_kill_after_every_change(moto: &Moto) {
    let file = small(moto);
    let before = moto.everything();
    let is_new = first_time();
    let kills = (0..40).take_while(|_| is_killed(moto, is_new.clone(), file.apply())).count();
    assert!((18..40).contains(&kills), "{kills}");
    assert_one_of_each(&file, &before);
    let kills = (0..40).take_while(|_| is_killed(moto, is_new.clone(), file.destroy())).count();
    assert!((12..40).contains(&kills), "{kills}");
    assert_eq!(moto.everything(), before);
}

/// And after a kill, the user may as well give up.
pub fn one_kill_in_each_run(moto: &Moto) {
    let before = moto.everything();
    for n in 1.. {
        let file = small(moto);
        let mut seen = 0;
        let nth = move |_: &Call| {
            seen += 1;
            seen == n
        };
        let was_killed = is_killed(moto, nth, file.apply());
        wait(file.destroy()).unwrap();
        assert_eq!(moto.everything(), before, "{n}");
        is_killed(moto, nth, file.apply());
        wait(file.apply()).unwrap();
        assert_one_of_each(&file, &before);
        is_killed(moto, nth, file.destroy());
        wait(file.destroy()).unwrap();
        assert_eq!(moto.everything(), before, "{n}");
        if !was_killed {
            return assert!(n > 18);
        }
    }
}

/// Returns faults that throttle now and then, and lose the first answer to each call that `is_lost` picks.
fn unreliable(is_lost: fn(&Call) -> bool) -> Faults {
    let mut is_new = first_time();
    let mut count = 0;
    let throttle = move |_: &Call| {
        count += 1;
        (count % 50 == 0).then(|| (503, "RequestLimitExceeded", "Slow down.".into()))
    };
    let lose = move |call: &Call| !(is_lost(call) && is_new(call));
    Faults { before: Some(Box::new(throttle)), after: Some(Box::new(lose)), ..Faults::default() }
}

pub fn all_at_once(moto: &Moto) {
    let file = small(moto);
    let before = moto.everything();
    moto.set_faults(Faults { pages_of_one: true, ..unreliable(|_| true) });
    wait(file.apply()).unwrap();
    assert_one_of_each(&file, &before);
    wait(file.destroy()).unwrap();
    assert_eq!(moto.everything(), before);
    moto.set_faults(Faults::default());
}

pub fn lost_answers_throttling_and_short_pages(moto: &Moto) {
    let file = small(moto);
    let before = moto.everything();
    moto.set_faults(unreliable(|call| call.action.starts_with("Create") || call.action.ends_with("Instances")));
    wait(file.apply()).unwrap();
    moto.set_faults(Faults { pages_of_one: true, ..Faults::default() });
    assert_one_of_each(&file, &before);
    wait(file.destroy()).unwrap();
    assert_eq!(moto.everything(), before);

    let quota = |call: &Call| (call.action == "CreateVpc").then(|| (400, "VpcLimitExceeded", "Too many.".into()));
    moto.set_faults(Faults { before: Some(Box::new(quota)), ..Faults::default() });
    assert_fails(file.apply(), &["CreateVpc", "Service Quotas"]);
    let denied = |call: &Call| (call.action == "DescribeVolumes").then(|| (403, "UnauthorizedOperation", "No.".into()));
    moto.set_faults(Faults { before: Some(Box::new(denied)), ..Faults::default() });
    assert_fails(file.cloud().observe(None), &["does not allow DescribeVolumes"]);
    moto.set_faults(Faults::default());
}

pub fn late_listings(moto: &Moto) {
    let file = small(moto);
    let before = moto.everything();
    moto.set_faults(Faults { lag: 2, ..Faults::default() });
    wait(file.cloud().prepare(file.id)).unwrap();

    // The second run sees no instance, has other user data, and gets the first run's instance.
    let cloud = file.cloud();
    let first = file.order("c-cp-1");
    let signal = Arc::new(Notify::new());
    let own = signal.clone();
    let after = move |call: &Call| (call.action == "RunInstances").then(|| own.notify_one()).is_none();
    moto.set_faults(Faults { lag: 4, after: Some(Box::new(after)), ..Faults::default() });
    wait(async {
        tokio::select! {
            () = signal.notified() => {},
            made = cloud.create(file.id, &first) => panic!("{made:?}"),
        }
    });
    moto.set_faults(Faults { lag: 2, ..Faults::default() });
    moto.calls();
    let server = wait(file.cloud().create(file.id, &file.order("c-cp-1"))).unwrap();
    assert_eq!(changes(moto), ["RunInstances"]);
    assert!(first.labels.iter().all(|(key, value)| server.labels[key] == *value));

    wait(file.apply()).unwrap();
    assert_one_of_each(&file, &before);
    moto.set_faults(Faults::default());
    wait(file.destroy()).unwrap();
    assert_eq!(moto.everything(), before);
}

pub fn a_second_vpc_does_no_harm(moto: &Moto) {
    let file = small(moto).with(json!({"loadBalancer": null}));
    let before = moto.everything();
    let make = |action, fields: &[(&str, &str)], id| {
        let id = moto.ec2(action, fields).search(id).unwrap().to_owned();
        for (key, value) in cloud_state::stamp(file.id, &name("c")) {
            moto.ec2("CreateTags", &[("ResourceId.1", &id), ("Tag.1.Key", &key), ("Tag.1.Value", &value)]);
        }
        id
    };
    let [spare, other] = [(); 2].map(|()| make("CreateVpc", &[("CidrBlock", "10.0.0.0/16")], "vpcId"));
    let gateway = make("CreateInternetGateway", &[], "internetGatewayId");
    moto.ec2("AttachInternetGateway", &[("InternetGatewayId", &gateway), ("VpcId", &spare.max(other))]);
    wait(file.cloud().prepare(file.id)).unwrap();
    file.converged();
    wait(file.destroy()).unwrap();
    assert_eq!(moto.everything(), before);
}

pub fn a_request_that_never_arrived(moto: &Moto) {
    let file = small(moto);
    let before = moto.everything();
    let mut is_new = first_time();
    let fail =
        move |call: &Call| (call.action == "CreateVpc" && is_new(call)).then(|| (500, "InternalError", "Oops.".into()));
    moto.set_faults(Faults { before: Some(Box::new(fail)), ..Faults::default() });
    wait(file.apply()).unwrap();
    assert_one_of_each(&file, &before);
}
