//! Why a file cannot be imported.

use kubestead_spec::{BadInput, Problems};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    At(#[from] Problems),
    #[error(transparent)]
    Input(#[from] BadInput),
}
