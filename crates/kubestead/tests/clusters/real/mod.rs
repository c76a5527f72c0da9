mod agent;
mod five_nodes;
pub mod interrupted;
pub mod local;
mod nat;
mod versions;
