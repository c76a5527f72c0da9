//! The support bundle: what someone who cannot see the cluster needs to help with it.

use std::path::Path;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::stream::{self, StreamExt};
use kubestead_plan::preflight::Finding;
use kubestead_plan::{Machine, MachineState, Observed};
use kubestead_spec::Name;
use kubestead_spec::node::Component;
use kubestead_sys::files;
use serde_json::{Value, json};

use super::scrub::Scrubber;
use crate::{Engine, PARALLEL};

const LOG_LINES: u32 = 400;
/// No file's content and no process's environment is among these.
const COMMANDS: [&str; 10] = [
    "uname -a",
    "uptime",
    "df -h /var/lib /var/log",
    "free -m",
    "ip address",
    "ip route",
    "ss -lntup",
    "nft list table inet kubestead",
    "systemctl list-units --all --no-pager 'kubestead-*'",
    "systemctl list-units --failed --no-pager",
];
const MARK: &str = "\nkubestead-section ";

type Entries = Vec<(String, String)>;

fn pretty(mut value: Value) -> String {
    Scrubber::json(&mut value);
    format!("{value:#}\n")
}

impl Engine {
    async fn node_entries(&self, name: &Name, machine: &Machine) -> Entries {
        let mut entries: Entries = Vec::new();
        entries.extend(machine.survey.as_deref().map(|survey| ("survey.json".into(), pretty(json!(survey)))));
        entries.extend(machine.report().map(|report| ("report.json".into(), pretty(json!(report)))));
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
                async { self.provider.transport(name).await?.run(&["sh", "-c", &script], &[], self.patience).await };
            let said = said.await.unwrap_or_else(|error| format!("{MARK}host.txt\n{error:#}"));
            // A log line cannot pass for a section, since the journal puts a time before each.
            let sections = said.split(MARK).skip(1).filter_map(|section| section.split_once('\n'));
            entries.extend(
                sections
                    .filter(|(file, text)| !file.contains('/') && !text.is_empty())
                    .map(|(file, text)| (file.into(), text.into())),
            );
        }
        entries.into_iter().map(|(file, text)| (format!("nodes/{name}/{file}"), text)).collect()
    }

    /// Pods appear only by their state, since a spec often holds passwords.
    async fn api_entries(&self, observed: &Observed) -> Result<Entries> {
        let client = self.api_server(observed).await?.client;
        let (pods, events) =
            tokio::try_join!(client.list("/api/v1/pods"), client.list("/api/v1/events?fieldSelector=type%3DWarning"))?;
        let pod = |pod: &Value| json!({"namespace": pod["metadata"]["namespace"], "name": pod["metadata"]["name"], "node": pod["spec"]["nodeName"], "phase": pod["status"]["phase"]});
        let event = |event: &Value| json!({"at": event["lastTimestamp"], "object": event["involvedObject"], "reason": event["reason"], "message": event["message"]});
        let nodes = observed
            .api
            .iter()
            .flat_map(|api| &api.nodes)
            .map(|(name, node)| json!({"name": name, "spec": node["spec"], "status": node["status"]}));
        let lists = [
            ("nodes", nodes.collect::<Value>()),
            ("pods", pods.iter().map(pod).collect()),
            ("warnings", events.iter().map(event).collect()),
        ];
        Ok(lists.map(|(name, list)| (format!("api/{name}.json"), pretty(list))).into())
    }

    pub(super) async fn write_support_bundle(
        &self,
        to: &Path,
        findings: &[Finding],
        observed: &Observed,
    ) -> Result<()> {
        let mut entries: Entries = vec![
            ("findings.json".into(), pretty(json!({"kubestead": env!("CARGO_PKG_VERSION"), "findings": findings}))),
            ("cluster.json".into(), pretty(json!(self.cluster()))),
            ("cluster.lock".into(), self.desired.lock.to_yaml()),
        ];
        entries.extend(self.status_of(observed).map(|status| ("status.json".into(), pretty(json!(status)))));
        if observed.api.is_ok() {
            entries.extend(
                self.api_entries(observed)
                    .await
                    .unwrap_or_else(|error| vec![("api/error.txt".into(), format!("{error:#}"))]),
            );
        }
        entries.extend(
            stream::iter(&observed.machines)
                .map(|(name, machine)| self.node_entries(name, machine))
                .buffered(PARALLEL)
                .concat()
                .await,
        );
        let scrubber = Scrubber::new(&self.desired);
        files::write_with(to, files::PRIVATE, |file| {
            let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
            for (name, text) in &entries {
                let (text, mut header) = (scrubber.text(text), tar::Header::new_gnu());
                header.set_size(text.len() as u64);
                header.set_mode(files::PUBLIC);
                header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
                archive.append_data(&mut header, format!("support/{name}"), text.as_bytes())?;
            }
            archive.into_inner()?.finish().map(drop)
        })?;
        files::hand_over(to)
    }
}
