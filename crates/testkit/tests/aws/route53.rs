//! A zone that others write to as well.

use std::collections::BTreeSet;

use kubestead_cloud::Zone;
use kubestead_cloud::aws::Route53;
use kubestead_spec::cloud_state::{Record, RecordValue};
use kubestead_testkit::aws::{Call, Faults, Moto, REGION};

use crate::account::{assert_fails, changes, wait};

const THEIRS: &str = r#""verify=a&amp;b" "\042c\042""#;

fn set(records: &[(&str, &RecordValue)]) -> BTreeSet<Record> {
    records.iter().map(|(name, value)| Record { name: name.to_string(), value: (*value).clone() }).collect()
}

fn write(moto: &Moto, zone: &str, name: &str, kind: &str, more: &str, value: &str) {
    let values = format!("<ResourceRecords><ResourceRecord><Value>{value}</Value></ResourceRecord></ResourceRecords>");
    let set = format!(
        "<ResourceRecordSet><Name>{name}example.com.</Name><Type>{kind}</Type>{more}<TTL>77</TTL>{values}</ResourceRecordSet>"
    );
    let batch = format!("<ChangeBatch><Changes><Change><Action>CREATE</Action>{set}</Change></Changes></ChangeBatch>");
    moto.route53(&format!("{zone}/rrset/"), "ChangeResourceRecordSets", &batch);
}

pub fn only_our_values_change(moto: &Moto) {
    let open = |name| Route53::new(name, &moto.environment()).unwrap();
    let [path, ..] =
        ["example.com", "sub.example.com", "twice.example", "twice.example"].map(|name| moto.make_zone(name));
    let private = format!(
        "<Name>example.com</Name><CallerReference>p</CallerReference><HostedZoneConfig><Comment>c</Comment>\
         <PrivateZone>true</PrivateZone></HostedZoneConfig><VPC><VPCId>{}</VPCId><VPCRegion>{REGION}</VPCRegion></VPC>",
        moto.ec2("DescribeVpcs", &[]).get("vpcSet/item/vpcId")
    );
    moto.route53("/hostedzone", "CreateHostedZone", &private);
    assert_fails(open("ample.com").records(), &["no public zone ample.com"]);
    assert_fails(open("twice.example").records(), &["several public zones"]);

    let zone = open("example.com");
    let none = BTreeSet::new();
    write(moto, &path, "", "TXT", "", THEIRS);
    write(moto, &path, "weighted.", "A", "<SetIdentifier>one</SetIdentifier><Weight>1</Weight>", "127.0.0.9");
    let mut theirs = wait(zone.records()).unwrap();
    let other = RecordValue::Other("A".into());
    let text = RecordValue::Txt("verify=a&b\"c\"".into());
    assert!(theirs.is_superset(&set(&[("weighted", &other), ("@", &text)])), "{theirs:?}");

    let [one, two, three] = [1, 2, 3].map(|n| RecordValue::A([127, 0, 0, n].into()));
    let spf = RecordValue::Txt(format!("v=spf1 {}-all", "ip4:127.0.0.1 ".repeat(30)));
    let alias = RecordValue::Alias("lb.elb.invalid".into(), "Z1".into());
    let cname = RecordValue::Cname("lb.elb.invalid".into());
    let first = set(&[("@", &spf), ("*.apps", &one), ("*.apps", &two), ("api", &one), ("www", &cname), ("late", &one)]);
    write(moto, &path, "late.", "A", "", "127.0.0.3");
    theirs.extend(set(&[("late", &three)]));
    wait(zone.edit(&none, &first, 300)).unwrap();
    assert_eq!(wait(zone.records()).unwrap(), &theirs | &first);
    moto.calls();
    wait(zone.edit(&set(&[("gone", &one)]), &first, 300)).unwrap();
    assert_fails(
        zone.edit(&set(&[("late", &one)]), &set(&[("late", &alias)]), 300),
        &["late.example.com has another A"],
    );
    assert_eq!(changes(moto), [""; 0]);
    assert_fails(zone.edit(&none, &set(&[("api", &cname)]), 300), &["InvalidChangeBatch"]);

    let second = set(&[("@", &alias), ("*.apps", &two), ("api", &alias), ("www", &one)]);
    let lose = |call: &Call| !call.is_change();
    moto.set_faults(Faults { pages_of_one: true, after: Some(Box::new(lose)), ..Faults::default() });
    wait(zone.edit(&(&first - &second), &second, 300)).unwrap();
    assert_eq!(wait(zone.records()).unwrap(), &theirs | &second);
    moto.set_faults(Faults::default());
    wait(zone.edit(&second, &none, 300)).unwrap();
    assert_eq!(wait(zone.records()).unwrap(), theirs);
    let sets = moto.route53(&format!("{path}/rrset"), "", "");
    let kept =
        sets.all("ResourceRecordSets/ResourceRecordSet").into_iter().find(|set| set.get("Type") == "TXT").unwrap();
    assert_eq!(
        (kept.get("TTL"), kept.get("ResourceRecords/ResourceRecord/Value")),
        ("77", &*THEIRS.replace("&amp;", "&"))
    );
}
