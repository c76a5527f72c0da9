//! Modules, swap and kernel settings. The agent sets them at each boot, so no file in /etc has to.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result, anyhow, ensure};
use kubestead_spec::facts::Facts;
use kubestead_spec::node::HostSetup;
use kubestead_sys::process;

use super::{Drift, Findings};
use crate::Root;
use crate::wait::Wait;

const NOT_OURS: &str = "this node shares its kernel with another machine";

#[derive(Default)]
pub(super) struct Kernel {
    /// The modules that the agent has loaded. They are remembered because a built-in module leaves no trace to look
    /// for.
    loaded: BTreeSet<String>,
    /// For each sysctl and value that the agent wrote, the text that the kernel shows when it is read back.
    wording: BTreeMap<(String, String), String>,
    failures: u32,
}

impl Kernel {
    pub async fn keep(&mut self, root: &Root, setup: &HostSetup, facts: &Facts, findings: &mut Findings) {
        let mut results = Vec::new();
        for module in &setup.modules {
            results
                .push(self.load(root, module, facts).await.with_context(|| format!("cannot load the module {module}")));
        }
        if setup.swap_off {
            results.push(swap_off(root, facts).await.context("cannot turn swap off"));
        }
        for (key, value) in &setup.sysctls {
            results.push(self.set(root, key, value).with_context(|| format!("cannot set {key} to {value:?}")));
        }
        for result in results {
            match result {
                Ok(Some(change)) => findings.changed(Drift::Kernel, change),
                Ok(None) => {}
                Err(error) => {
                    self.failures += 1;
                    findings.block(Wait::from_error(&error), self.failures);
                }
            }
        }
    }

    async fn load(&mut self, root: &Root, module: &str, facts: &Facts) -> Result<Option<String>> {
        let is_built_in = module == "br_netfilter" && root.at("/proc/sys/net/bridge").exists();
        if !is_built_in
            && !self.loaded.contains(module)
            && !root.at("/sys/module").join(module.replace('-', "_")).exists()
        {
            ensure!(!facts.shared_kernel, NOT_OURS);
            process::run("modprobe", ["--", module]).await?;
            self.loaded.insert(module.into());
            return Ok(Some(format!("loaded the module {module}")));
        }
        Ok(None)
    }

    fn set(&mut self, root: &Root, key: &str, value: &str) -> Result<Option<String>> {
        // A key with slashes is used as it is, so that it can name a network interface with a dot in its name.
        let path = root.at("/proc/sys").join(if key.contains('/') { key.into() } else { key.replace('.', "/") });
        let read = || match fs::read_to_string(&path) {
            Ok(text) => Ok(text.split_whitespace().collect::<Vec<_>>().join(" ")),
            Err(_) if !path.exists() => {
                Err(anyhow!("the kernel has no such setting; it may need one of system.modules"))
            }
            Err(error) => Err(error.into()),
        };
        let found = read()?;
        let setting = (key.to_owned(), value.to_owned());
        if found != value && self.wording.get(&setting) != Some(&found) {
            fs::write(&path, format!("{value}\n"))?;
            self.wording.insert(setting, read()?);
            return Ok(Some(format!("set {key} to {value}")));
        }
        Ok(None)
    }
}

async fn swap_off(root: &Root, facts: &Facts) -> Result<Option<String>> {
    if fs::read_to_string(root.at("/proc/swaps")).is_ok_and(|table| table.lines().count() > 1) {
        ensure!(!facts.shared_kernel, NOT_OURS);
        process::run("swapoff", ["--all"]).await?;
        return Ok(Some("turned swap off".into()));
    }
    Ok(None)
}
