//! The workload that shows whether a cluster serves: a client pod finds a server pod by its Service's name and fetches
//! a page.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use kubestead_providers::artifacts::Cache;
pub use kubestead_sim::objects::{IMAGE, pod};
use kubestead_sys::files;
use serde_json::{Value, json};

use crate::{Output, WAIT_TIMEOUT, eventually};

/// Returns the path of an image of Debian's static busybox, which `scripts/setup` unpacks into the folder of test
/// tools.
pub fn image() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        let tools = Cache::from_environment().unwrap().folder("test-tools");
        let busybox = fs::read(tools.join("bin/busybox")).expect("`scripts/setup --tests` provides busybox");
        let archive =
            kubestead_sys::image::archive(IMAGE, &[("bin/busybox", &busybox)], &json!({"Env": ["PATH=/bin"]}));
        files::ensure(&tools.join("busybox.tar"), archive.unwrap(), files::PUBLIC).unwrap();
        tools.join("busybox.tar")
    })
}

pub fn web_pod(name: &str, node: Option<&str>) -> Value {
    pod(name, node, "mkdir /www; echo served >/www/index.html; echo listening; exec busybox httpd -f -h /www")
}

pub fn service(name: &str, app: &str, kind: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"type": kind, "selector": {"app": app}, "ports": [{"port": 80}]}})
}

/// Starts the pods `web` and `client` and the Service `web`, and waits for the client to have its page.
#[track_caller]
pub fn serve(server: &str, client: &str, kubectl: impl Fn(&[&str], &str) -> Output) {
    let fetch =
        "while ! busybox timeout 1 busybox wget -q -O - web.default.svc.cluster.local; do busybox usleep 200000; done";
    let mut client = pod("client", Some(client), fetch);
    client["spec"]["restartPolicy"] = "Never".into();
    let items = [web_pod("web", Some(server)), service("web", "web", "ClusterIP"), client];
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
    eventually("the API to take the workload", || kubectl(&["apply", "-f", "-"], &list).result());
    let timeout = format!("--timeout={}s", WAIT_TIMEOUT.as_secs());
    kubectl(&["wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/client", &timeout], "").ok();
}
