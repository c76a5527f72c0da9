//! The commands that pause, revoke and invite nodes.

use anyhow::Result;
use kubestead_commands::members::{pause_nodes, revoke};
use kubestead_commands::tokens::{create_token, delete_token, list_tokens, pull_token};
use kubestead_engine::tokens::Token;
use kubestead_spec::Name;
use serde_json::json;

use super::Cli;
use crate::arguments::Token as TokenCommand;
use crate::output;

impl Cli<'_> {
    pub(super) async fn pause(&self, nodes: &[String], paused: bool) -> Result<()> {
        let question = format!("{} the repairs on {}?", if paused { "Pause" } else { "Resume" }, nodes.join(", "));
        let nodes = pause_nodes(&self.open()?, nodes, paused, || self.terminal.confirm(&question)).await?;
        let names = nodes.iter().map(Name::as_str).collect::<Vec<_>>().join(", ");
        let text =
            if paused { format!("Paused {names}, until `kubestead resume`.") } else { format!("Resumed {names}.") };
        self.print(&json!({"nodes": nodes}), &text)
    }

    pub(super) async fn revoke(&self, nodes: &[String]) -> Result<()> {
        let question = format!("Revoke {} for good? Its pods are deleted with no drain.", nodes.join(", "));
        let revoked = revoke(&self.open()?, nodes, || self.terminal.confirm(&question)).await?;
        self.print(&json!({"revoked": revoked}), &output::status::revoked(&revoked))
    }

    pub(super) async fn token(&self, command: TokenCommand) -> Result<()> {
        let run = self.open()?;
        let ends = |token: &Token| token.expires.map_or("never".into(), |at| at.to_string());
        match command {
            TokenCommand::Create { pool, .. } if run.cluster().is_pulled() => {
                let (token, file) = pull_token(&run, &pool)?;
                self.terminal.say(&format!("The token {} is valid until provider.pull.tokenSerial changes.", token.id));
                output::make_private()?;
                self.print(
                    &json!({"id": token.id, "pool": token.pool, "expires": token.expires, "file": file}),
                    file.expose(),
                )
            }
            TokenCommand::Create { pool, lifetime } => {
                let question = format!("Let any machine with this token join {pool} for {lifetime}?");
                let (token, document) =
                    create_token(&run, &pool, lifetime.duration(), || self.terminal.confirm(&question)).await?;
                self.terminal.say(&format!(
                    "The token {} is valid until {}. The document holds it.",
                    token.id,
                    ends(&token)
                ));
                output::make_private()?;
                self.print(
                    &json!({"id": token.id, "pool": token.pool, "expires": token.expires, "cloudInit": document}),
                    document.expose(),
                )
            }
            TokenCommand::List => {
                let tokens = list_tokens(&run).await?;
                let rows = tokens.iter().map(|token| [token.id.clone(), token.pool.clone(), ends(token)]);
                self.print(&json!({"tokens": tokens}), &output::headed(["ID", "POOL", "EXPIRES"], rows).join("\n"))
            }
            TokenCommand::Delete { id } => {
                delete_token(&run, &id, || self.terminal.confirm(&format!("Delete the token {id}?"))).await?;
                self.print(&json!({"id": id}), &format!("Deleted the token {id}."))
            }
        }
    }
}
