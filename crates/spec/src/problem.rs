//! Errors that name a cause and a cure.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use miette::{LabeledSpan, NamedSource, SourceCode};

/// A diagnostic says what is wrong, and what to do about it. Every error that has a cure is a diagnostic, or holds one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("{cause}\nhelp: {cure}")]
pub struct Diagnostic {
    pub cause: String,
    pub cure: String,
}

impl Diagnostic {
    pub fn new(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { cause: cause.into(), cure: cure.into() }
    }

    /// Parses a diagnostic that has been passed on as plain text, as in serde's errors or an agent's refusal.
    pub fn from_text(text: &str) -> Option<Self> {
        let (cause, cure) = text.rsplit_once("\nhelp: ")?;
        Some(Self::new(cause, cure))
    }

    /// Returns one diagnostic with all the causes, each on a line, and each cure once. There is none for an empty list.
    pub fn join(all: impl IntoIterator<Item = Self>) -> Option<Self> {
        let mut causes = Vec::new();
        let mut cures = Vec::new();
        for Self { cause, cure } in all {
            causes.push(cause);
            if !cures.contains(&cure) {
                cures.push(cure);
            }
        }
        (!causes.is_empty()).then(|| Self::new(causes.join("\n"), cures.join("\n")))
    }

    pub fn at(self, span: Range<usize>) -> Problem {
        Problem { cause: self.cause, cure: self.cure, span: Some(span) }
    }
}

/// This error refuses a request that has no place in a file to point at. It leads to exit status 2.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub Diagnostic);

impl BadInput {
    pub fn new(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self(Diagnostic::new(cause, cure))
    }
}

/// A problem is something wrong at a place in a file.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Problem {
    pub cause: String,
    pub cure: String,
    /// The span holds byte offsets into the decoded text.
    pub span: Option<Range<usize>>,
}

impl Problem {
    pub(crate) fn or_at(mut self, span: &Range<usize>) -> Self {
        self.span.get_or_insert_with(|| span.clone());
        self
    }
}

impl From<Diagnostic> for Problem {
    fn from(invalid: Diagnostic) -> Self {
        Self { cause: invalid.cause, cure: invalid.cure, span: None }
    }
}

/// This error lists everything that is wrong with one file. It leads to exit status 2.
#[derive(Debug)]
pub struct Problems {
    source: Arc<NamedSource<String>>,
    pub list: Vec<Problem>,
    may_quote: bool,
}

/// Longer lines are not quoted: they would bury the message.
const MAX_QUOTED_LINE: usize = 400;

impl Problems {
    pub fn new(file: &str, text: &str, list: Vec<Problem>) -> Self {
        Self { source: Arc::new(NamedSource::new(file, text.to_owned())), list, may_quote: true }
    }

    /// Turns quoting off, for a file that may hold secrets. Positions are still given, but no line is shown.
    pub fn unquoted(self) -> Self {
        Self { may_quote: false, ..self }
    }

    pub fn file(&self) -> &str {
        self.source.name()
    }

    /// Returns the line and column of a problem, both counted from 1.
    pub fn position(&self, problem: &Problem) -> (usize, usize) {
        let offset = problem.span.as_ref().map_or(0, |span| span.start);
        let text = self.source.inner();
        let before = &text[..text.floor_char_boundary(offset)];
        let line = before.rsplit('\n').next().unwrap_or_default();
        (before.matches('\n').count() + 1, line.chars().count() + 1)
    }

    /// Returns each problem with its place before its cause.
    pub fn placed(&self) -> impl Iterator<Item = Diagnostic> {
        self.list.iter().map(|problem| {
            let (line, column) = self.position(problem);
            Diagnostic::new(format!("{}:{line}:{column}: {}", self.file(), problem.cause), &problem.cure)
        })
    }

    /// Returns each problem with the lines around it, for a report handler to draw.
    pub fn diagnostics(&self) -> impl Iterator<Item = impl miette::Diagnostic> {
        self.list.iter().map(|problem| {
            let (line, column) = self.position(problem);
            let text = self.source.inner();
            let quotable = text.lines().skip(line.saturating_sub(2)).take(3).all(|line| line.len() <= MAX_QUOTED_LINE);
            // Marking only the first line of a block keeps the quotation short.
            let span = problem.span.as_ref().and_then(|span| {
                if !self.may_quote || !quotable {
                    return None;
                }
                let first_line = text.get(span.clone())?.lines().next().unwrap_or_default();
                Some(span.start..span.start + first_line.len())
            });
            let title = match span {
                Some(_) => problem.cause.clone(),
                None => format!("{}:{line}:{column}: {}", self.file(), problem.cause),
            };
            Located { title, cure: problem.cure.clone(), span, source_text: self.source.clone() }
        })
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.placed().map(|diagnostic| diagnostic.to_string()).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Problems {}

#[derive(Debug, thiserror::Error)]
#[error("{title}")]
struct Located {
    title: String,
    cure: String,
    span: Option<Range<usize>>,
    source_text: Arc<NamedSource<String>>,
}

impl miette::Diagnostic for Located {
    fn help(&self) -> Option<Box<dyn fmt::Display + '_>> {
        Some(Box::new(&self.cure))
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        Some(self.source_text.as_ref())
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        let label = LabeledSpan::underline(self.span.clone()?);
        Some(Box::new(std::iter::once(label)))
    }
}
