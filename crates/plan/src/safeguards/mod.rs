//! The checks that protect the cluster's data from a user's mistake. Each refusal comes before any change.

mod consent;
mod folder;
mod holdings;
mod ownership;

pub use self::consent::{Loss, is_protected, losses, nodes_at_stake, require_consent};
pub use self::folder::{founded, require_current, require_destroyable, require_found, require_own_hosts, starts_over};
pub use self::holdings::Storage;
pub use self::ownership::ownership;
