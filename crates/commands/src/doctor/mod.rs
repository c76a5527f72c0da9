//! Finds what is wrong with a cluster, without changing any node.

mod allowed;
mod scrub;
mod support;

use std::path::Path;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use kubestead_engine::checks::plan_for;
use kubestead_engine::observe::observe_cluster;
use kubestead_engine::{Run, failure};
use kubestead_plan::preflight::{Finding, Findings, Severity};
use kubestead_plan::{MachineState, Observed, ownership, preflight};
use kubestead_providers::borrowed::closed_paths;
use kubestead_spec::Diagnostic;

use self::support::write_support_bundle;
use crate::status::{Status, status_of};

/// How long before expiry `doctor` warns of a certificate that is not renewed automatically.
const NOTICE: SignedDuration = SignedDuration::from_hours(30 * 24);

fn add_error(findings: &mut Findings, error: &anyhow::Error) {
    let Diagnostic { cause, cure } = failure::diagnose_or(error, "run this again with --verbose");
    findings.add(None, Severity::Problem, cause, cure);
}

fn examine_status(status: &Status, observed: &Observed, findings: &mut Findings) {
    for node in &status.nodes {
        let cure = match observed.machines.get(&node.name).map(|machine| &machine.state) {
            Some(MachineState::Reporting(_)) => "`kubestead logs NODE [COMPONENT]` shows more",
            Some(MachineState::Unknown(_)) => "check the machine, and the way to it",
            _ => "run `kubestead apply`",
        };
        for reason in &node.waiting {
            findings.add(Some(&node.name), Severity::Problem, reason, cure);
        }
        if node.paused {
            findings.add(
                Some(&node.name),
                Severity::Warning,
                "its repairs are paused",
                "run `kubestead resume NODE` when the work there is done",
            );
        }
        if let Some(failure) = observed.report(&node.name).and_then(|report| report.failed.as_ref()) {
            let cause = format!("its last change was rolled back: {}", failure.reason);
            findings.add(Some(&node.name), Severity::Warning, cause, "correct the file, and run `kubestead apply`");
        }
    }
    if status.nodes.iter().all(|node| node.healthy) {
        for reason in &status.waiting {
            findings.add(None, Severity::Problem, reason, "`kubestead logs` on a control-plane node shows more");
        }
    }
    for warning in &status.warnings {
        let (cause, cure) = warning.rsplit_once("; ").unwrap_or((warning, "`kubestead logs NODE agent` shows more"));
        findings.add(None, Severity::Warning, cause, cure);
    }
    for entry in
        status.certificates.iter().filter(|entry| entry.node.is_none() && entry.not_after < Timestamp::now() + NOTICE)
    {
        let cause = format!("the certificate {} ends at {}", entry.name, entry.not_after);
        findings.add(None, Severity::Warning, cause, "replace it before then");
    }
}

fn examine(run: &Run, observed: &Observed) -> Findings {
    let mut findings = Findings::default();
    let mut hosts = Findings::default();
    preflight::examine(&run.desired, observed, true, &mut findings);
    preflight::examine(&run.desired, observed, false, &mut hosts);
    let hosts_are_fit = hosts.into_list().iter().all(|finding| finding.severity == Severity::Warning);
    if let Err(error) = run.provider.check() {
        add_error(&mut findings, &error);
    }
    match plan_for(run, observed) {
        Err(error) if hosts_are_fit || !run.desired.faults.is_empty() => add_error(&mut findings, &error),
        Ok(plan) if !plan.is_empty() => {
            let cause = if observed.owner.is_none() {
                "the cluster does not exist yet"
            } else {
                "the cluster differs from the file"
            };
            findings.add(None, Severity::Warning, cause, "`kubestead plan` shows what `apply` would do");
        }
        _ => {}
    }
    if observed.owner.is_some() && ownership(&run.desired, observed).is_ok() {
        match status_of(run, observed) {
            Ok(status) => examine_status(&status, observed, &mut findings),
            Err(error) => add_error(&mut findings, &error),
        }
    }
    findings
}

/// Examines the cluster and returns the findings. If `bundle` is given, writes a support bundle to that path.
pub async fn doctor(run: &Run, bundle: Option<&Path>) -> Result<Vec<Finding>> {
    let (findings, observed) = match observe_cluster(run).await {
        Ok(mut observed) => {
            observed.closed =
                closed_paths(run.provider.as_ref(), &preflight::paths(run.cluster(), &observed, true)).await;
            (examine(run, &observed), observed)
        }
        Err(error) => {
            let mut findings = Findings::default();
            add_error(&mut findings, &error);
            (findings, Observed::default())
        }
    };
    let findings = findings.into_list();
    if let Some(bundle) = bundle {
        write_support_bundle(run, bundle, &findings, &observed).await?;
    }
    Ok(findings)
}
