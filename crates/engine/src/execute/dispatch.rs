//! Which function carries out each kind of step.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use kubestead_plan::{BackupReason, Observed, Operation, Step, founding};
use kubestead_protocol::{Request, RestoreCall};
use kubestead_spec::Name;

use super::{Outcome, Stage};
use crate::Engine;

impl Engine {
    pub(super) async fn run(&self, step: &Step, stage: &Stage<'_>) -> Result<Outcome> {
        let observed = stage.observed;
        let owner = || observed.owner.context("nothing bears the cluster's ID");
        let outcome = match &step.operation {
            Operation::GenerateSecrets => {
                let (secrets, recipients) = self.workspace.generate_secrets(&self.desired, self.ui.as_ref())?;
                Outcome::Secrets(secrets.into(), recipients)
            }
            Operation::UpdateSecrets(change) => {
                Outcome::Secrets(self.update_secrets(change)?.into(), self.desired.recipients.clone())
            }
            Operation::LockArtifacts => self.lock_artifacts(stage.plan, observed).await?.into(),
            Operation::FetchArtifacts => self.fetch_artifacts(stage.plan).await?.into(),
            Operation::PinHostKeys => self.pin_host_keys(observed)?.into(),
            Operation::UpdateFile { text } => self.update_file(text)?.into(),

            Operation::PrepareProvider { .. } => {
                self.provider.machines()?.prepare(self.secrets()?.cluster_id).await?.into()
            }
            Operation::ReleaseProvider { .. } => {
                ensure!(self.caller.is_command_line(), "only the command line destroys a cluster");
                self.provider.machines()?.release(owner()?).await?.into()
            }
            Operation::CreateMachine(node) => self.create_machine(node).await?.into(),
            Operation::ClaimMachine(node) => self.rented()?.adopt(node).await?.into(),
            Operation::StartMachine(node) => self.start_machine(node, observed).await?.into(),
            Operation::ResizeMachine(node) => self.resize_machine(node, step, stage).await?.into(),
            Operation::RebootNode(node) => self.reboot_node(node, step, stage).await?.into(),
            Operation::DeleteMachine { node, keeps_volume } => {
                self.delete_machine(node, *keeps_volume, owner()?).await?;
                Outcome::Deleted
            }
            Operation::WipeHost(node) => {
                stage.lease.excuse(node);
                self.wipe_host(node, observed).await?.into()
            }
            Operation::UpdateVolume(node) => self.rented()?.keep_volume(node).await?.into(),
            Operation::DeleteVolume(node) => self.rented()?.delete_volume(owner()?, node).await?.into(),
            Operation::UpdateBalancer { .. } => self.rented()?.keep_balancer().await?.into(),
            Operation::UpdateDns { records, .. } => self.update_dns(records, observed).await?.into(),

            Operation::InstallAgent(node) => self.install_agent(node, observed).await?.into(),
            Operation::UpdateRoster(node) => {
                let signed = stage.signed_roster.clone().context("the roster is not signed")?;
                self.links.tell(node, Request::PutRoster(signed)).await?.into()
            }
            Operation::FoundCluster { .. } => self.found(observed).await?.into(),
            Operation::StageNode { node, generations } => self.stage_node(node, generations, stage).await?.into(),
            Operation::StockNode(node) => self.stock(node).await?.into(),
            Operation::ConfigureNode { node, binaries } => self.configure(node, *binaries, stage).await?.into(),
            Operation::ReconfigureNode { node, binaries } => {
                self.reconfigure(node, *binaries, step, stage).await?.into()
            }
            Operation::MoveNode { node, binaries } => self.move_node(node, *binaries, step, stage).await?.into(),
            Operation::AdoptNode { node, binaries } => self.adopt_node(node, *binaries, stage).await?.into(),
            Operation::CopyImages(node) => self.copy_images(node, stage).await?.into(),
            Operation::AwaitNode(node) | Operation::ProveNode(node) => {
                self.await_serving_node(node, step, observed).await?.into()
            }
            Operation::AwaitTunnels(node) => self.await_tunnels(node, observed).await?.into(),

            Operation::AddLearner(node) => self.add_learner(node, stage).await?.into(),
            Operation::PromoteMember(node) => self.promote(node, stage).await?.into(),
            Operation::RemoveMember(node) => self.remove_member(node, step, observed).await?.into(),

            Operation::PublishObjects { .. } => self.publish(stage).await?.into(),
            Operation::UpdateResource { .. } => Box::pin(self.update_resource(observed)).await?.into(),
            Operation::CordonNode(node) => self.cordon(node, true, observed).await?.into(),
            Operation::DrainNode { node, is_leaving } => self.drain(node, *is_leaving, stage).await?.into(),
            Operation::UncordonNode(node) => self.cordon(node, false, observed).await?.into(),
            Operation::RemoveNode(node) => self.remove_node(node, stage).await?.into(),

            Operation::ApplyAddon { addon, .. }
            | Operation::PruneAddon { addon, .. }
            | Operation::RemoveAddon { addon, .. } => {
                let went_well = Box::pin(self.run_addon_step(addon, step, stage.plan, observed)).await?;
                if went_well { Outcome::Done } else { Outcome::Failed }
            }

            Operation::BackUp { node, reason: BackupReason::BeforeAdoption(binaries), .. } => {
                self.back_up_kubeadm(node, *binaries, stage).await?.into()
            }
            Operation::BackUp { node, reason, upload } => self.back_up(node, *reason, *upload).await?.into(),
            Operation::HandOnBackups { node, recipient } => {
                self.hand_on_backups(node, recipient, observed).await?.into()
            }
            Operation::SaveBackup { reason, sources, .. } => self.save_backup(*reason, sources, observed).await?.into(),
            Operation::PrepareMember { node, binaries, members } => {
                self.prepare_member(node, binaries.release, members, stage).await?.into()
            }
            Operation::StopMember { node, is_leaving } => {
                self.tell_restore(node, RestoreCall::Stop { returns: !is_leaving }).await?.into()
            }
            Operation::StartMember(node) => self.tell_restore(node, RestoreCall::Start).await?.into(),
            Operation::SettleRestore { .. } => self.settle_restore(stage).await?.into(),

            Operation::AwaitBundles { .. } => self.await_bundles(observed).await?.into(),
            Operation::RefreshPods(node) => self.refresh_pods(node).await?.into(),
            Operation::AwaitClients { .. } => self.await_clients(observed).await?.into(),
            Operation::RestartWorkloads { .. } => self.restart_workloads(observed).await?.into(),
            Operation::ReissueTokens { .. } => self.reissue_tokens(observed).await?.into(),
            Operation::DeleteTokens { .. } => self.delete_tokens(observed).await?.into(),
            Operation::RewriteSecrets { .. } => self.rewrite_secrets(observed).await?.into(),
        };
        Ok(outcome)
    }

    /// Removes a node from the API. If the API does not answer, a later step of the plan publishes the removal instead.
    async fn remove_node(&self, node: &Name, stage: &Stage<'_>) -> Result<()> {
        if stage.observed.api.is_err() {
            return Ok(());
        }
        self.await_api(node, stage.observed, async |client| self.ban(client, stage.roster, node).await.map(|()| None))
            .await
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
