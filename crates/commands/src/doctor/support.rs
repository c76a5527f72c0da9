//! The support bundle: what someone who cannot see the cluster needs to help with it.

use std::path::Path;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::stream;
use futures::stream::StreamExt;
use kubestead_engine::Run;
use kubestead_engine::each_node::PARALLEL;
use kubestead_plan::preflight::Finding;
use kubestead_plan::{Machine, MachineState, Observed};
use kubestead_spec::Name;
use kubestead_spec::node::Component;
use kubestead_sys::{caller, files};
use serde_json::{Value, json};

use super::allowed;
use super::allowed::{CLUSTER_FILE, REPORT};
use super::scrub::Scrubber;
use crate::status::{Status, status_of};

const LOG_LINES: u32 = 400;

/// The commands that run on each node. None of them prints a file's content or a process's environment.
const COMMANDS: [&str; 11] = [
    "uname -a",
    "uptime",
    "df -h /var/lib /var/log",
    "free -m",
    "ip address",
    "ip route",
    "ss -lntup",
    "nft list table inet kubestead",
    "nft list table inet kubestead-firewall",
    "systemctl list-units --all --no-pager 'kubestead-*'",
    "systemctl list-units --failed --no-pager",
];

const MARK: &str = "\nkubestead-section ";

/// The content of one file of the bundle, before it is scrubbed.
enum Content {
    Json(Value),
    Text(String),
}

type Entries = Vec<(String, Content)>;

impl Content {
    fn scrubbed(self, scrubber: &Scrubber) -> String {
        match self {
            Self::Text(text) => scrubber.text(&text),
            Self::Json(mut value) => {
                scrubber.json(&mut value);
                format!("{value:#}\n")
            }
        }
    }
}

async fn node_entries(run: &Run, name: &Name, machine: &Machine) -> Entries {
    let mut entries: Entries = Vec::new();
    entries.extend(machine.survey.as_deref().map(|survey| ("survey.json".into(), Content::Json(json!(survey)))));
    if let Some(report) = machine.report() {
        let mut report = json!(report);
        REPORT.apply(&mut report, &mut Vec::new());
        entries.push(("report.json".into(), Content::Json(report)));
    }
    if matches!(machine.state, MachineState::Reporting(_) | MachineState::AgentDown(_)) {
        let section = |file: &str| format!("printf '{}{file}\\n'\n", MARK.replace('\n', "\\n"));
        let commands: String =
            COMMANDS.iter().map(|command| format!("echo \"# {command}\"; {command}; echo\n")).collect();
        let log = |component: Component| {
            format!(
                "{}journalctl --no-pager --quiet -o short-iso -n {LOG_LINES} -u {}\n",
                section(&format!("{component}.log")),
                component.unit()
            )
        };
        let script = format!(
            "PATH=$PATH:{}; exec 2>&1\n{}{commands}{}true",
            kubestead_spec::layout::SYSTEM_PATH,
            section("host.txt"),
            Component::ALL.map(log).concat()
        );
        let said =
            async { run.provider.transport(name).await?.run(&["sh", "-c", &script], &[], run.wait_timeout).await };
        let said = said.await.unwrap_or_else(|error| format!("{MARK}host.txt\n{error:#}"));
        // A log line cannot be mistaken for a section marker, since the journal starts each line with a time.
        let sections = said.split(MARK).skip(1).filter_map(|section| section.split_once('\n'));
        entries.extend(
            sections
                .filter(|(file, text)| !file.contains('/') && !text.is_empty())
                .map(|(file, text)| (file.into(), Content::Text(text.into()))),
        );
    }
    entries.into_iter().map(|(file, text)| (format!("nodes/{name}/{file}"), text)).collect()
}

/// Collects Nodes, pods and warning Events. A pod's spec is left out, apart from its node, since it often holds
/// passwords.
async fn api_entries(run: &Run, observed: &Observed) -> Result<Entries> {
    let client = run.api_server(observed).await?.client;
    let (pods, events) =
        tokio::try_join!(client.list("/api/v1/pods"), client.list("/api/v1/events?fieldSelector=type%3DWarning"))?;
    let pod = |pod: &Value| json!({"namespace": pod["metadata"]["namespace"], "name": pod["metadata"]["name"], "node": pod["spec"]["nodeName"], "phase": pod["status"]["phase"]});
    let event = |event: &Value| json!({"at": event["lastTimestamp"], "object": event["involvedObject"], "reason": event["reason"], "message": allowed::event_message(event)});
    let nodes = observed
        .api
        .iter()
        .flat_map(|api| &api.nodes)
        .map(|(name, node)| json!({"name": name, "spec": node.json()["spec"], "status": node.json()["status"]}));
    let lists = [
        ("nodes", nodes.collect::<Value>()),
        ("pods", pods.iter().map(pod).collect()),
        ("warnings", events.iter().map(event).collect()),
    ];
    Ok(lists.map(|(name, list)| (format!("api/{name}.json"), Content::Json(list))).into())
}

/// Returns the charts' values from the files that can be read. The operator's log may quote them.
fn values_from_files(run: &Run) -> Vec<Value> {
    let spec = &run.cluster().spec;
    let charts = spec.addons.iter().filter_map(|addon| addon.helm.as_ref()).chain(&spec.network.helm);
    let read = |file: &String| {
        kubestead_addons::files::values(&run.workspace.resolve(file), &|| run.workspace.home.keyring()).ok()
    };
    charts.flat_map(|chart| &chart.values_files).filter_map(read).map(|(values, _)| values.into()).collect()
}

pub(super) async fn write_support_bundle(
    run: &Run,
    to: &Path,
    findings: &[Finding],
    observed: &Observed,
    status: Option<Status>,
) -> Result<()> {
    let mut file = json!(run.cluster());
    let mut removed = Vec::new();
    CLUSTER_FILE.apply(&mut file, &mut removed);
    removed.extend(values_from_files(run));
    let scrubber = Scrubber::new(&run.desired, &file, &removed);
    let mut entries: Entries = vec![
        ("findings.json".into(), Content::Json(json!({"kubestead": env!("CARGO_PKG_VERSION"), "findings": findings}))),
        ("cluster.json".into(), Content::Json(file)),
        ("cluster.lock".into(), Content::Text(run.desired.lock.to_yaml())),
    ];
    let status = status.or_else(|| status_of(run, observed).ok());
    entries.extend(status.map(|status| ("status.json".into(), Content::Json(json!(status)))));
    if observed.api.is_ok() {
        entries.extend(
            api_entries(run, observed)
                .await
                .unwrap_or_else(|error| vec![("api/error.txt".into(), Content::Text(format!("{error:#}")))]),
        );
    }
    entries.extend(
        stream::iter(&observed.machines)
            .map(|(name, machine)| node_entries(run, name, machine))
            .buffered(PARALLEL)
            .concat()
            .await,
    );
    caller::write_with(to, files::PRIVATE, |file| {
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        for (name, content) in entries {
            let text = content.scrubbed(&scrubber);
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(files::PUBLIC);
            header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
            archive.append_data(&mut header, format!("support/{name}"), text.as_bytes())?;
        }
        archive.into_inner()?.finish().map(drop)
    })
}
