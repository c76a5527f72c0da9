use std::collections::{BTreeMap, BTreeSet};
use std::process::{Command, Stdio};

use kubestead_spec::yaml::{Kind, Node};
use serde_json::{Value, json};

use super::*;

const INI: &str = r#"
early:2200 x=1
[2001:db8::1]:2201
2001:db8::2
[leaf] # a comment
n[08:10]-[a:e:2].example.org:2222 a="two words" b='it"s' c=cut#here d=a\ b e="x\"y\z" f="'5'" g=None
n[:2] list="['a', 'b']" block='{"k": "v", "n": 3}' not_a_list=[a,b] jinja="{{ x }}" empty= equals=a=b
early:2300 order=host filed=host
[top:children]
middle # a comment
leaf
[middle:children]
leaf
[zed]
early
n1
[alpha]
n1
[beta]
n2
[zed:hosts]
n2
[all:vars]
order=all
deep=all
filed=all
[top:vars]
deep=top
spaced = some words # kept
quoted = "text" # cut
number = 5 # cut
[leaf:vars]
deep=leaf
order=leaf
beaten=leaf
[middle:vars]
deep=middle
[alpha:vars]
tie=alpha
[beta:vars]
tie=beta
ansible_group_priority=5
[zed:vars]
tie=zed
"#;

const YAML: &str = "
top:
  vars: &shared {deep: top, order: top, block: {a: 1}}
  children:
    leaf:
      vars: {deep: leaf, block: {b: 2}, beaten: leaf}
      hosts:
        n[1:2]:2222:
        early: {<<: *shared, filed: host}
    middle:
      vars: {deep: middle}
      children: {leaf: }
zed:
  hosts: n1
all:
  hosts:
    lone:
    n2: {twice: 1, twice: 2, raw: !unsafe '{{ x }}'}
";

const BESIDE: [(&str, &str); 12] = [
    ("group_vars/all.yml", "beaten: all_file\nfiled: all_file"),
    ("group_vars/all.yaml", "never: second_extension"),
    ("group_vars/ungrouped.json", r#"{"alone": "here"}"#),
    ("group_vars/leaf/a.yml", "part: a\nfirst: a"),
    ("group_vars/leaf/b/c", "part: c"),
    ("group_vars/leaf/.hidden.yml", "never: hidden"),
    ("group_vars/leaf/z.txt", "never: text"),
    ("group_vars/leaf/z~", "never: backup"),
    ("group_vars/leaf.yml", "never: beside_folder"),
    ("group_vars/top", "part: top\nabove: top"),
    ("group_vars/zed.yml", "# nothing"),
    ("host_vars/early/main.yml", "order: host_file"),
];

fn ours(node: &Node) -> Value {
    match &node.kind {
        _ if node.is_null() => Value::Null,
        Kind::Scalar { text, .. } => json!(**text),
        Kind::List(items) => items.iter().map(ours).collect(),
        Kind::Map(entries) => entries.iter().map(|(key, value)| (key.text().unwrap(), ours(value))).collect(),
    }
}

/// We keep numbers as they were typed.
fn theirs(value: &Value) -> Value {
    match value {
        Value::Number(number) => number.to_string().into(),
        Value::Array(items) => items.iter().map(theirs).collect(),
        Value::Object(block) if block.contains_key("__ansible_unsafe") => block["__ansible_unsafe"].clone(),
        Value::Object(block) if block.contains_key("__ansible_vault") => block["__ansible_vault"].clone(),
        Value::Object(block) => block.iter().map(|(key, value)| (key, theirs(value))).collect(),
        other => other.clone(),
    }
}

/// Each host's groups and variables.
type Hosts = BTreeMap<String, (BTreeSet<String>, Value)>;

fn read(path: &Path) -> Hosts {
    let hosts = kubestead_import::ansible::read(path).unwrap().hosts.into_iter();
    hosts
        .map(|host| {
            (host.name, (host.groups, host.variables.iter().map(|(key, own)| (&**key, ours(&own.value))).collect()))
        })
        .collect()
}

fn walk(listing: &Value, path: &[&str], hosts: &mut Hosts) {
    let names = |field: &str| listing[path[0]][field].as_array().into_iter().flatten().flat_map(Value::as_str);
    for name in names("hosts") {
        let variables = listing["_meta"]["hostvars"].get(name).map_or(json!({}), theirs);
        hosts
            .entry(name.into())
            .or_insert((BTreeSet::new(), variables))
            .0
            .extend(path.iter().map(|group| group.to_string()));
    }
    for child in names("children") {
        walk(listing, &[&[child], path].concat(), hosts);
    }
}

fn tricky() -> TempDir {
    folder(&[&[("hosts.ini", INI), ("hosts.yml", YAML)], &BESIDE[..]].concat())
}

#[test]
fn variables_follow_ansibles_precedence() {
    let hosts = read(&tricky().path().join("hosts.ini"));
    let of = |host: &str, keys: &str| keys.split(' ').map(|key| hosts[host].1[key].clone()).collect::<Value>();
    assert_eq!(
        of("early", "ansible_port order filed deep beaten part never"),
        json!(["2200", "host_file", "host", "leaf", "all_file", "c", null])
    );
    assert_eq!([of("n1", "tie"), of("n2", "tie")], [json!(["zed"]), json!(["beta"])]);
    assert_eq!(of("n09-c.example.org", "a c spaced"), json!(["two words", "cut", "some words # kept"]));
    assert_eq!(hosts.len(), 15);
}

#[test]
#[ignore = "needs ansible-inventory"]
fn real_ansible_reads_inventories_as_we_do() {
    let folder = tricky();
    for path in [folder.path().join("hosts.ini"), folder.path().join("hosts.yml"), sample("ini/hosts.ini")] {
        let mut command = Command::new("ansible-inventory");
        command.env("ANSIBLE_HOME", folder.path().join("home")).env("LC_ALL", "C.UTF-8").stdin(Stdio::null());
        let output = command.args(["--list", "--inventory"]).arg(&path).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let mut real = Hosts::new();
        walk(&serde_json::from_slice(&output.stdout).unwrap(), &["all"], &mut real);
        let read = read(&path);
        assert_eq!(
            Vec::from_iter(read.keys()),
            Vec::from_iter(real.keys()),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        for (name, host) in read {
            assert_eq!(host, real[&name], "{name} in {}", path.display());
        }
    }
}
