//! The provider `pull`: hosts that each have the file, and find each other.

use super::is_default;
use crate::Name;

blocks! {
    #[serde(default)]
    pub struct Pull {
        /// Whether blank control-plane hosts may found a cluster. Unless you write it, they may only with secrets that
        /// are less than a week old.
        pub may_found: bool,
        /// Raising it ends every pool token that was made before.
        #[serde(skip_serializing_if = "is_default")]
        pub token_serial: u32,
        /// Nodes that have left this file, and whose hosts are gone for good.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub forget: Vec<Name>,
        /// What has left this file and may go with its data, as in `Node/web-a` or `Addon/db`.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub delete: Vec<String>,
    }
}

impl Default for Pull {
    fn default() -> Self {
        Self { may_found: true, token_serial: 0, forget: Vec::new(), delete: Vec::new() }
    }
}
