mod agent;
mod borrowed;
mod five_nodes;
pub mod interrupted;
pub mod local;
mod nat;
mod versions;
