//! The provider `pull` and the source `paths`.

use kubestead_spec::cluster::{self, Cluster};

const FILE: &str = "apiVersion: kubestead.dev/v1\nkind: Cluster\nmetadata: {name: demo}\nspec: {version: 1.34.3, provider: {pull: {}}, \
    controlPlane: {hosts: [{name: a, address: 192.0.2.1}]}, pools: [{name: w, hosts: [{name: b, address: 192.0.2.2}]}]}";

fn load(text: &str) -> Result<Cluster, String> {
    let loaded = cluster::load("cluster.yaml", text.as_bytes());
    loaded.map(|loaded| loaded.cluster).map_err(|problems| format!("{:?}", problems.list))
}

#[test]
fn workers_are_listed_and_come_by_a_token() {
    let cluster = load(FILE).unwrap();
    assert_eq!(cluster.listed().map(|host| host.name.as_str()).collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(cluster.nodes().len(), 1);
    assert!(cluster.takes_tokens(&cluster.spec.pools[0]));
}

#[test]
fn what_hosts_could_not_follow_is_refused() {
    let paths = "artifacts: {source: paths, packages: {kubernetes: {version: 1.33.4, path: /k}, etdc: {version: 3, path: /e}}}, pools:";
    for (old, new, words) in [
        ("name: b, ", "", "has no name"),
        ("192.0.2.2", "b.example.com", "not an IPv4 address"),
        ("192.0.2.2", "192.0.2.1", "listed twice"),
        ("192.0.2.1", "10.244.0.9", "is inside"),
        ("name: b,", "name: b, user: me,", "for the provider `ssh`"),
        ("hosts: [{name: b, address: 192.0.2.2}]", "count: 2", "makes no machines"),
        ("pull: {}", "pull: {forget: [b]}", "still listed"),
        ("pools:", "operator: {enabled: true}, pools:", "would undo each other"),
        ("pools:", paths, "did you mean etcd?"),
        ("pools:", paths, "runc has no path"),
        ("pools:", paths, "these binaries are 1.33.4"),
    ] {
        let said = load(&FILE.replace(old, new)).unwrap_err();
        assert!(said.contains(words), "{said}");
    }
}
