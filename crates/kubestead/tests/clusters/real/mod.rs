mod agent;
mod borrowed;
pub mod changing;
pub mod five_nodes;
pub mod interrupted;
mod joining;
pub mod local;
mod nat;
pub mod recovering;
