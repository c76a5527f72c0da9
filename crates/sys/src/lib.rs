//! What both the agent and the command line need of the operating system.

pub mod files;
pub mod process;
pub mod resolver;
pub mod store;
