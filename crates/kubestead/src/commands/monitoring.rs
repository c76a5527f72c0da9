//! `export monitoring`.

use anyhow::Result;
use kubestead_commands::export::monitoring::{RULES_FILE, monitoring};
use kubestead_engine::workspace::read_cluster;
use kubestead_spec::{Name, yaml};

use super::Cli;
use crate::arguments::MonitoringPart;

impl Cli<'_> {
    pub(super) fn export_monitoring(&self, part: Option<MonitoringPart>, namespace: &Name) -> Result<()> {
        let all = monitoring(&read_cluster(&self.file())?.cluster, namespace);
        let document = match part {
            Some(MonitoringPart::Config) => &all.config,
            Some(MonitoringPart::Rules) => &all.rules,
            Some(MonitoringPart::Rbac) => &all.rbac,
            Some(MonitoringPart::ChartValues) => &all.chart_values,
            None => {
                let config = yaml::to_string(&all.config);
                let rules = yaml::to_string(&all.rules);
                let text = format!("# prometheus.yml\n{}\n---\n# {RULES_FILE}\n{rules}", config.trim_end());
                return self.print(&all, &text);
            }
        };
        self.print(document, &yaml::to_string(document))
    }
}
