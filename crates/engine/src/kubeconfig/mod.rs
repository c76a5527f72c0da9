//! Kubeconfigs, for users and for the programs that a run starts.

mod document;
mod tools;
mod tunnel;

pub use self::document::{Target, document, document_named, embedded, entry_name, url};
pub use self::tools::{ToolAccess, direct_access, tool_access};
