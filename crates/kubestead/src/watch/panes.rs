//! The lists that the live view shows in its panes.

use textwrap::{Options, WordSeparator, WordSplitter};

use super::screen::Screen;
use crate::output::status::{self, summary, tables};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pane {
    Log,
    Problems,
    Run,
    Addons,
    Repairs,
    Cluster,
}

/// Breaks lines at spaces so that they fit a width. A line's further rows are indented below its first.
pub fn wrap(lines: &[String], width: u16) -> Vec<String> {
    let options = Options::new(usize::from(width).max(10))
        .subsequent_indent("     ")
        .word_separator(WordSeparator::AsciiSpace)
        .word_splitter(WordSplitter::NoHyphenation);
    let mut rows = Vec::new();
    for line in lines {
        rows.extend(textwrap::wrap(line, &options).into_iter().map(String::from));
    }
    rows
}

impl Pane {
    pub const ALL: [Self; 6] = [Self::Log, Self::Problems, Self::Run, Self::Addons, Self::Repairs, Self::Cluster];

    /// Returns the pane that is this many places further, starting again after the last.
    pub fn after(self, places: usize) -> Self {
        Self::ALL[(self as usize + places) % Self::ALL.len()]
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Log => "Log",
            Self::Problems => "Problems",
            Self::Run => "Run",
            Self::Addons => "Add-ons",
            Self::Repairs => "Repairs",
            Self::Cluster => "Cluster",
        }
    }

    /// Returns the pane's rows at this width. There is at least one.
    pub fn rows(self, screen: &Screen, width: u16) -> Vec<String> {
        let shown = &screen.status;
        let (mut lines, if_empty): (Vec<String>, &str) = match self {
            Self::Log => match screen.log() {
                Some(log) => (log.lines().map(|line| line.replace('\t', " ")).collect(), "The journal has no lines."),
                None => (Vec::new(), "Reading the journal..."),
            },
            Self::Problems => ([status::problems(shown), status::warnings(shown)].concat(), "There is no problem."),
            Self::Run => (status::run(shown, usize::MAX), "No run is in progress."),
            Self::Addons => (tables::addons(&shown.addons), "No add-on is known."),
            Self::Repairs => (status::repairs(shown, i64::MAX), "No agent has repaired anything since it started."),
            Self::Cluster => {
                ([summary::all(shown), tables::certificates(&shown.certificates)].concat(), "Nothing is known yet.")
            }
        };
        if lines.is_empty() {
            lines.push(if_empty.into());
        }
        wrap(&lines, width)
    }
}
