//! Checks and completes what a command asks for beyond the cluster file.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use jiff::Timestamp;
use kubestead_pki::KeyKind;
use kubestead_plan::{Observed, Orders, Refusal};
use kubestead_spec::{BadInput, Name};

use crate::observe::find_node;
use crate::run::Run;
use crate::ui::Event;
use crate::workspace::named;

/// Checks the node names in the orders. A forgotten node that is in the file, and whose machine the provider can
/// make again, is replaced instead.
pub(super) fn resolve_orders(run: &mut Run, observed: &Observed) -> Result<()> {
    if run.caller.is_operator() {
        // The operator chose its repairs before it had the lease, and a machine may have come back since.
        run.desired.orders.replace =
            &run.desired.orders.replace & &kubestead_plan::operator::repairs(&run.desired, observed);
    }
    let listed: BTreeSet<Name> = run.cluster().nodes().into_iter().map(|node| node.name).collect();
    let Orders { replace, forget, rebuild, .. } = &run.desired.orders;
    let is_known = |name: &Name| {
        let recorded = observed
            .roster
            .as_ref()
            .is_some_and(|roster| roster.members.contains_key(name) || roster.banned().contains(name));
        recorded || listed.contains(name) || run.desired.lock.hosts.contains_key(name)
    };
    // A restore does not check the forgotten names, since an earlier attempt may have dropped those nodes already.
    let mut to_check: Vec<&Name> = replace.iter().collect();
    if run.restoring.is_none() {
        to_check.extend(forget);
    }
    to_check.extend(rebuild);
    for name in to_check {
        if !is_known(name) {
            find_node(run, observed, name.as_str())?;
        }
    }
    if let Some(name) = replace.iter().find(|name| !listed.contains(*name)) {
        let cure = if observed.is_joined(name) {
            "revoke it, and let another machine join"
        } else {
            "`kubestead apply` removes it"
        };
        bail!(BadInput::new(format!("{name} is not in the file"), cure));
    }
    let borrows = run.cluster().spec.provider.borrows();
    let orders = &mut run.desired.orders;
    // A repeated restore finds the machines that it has made in place of the forgotten ones, and must keep them.
    let is_new =
        |name: &Name| observed.report(name).is_some_and(|report| report.restore.is_some() || !report.has_served());
    orders.forget.retain(|name| orders.restore.is_none() || !is_new(name));
    orders.replace.extend(
        orders.forget.extract_if(.., |name| !borrows && listed.contains(name) && observed.report(name).is_none()),
    );
    Ok(())
}

/// Generates the new keys for a requested rotation. A rotation that is under way continues, and is not started
/// again.
pub(super) fn prepare_rotation(run: &mut Run) -> Result<()> {
    let asked = &run.desired.orders.rotate;
    if asked.is_empty() {
        return Ok(());
    }
    let Some(secrets) = run.desired.secrets.as_ref() else { return Ok(()) };
    if asked.is_subset(&secrets.rotating()) {
        run.ui.event(Event::Notice("That rotation is under way, and goes on."));
        run.desired.orders.rotate.clear();
        return Ok(());
    }
    let mut own_authority = None;
    if asked.contains(&KeyKind::Authorities)
        && let Some(ca) = run.desired.cluster.spec.pki.ca.as_ref()
    {
        if run.desired.files.get(&ca.cert_file).is_none_or(|named| named::holds(secrets, named)) {
            let cure = "name the next authority there, or remove pki.ca to have one made";
            return Err(
                run.explain(Refusal::new("pki.ca names the authority that is to be replaced", cure).at("spec.pki.ca"))
            );
        }
        own_authority = named::own_authority(&run.desired).map_err(|refusal| run.explain(refusal))?;
        run.desired.faults.retain(|fault| fault.field.as_deref() != Some(named::OTHER_AUTHORITY));
    }
    run.desired.orders.new_keys = Some(secrets.draw_new_keys(own_authority, Timestamp::now())?);
    Ok(())
}
