//! Hands the terminal over to another program.

use std::fs::File;

use tokio::process::Command;

/// A program that takes over the terminal.
pub struct Handover {
    pub command: Command,
    /// Whether the program needs this process and its engine to stay alive. If not, it may replace the process by exec.
    pub needs_us: bool,
    /// An in-memory file that must stay open while the program runs.
    pub memory: Option<File>,
}
