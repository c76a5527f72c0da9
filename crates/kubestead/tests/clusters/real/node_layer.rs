//! A control plane from a hand-written `NodeSpec` and certificates from openssl, with no cluster layer.

use std::fs;

use kubestead_testkit::{Lab, Programs, Suite, eventually, scenario_test, scenarios, shell};

/// Returns an example from the manual.
fn example(block: &str) -> String {
    let manual = include_str!("../../../../../docs/node-spec.md");
    manual.split_once(&format!("```{block}\n")).unwrap().1.split_once("```").unwrap().0.to_owned()
}

const AGENT: &str = "/share/kubestead agent --node-spec /root/node.yaml";
const KUBECTL: &str = "/share/kubectl --kubeconfig /etc/kubernetes/admin.conf";

struct Host {
    lab: Lab,
    spec: String,
}

impl Host {
    #[track_caller]
    fn await_on(&self, script: &str) -> String {
        eventually(script, || self.lab.on(0, script).result()).trim().into()
    }

    fn pids(&self) -> Vec<String> {
        let show = |unit| self.lab.on(0, &format!("systemctl show -P MainPID kubestead-{unit}")).ok();
        ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"].map(show).into()
    }

    fn await_said(&self, words: &str) {
        self.await_on(&format!("systemctl show -P StatusText agent | grep -F '{words}'"));
    }
}

scenario_test! { #[ignore = "needs containers"] a_control_plane_runs_from_a_written_spec = suite }

fn suite() -> Suite<Host> {
    scenarios! { Suite::in_turn(set_up) =>
        #[set_up] components_wait_for_the_users_certificates_and_then_serve,
        an_edit_restarts_only_what_it_concerns_and_a_bad_one_nothing,
        what_leaves_the_spec_leaves_the_host_but_data_stays,
        #[needs(what_leaves_the_spec_leaves_the_host_but_data_stays)]
        rendered_units_serve_with_no_agent,
    }
}

fn set_up() -> Host {
    let programs = Programs::of("1.34.3");
    let lab = Lab::up(1, &[]);
    for binary in ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"] {
        programs.link(binary, &lab.share());
    }
    fs::copy(crate::program(), lab.share().join("kubestead")).unwrap();
    let spec = example("yaml")
        .replace("/opt/kubernetes/1.34.3", "/share")
        .replace("192.0.2.10", &lab.addresses[0].to_string());
    lab.write(0, "/root/node.yaml", &spec);
    Host { lab, spec }
}

fn components_wait_for_the_users_certificates_and_then_serve(host: &Host) {
    host.lab.on(0, &format!("systemd-run --unit=agent --service-type=notify {AGENT}")).ok();
    host.await_said("etcd waits for /etc/kubernetes/pki/ca.crt");
    host.lab.on(0, AGENT).fails(1, &["another agent keeps this host"]);
    let folder = tempfile::tempdir().unwrap();
    shell(&format!(
        "cd {:?}\n{}",
        folder.path(),
        example("sh").replace("192.0.2.10", &host.lab.addresses[0].to_string())
    ))
    .ok();
    for name in kubestead_sys::files::list(folder.path()).unwrap() {
        host.lab.write(0, &format!("/etc/kubernetes/pki/{name}"), fs::read(folder.path().join(name)).unwrap());
    }
    // The controller manager makes the account, and the scheduler holds the lease.
    host.await_on(&format!(
        "{KUBECTL} get serviceaccount default && {KUBECTL} get -n kube-system lease kube-scheduler"
    ));
    host.lab.on(0, &format!("{KUBECTL} create configmap kept")).ok();
    host.await_said("every component runs");
    let others = "ls /etc/systemd/system | grep -c kubestead; grep -c ':192F ' /proc/net/tcp || true";
    assert_eq!(host.lab.on(0, others).ok(), "4\n0", "four units, and nothing on the agents' port");
}

fn an_edit_restarts_only_what_it_concerns_and_a_bad_one_nothing(host: &mut Host) {
    let before = host.pids();
    host.lab.write(0, "/root/node.yaml", host.spec.replace("scheduler:\n", "shceduler:\n"));
    host.await_said("did you mean `scheduler`?");
    host.lab.on(0, "echo rubbish >/etc/kubernetes/admin.conf").ok();
    host.await_on(&format!("{KUBECTL} get configmap kept"));
    assert_eq!(host.pids(), before);
    host.spec = host.spec.replace("    scheduler:\n      flags:\n", "    scheduler:\n      flags:\n        v: 2\n");
    host.lab.write(0, "/root/node.yaml", &host.spec);
    host.await_on("grep -q -e --v=2 /proc/$(systemctl show -P MainPID kubestead-kube-scheduler)/cmdline");
    assert_eq!(host.pids()[..3], before[..3]);
}

fn what_leaves_the_spec_leaves_the_host_but_data_stays(host: &Host) {
    let empty = format!("{}  components: {{}}\n", host.spec.split_once("  components:").unwrap().0);
    host.lab.write(0, "/root/node.yaml", format!("{empty}  files: {{/etc/hostname: {{content: x}}}}\n"));
    host.await_said("/etc/hostname exists, and Kubestead has not written it");
    host.lab.write(0, "/root/node.yaml", empty);
    host.await_on(
        "! ls -R /etc/systemd/system | grep kubestead && ! pgrep etcd && ! test -e /etc/kubernetes/admin.conf",
    );
    host.lab.on(0, "systemctl stop agent; test -d /var/lib/etcd/member && test -s /etc/kubernetes/pki/ca.key && test -s /etc/hostname").ok();
}

fn rendered_units_serve_with_no_agent(host: &Host) {
    host.lab.write(0, "/root/node.yaml", &host.spec);
    let install =
        "/share/kubestead render /root/node.yaml --to /root/out; cp -r /root/out/etc /; systemctl daemon-reload
        systemctl start --no-block $(ls /root/out/etc/systemd/system)";
    host.lab.on(0, install).ok();
    host.await_on(&format!("{KUBECTL} get configmap kept"));
}
