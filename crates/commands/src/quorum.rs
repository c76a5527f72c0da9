//! Recovers etcd from the members that survive a lost quorum.

use std::io::Seek;

use anyhow::{Context, Result, bail, ensure};
use kubestead_engine::backups::download;
use kubestead_engine::blocking::blocking;
use kubestead_engine::observe::observe_cluster;
use kubestead_engine::workspace::Unpacked;
use kubestead_engine::{Engine, Event};
use kubestead_plan::{Orders, Step};
use kubestead_protocol::{RestoreState, call};
use kubestead_spec::{BadInput, Diagnostic};

/// Restores from the surviving member with the highest revision, preferring undamaged ones. `consent` is called
/// once it is clear that there is no quorum.
pub async fn recover_quorum(
    engine: &mut Engine,
    orders: Orders,
    consent: impl FnOnce() -> Result<()>,
) -> Result<Vec<Step>> {
    let run = &engine.run;
    let observed = observe_cluster(run).await?;
    run.require_ours(&observed)?;
    let is_half_done = !observed.restoring(run.cluster(), RestoreState::Stopped).is_empty();
    let cure = "`kubestead apply` replaces members that are lost, and loses no write";
    ensure!(
        observed.etcd.is_err() || is_half_done,
        BadInput::new("etcd has a quorum, so there is nothing to recover from", cure)
    );
    let control_plane_nodes = run.control_plane(&observed);
    let mut salvaged = Vec::new();
    if let Some((name, why_unreachable)) = control_plane_nodes
        .iter()
        .filter(|(name, _)| !orders.forget.contains(*name))
        .find_map(|(name, machine)| Some((name, machine.why_unreachable()?)))
    {
        bail!(Diagnostic::new(
            format!("{name} may hold newer data, and {why_unreachable}"),
            format!("nothing was changed; bring it back, or if it is gone for good, pass --forget {name}")
        ));
    }
    consent()?;
    let survivors = control_plane_nodes.into_iter().filter_map(|(node, machine)| Some((node, machine.report()?)));
    for (node, report) in survivors.filter(|(_, report)| report.has_etcd_data || report.restore.is_some()) {
        run.ui.event(Event::Waiting { target: node.as_str(), reason: "salvaging its data" });
        let is_sound = report.upkeep.damage.is_none();
        match run.links.ask(node, &call::salvage_backup()).await {
            Ok(made) => salvaged.push((is_sound, node, made)),
            Err(error) if is_sound && report.has_etcd_data => bail!(Diagnostic::new(
                format!("{node} may hold the newest data, but it cannot be salvaged: {error:#}"),
                "nothing was changed; mend that, or give its data up by moving /var/lib/etcd/member away there"
            )),
            Err(error) => run.ui.event(Event::Warning(&format!("nothing can be salvaged on {node}: {error:#}"))),
        }
    }
    let none = Diagnostic::new(
        "no member has data that can be read",
        "nothing was changed; run `kubestead restore` with a backup",
    );
    let (_, node, made) =
        salvaged.into_iter().max_by_key(|(is_sound, _, made)| (*is_sound, made.revision)).context(none)?;
    run.ui.event(Event::Notice(&format!("{node} has the newest data, at revision {}.", made.revision)));
    let mut copy = run.cache.scratch_file()?;
    download(run, node, &made.file, &copy).await?;
    copy.rewind()?;
    let backup = blocking(|| Unpacked::read(&made.file.name(), copy, &run.cache, &run.workspace.home))?;
    let (steps, _) = engine.restore(backup, orders).await?;
    Ok(steps)
}
