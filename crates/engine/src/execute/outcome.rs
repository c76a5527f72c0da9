//! What a step finds out, for the steps after it.

use kubestead_pki::Secrets;
use kubestead_plan::{Desired, Machine, MachineState, Observed};
use kubestead_protocol::{EtcdMember, Report};
use kubestead_spec::Name;
use kubestead_spec::lock::Lock;

pub(super) enum Outcome {
    Done,
    /// The step has written these secrets, for these recipients.
    Secrets(Box<Secrets>, Vec<String>),
    Lock(Lock),
    Machine(Machine),
    Report(Box<Report>),
    /// The node's machine is gone.
    Deleted,
    Members(Vec<EtcdMember>),
    /// The step has failed, but holds up nothing. The failure is reported at the end of the run.
    Failed,
}

impl Outcome {
    /// Updates what the run knows. `node` is the one that the step has acted on.
    pub fn record(self, node: Option<&Name>, desired: &mut Desired, observed: &mut Observed) {
        match (self, node) {
            (Self::Secrets(secrets, recipients), _) => {
                desired.secrets = Some(*secrets);
                desired.recipients = recipients;
            }
            (Self::Lock(lock), _) => desired.lock = lock,
            (Self::Members(members), _) => observed.etcd = Ok(members),
            (Self::Machine(machine), Some(node)) => {
                observed.machines.insert(node.clone(), machine);
            }
            (Self::Report(report), Some(node)) => {
                if let Some(machine) = observed.machines.get_mut(node) {
                    machine.state = MachineState::Reporting(report);
                }
            }
            (Self::Deleted, Some(node)) => {
                observed.machines.remove(node);
            }
            (Self::Done | Self::Failed, _) | (Self::Machine(_) | Self::Report(_) | Self::Deleted, None) => {}
        }
    }
}

impl From<()> for Outcome {
    fn from((): ()) -> Self {
        Self::Done
    }
}

impl From<Lock> for Outcome {
    fn from(lock: Lock) -> Self {
        Self::Lock(lock)
    }
}

impl From<Machine> for Outcome {
    fn from(machine: Machine) -> Self {
        Self::Machine(machine)
    }
}

impl From<Box<Report>> for Outcome {
    fn from(report: Box<Report>) -> Self {
        Self::Report(report)
    }
}

impl From<Vec<EtcdMember>> for Outcome {
    fn from(members: Vec<EtcdMember>) -> Self {
        Self::Members(members)
    }
}
