//! The error that stops a plan.

use kubestead_spec::Diagnostic;

/// The reason why no plan can be made. Nothing has been changed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{why}")]
pub struct Refusal {
    pub why: Diagnostic,
    /// The dotted path of the field at fault, if the fault is in the cluster file.
    pub field: Option<String>,
}

impl Refusal {
    pub fn new(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { why: Diagnostic::new(cause, cure), field: None }
    }

    pub fn at(self, field: impl Into<String>) -> Self {
        Self { field: Some(field.into()), ..self }
    }
}

impl From<kubestead_pki::Error> for Refusal {
    fn from(error: kubestead_pki::Error) -> Self {
        Self::new(error.to_string(), "restore secrets.sops.yaml from git")
    }
}
