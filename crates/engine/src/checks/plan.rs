//! Makes a plan, and has the independent checker prove it safe.

use anyhow::Result;
use kubestead_plan::{Observed, Plan, Refusal};
use kubestead_spec::Diagnostic;

use crate::run::Run;

pub fn plan_for(run: &Run, observed: &Observed) -> Result<Plan> {
    check_plan(run, kubestead_plan::plan(&run.desired, observed), observed)
}

pub(crate) fn check_plan(run: &Run, plan: Result<Plan, Refusal>, observed: &Observed) -> Result<Plan> {
    let plan = plan.map_err(|refusal| run.explain(refusal))?;
    let unsafe_plan = |violation| {
        anyhow::anyhow!(Diagnostic::new(
            format!("the plan is not safe: {violation}"),
            "nothing was done; please report this as a bug"
        ))
    };
    kubestead_plan::checker::check(&plan, run.cluster(), observed).map_err(unsafe_plan)?;
    Ok(plan)
}
