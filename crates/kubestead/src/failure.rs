//! How an error reaches the user, and its exit status.

use std::io::{ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use clap::CommandFactory;
use kubestead_spec::{BadInput, Problems};
use miette::{GraphicalReportHandler, GraphicalTheme};
use serde_json::{Value, json};

use crate::arguments::{Arguments, Format};
use crate::output::{self, ClosedOutput};

const BAD_INPUT: u8 = 2;

fn draw(problems: &Problems) -> String {
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let theme = if colour { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
    let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
    let mut text = String::new();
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
    if let Some(problems) = error.downcast_ref::<Problems>() {
        let entry = |problem| {
            let (line, column) = problems.position(problem);
            json!({"file": problems.file(), "line": line, "column": column, "message": problem.cause, "help": problem.cure})
        };
        print(&draw(problems), problems.list.iter().map(entry).collect(), format);
        return ExitCode::from(BAD_INPUT);
    }
    match kubestead_engine::failure::diagnose(error) {
        Some(diagnostic) => {
            print(&format!("error: {diagnostic}\n"), vec![entry(&diagnostic.cause, Some(&diagnostic.cure))], format);
        }
        None => print(&format!("error: {error:#}\n"), vec![entry(&format!("{error:#}"), None)], format),
    }
    if error.is::<BadInput>() { ExitCode::from(BAD_INPUT) } else { ExitCode::FAILURE }
}

/// Reports arguments that cannot be parsed, or prints the help that they ask for.
pub fn report_usage(error: &clap::Error) -> ExitCode {
    let _ = error.print();
    if !error.use_stderr() {
        return ExitCode::SUCCESS;
    }
    let understood = Arguments::command().ignore_errors(true).try_get_matches().ok();
    if let Some(format) = understood.and_then(|matches| matches.get_one::<Format>("output").copied()) {
        print("", vec![entry(error.to_string().trim_end(), Some("see `kubestead --help`"))], format);
    }
    ExitCode::from(BAD_INPUT)
}

/// Returns the JSON for an error that has no place in a file.
fn entry(message: &str, help: Option<&str>) -> Value {
    json!({"file": null, "line": null, "column": null, "message": message, "help": help})
}

fn print(text: &str, entries: Vec<Value>, format: Format) {
    // With standard error gone too, only the exit status is left to speak.
    let _ = std::io::stderr().write_all(text.as_bytes());
    // Standard output holds one document, so a result that has been printed stays the only one.
    if format == Format::Json && !output::has_printed() {
        let _ = output::json(&json!({"errors": entries}));
    }
}
