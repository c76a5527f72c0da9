//! How an error reaches the user, and its exit status.

use std::io::{ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use kubestead_spec::{BadInput, Problems};
use miette::{GraphicalReportHandler, GraphicalTheme};
use serde_json::json;

use crate::arguments::Format;
use crate::output::ClosedOutput;

fn draw(problems: &Problems) -> String {
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let theme = if colour { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
    let (handler, mut text) = (GraphicalReportHandler::new_themed(theme).with_wrap_lines(false), String::new());
    match problems.diagnostics().try_for_each(|diagnostic| handler.render_report(&mut text, &diagnostic)) {
        Ok(()) => text,
        Err(_) => format!("error: {problems}\n"),
    }
}

pub fn report(error: &anyhow::Error, format: Format) -> ExitCode {
    // `kubestead schema | head` is no failure.
    if error.downcast_ref::<ClosedOutput>().is_some_and(|closed| closed.0.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let problems = error.downcast_ref::<Problems>();
    let text = problems.map_or_else(|| format!("error: {error:#}\n"), draw);
    // With standard error gone too, only the exit status is left to speak.
    let _ = std::io::stderr().write_all(text.as_bytes());
    if let (Some(problems), Format::Json) = (problems, format) {
        let entry = |problem| {
            let (line, column) = problems.position(problem);
            json!({"file": problems.file(), "line": line, "column": column, "message": problem.cause, "help": problem.cure})
        };
        let _ = crate::output::json(&json!({"errors": problems.list.iter().map(entry).collect::<Vec<_>>()}));
    }
    ExitCode::from(if problems.is_some() || error.is::<BadInput>() { 2 } else { 1 })
}
