mod agent;
mod borrowed;
pub mod five_nodes;
pub mod interrupted;
mod joining;
pub mod local;
mod nat;
mod versions;
