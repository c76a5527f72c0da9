//! The list in which the rules collect what is wrong with a cluster file.

use crate::Diagnostic;

/// No more faults than this are listed.
pub const MAX_PROBLEMS: usize = 20;

/// Each fault is stored with the dotted path of the field that has it.
#[derive(Default)]
pub struct Faults(pub Vec<(String, Diagnostic)>);

impl Faults {
    pub fn add(&mut self, path: impl Into<String>, cause: impl Into<String>, cure: impl Into<String>) {
        self.0.push((path.into(), Diagnostic::new(cause, cure)));
    }

    pub fn login(&mut self, path: &str, username: &Option<String>, password_file: &Option<String>) {
        if username.is_some() != password_file.is_some() {
            self.add(path, "`username` and `passwordFile` go together", "give both, or neither");
        }
    }
}
