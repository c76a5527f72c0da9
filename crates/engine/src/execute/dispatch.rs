//! Which function carries out each kind of step.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use kubestead_plan::{Action, Detail, Observed, Step, founding};
use kubestead_protocol::{Request, RestoreCall};

use super::{Outcome, Stage, secrets};
use crate::Engine;

impl Engine {
    pub(super) async fn run(&self, step: &Step, stage: &Stage<'_>) -> Result<Outcome> {
        let (observed, done) = (stage.observed, |()| Outcome::Done);
        let node = || step.node().context("the step names no node");
        let owner = || observed.owner.context("nothing bears the cluster's ID");
        match step.action {
            Action::GenerateSecrets => {
                let (secrets, recipients) = self.workspace.generate_secrets(&self.desired, self.ui.as_ref())?;
                Ok(Outcome::Secrets(secrets.into(), recipients))
            }
            Action::UpdateSecrets => {
                Ok(Outcome::Secrets(self.update_secrets(step)?.into(), self.desired.recipients.clone()))
            }
            Action::LockArtifacts => self.lock_artifacts(stage.plan, observed).await.map(Outcome::Lock),
            Action::FetchArtifacts => self.fetch_artifacts(stage.plan).await.map(done),
            Action::PinHostKeys => self.pin_host_keys(observed).map(Outcome::Lock),
            Action::PrepareProvider => self.provider.prepare(self.secrets()?.cluster_id).await.map(done),
            Action::CreateMachine => self.create_machine(&node()?).await.map(Outcome::Machine),
            Action::StartMachine => self.start_machine(&node()?, observed).await.map(Outcome::Machine),
            Action::InstallAgent => self.install_agent(&node()?, observed).await.map(Outcome::Machine),
            Action::UpdateRoster => {
                let signed = stage.signed_roster.clone().context("the roster is not signed")?;
                self.links.tell(&node()?, Request::PutRoster(signed)).await.map(done)
            }
            Action::FoundCluster => self.found(observed).await.map(done),
            Action::StageNode => self.stage_node(&node()?, step, stage).await.map(done),
            Action::StockNode => self.stock(&node()?).await.map(done),
            Action::UpdateResource => Box::pin(self.update_resource(observed)).await.map(done),
            Action::ConfigureNode => self.configure(&node()?, step, stage).await.map(Outcome::Report),
            Action::ReconfigureNode => self.reconfigure(&node()?, step, stage).await.map(Outcome::Report),
            Action::MoveNode => self.move_node(&node()?, step, stage).await.map(Outcome::Report),
            Action::AwaitNode | Action::ProveNode => {
                self.await_serving_node(&node()?, step, observed).await.map(Outcome::Report)
            }
            Action::AwaitTunnels => self.await_tunnels(&node()?, observed).await.map(done),
            Action::RebootNode => self.reboot_node(&node()?, step, stage).await.map(Outcome::Report),
            Action::ResizeMachine => self.resize_machine(&node()?, step, stage).await.map(Outcome::Report),
            Action::ClaimMachine | Action::UpdateVolume | Action::DeleteVolume | Action::UpdateBalancer => {
                self.run_in_cloud(step, observed).await.map(done)
            }
            Action::UpdateDns => self.update_dns(step, observed).await.map(Outcome::Lock),
            Action::CopyImages => self.copy_images(&node()?, stage).await.map(Outcome::Report),
            Action::CordonNode => self.cordon(&node()?, true, observed).await.map(done),
            Action::UncordonNode => self.cordon(&node()?, false, observed).await.map(done),
            Action::DrainNode => self.drain(&node()?, step.detail == Detail::Leaving, stage).await.map(done),
            Action::UpdateFile => self.update_file(step).map(done),
            Action::AdoptNode => self.adopt_node(&node()?, step, stage).await.map(Outcome::Report),
            Action::BackUp if self.secrets()?.is_being_adopted() && observed.spec(&node()?).is_none() => {
                self.back_up_kubeadm(&node()?, step, stage).await.map(done)
            }
            Action::BackUp => self.back_up(&node()?, step).await.map(done),
            Action::HandOnBackups => self.hand_on_backups(&node()?, step, observed).await.map(done),
            Action::SaveBackup => self.save_backup(step, observed).await.map(done),
            Action::AwaitBundles => self.await_bundles(observed).await.map(done),
            Action::RefreshPods => self.refresh_pods(&node()?).await.map(done),
            Action::AwaitClients => self.await_clients(observed).await.map(done),
            Action::RestartWorkloads => self.restart_workloads(observed).await.map(done),
            Action::ReissueTokens => {
                let ids = self.secrets()?.token_key_ids()?;
                self.await_api(self.cluster().name(), observed, async |client| {
                    secrets::reissue_tokens(client, &ids[..1]).await
                })
                .await
                .map(done)
            }
            Action::DeleteTokens => self
                .await_api(self.cluster().name(), observed, async |client| {
                    crate::tokens::delete_all(client).await.map(|()| None)
                })
                .await
                .map(done),
            Action::RewriteSecrets => self.rewrite_secrets(observed).await.map(done),
            Action::PrepareMember => self.prepare_member(&node()?, step, stage).await.map(done),
            Action::StopMember => self
                .tell_restore(&node()?, RestoreCall::Stop { returns: step.detail != Detail::Leaving })
                .await
                .map(done),
            Action::StartMember => self.tell_restore(&node()?, RestoreCall::Start).await.map(done),
            Action::SettleRestore => self.settle_restore(stage).await.map(done),
            Action::AddLearner => self.add_learner(&node()?, stage).await.map(Outcome::Members),
            Action::PromoteMember => self.promote(&node()?, stage).await.map(Outcome::Members),
            Action::RemoveMember => self.remove_member(&node()?, step, observed).await.map(Outcome::Members),
            // Then the objects are published later in the plan.
            Action::RemoveNode if observed.api.is_err() => Ok(Outcome::Done),
            Action::RemoveNode => {
                let node = &node()?;
                self.await_api(node, observed, async |client| self.ban(client, stage.roster, node).await.map(|()| None))
                    .await
                    .map(done)
            }
            Action::PublishObjects => self.publish(stage).await.map(done),
            Action::DeleteMachine => {
                self.links.forget(&node()?);
                if let Some(rented) = self.provider.rented().filter(|_| !stage.plan.has(Action::ReleaseProvider)) {
                    rented.spare_volume(&node()?).await?;
                }
                self.provider.delete(owner()?, &node()?).await.map(|()| Outcome::Deleted)
            }
            Action::WipeHost => {
                stage.lease.excuse(&node()?);
                self.wipe_host(&node()?, observed).await.map(Outcome::Machine)
            }
            Action::ReleaseProvider => self.provider.release(owner()?).await.map(done),
            Action::ApplyAddon | Action::PruneAddon | Action::RemoveAddon => {
                Ok(if Box::pin(self.run_addon_step(step, stage.plan, observed)).await? {
                    Outcome::Done
                } else {
                    Outcome::Failed
                })
            }
        }
    }

    async fn found(&self, observed: &Observed) -> Result<()> {
        let token = kubestead_spec::ClusterId(kubestead_pki::random()).to_string();
        let record = founding(self.cluster(), observed, token);
        let signed = &self.secrets()?.sign(&record)?;
        let tell = async |node| {
            self.links.tell(node, Request::Found(signed.clone())).await.with_context(|| format!("on {node}"))
        };
        try_join_all(record.members.keys().map(tell)).await.map(drop)
    }
}
