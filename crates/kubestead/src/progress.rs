//! Progress and prompts, on standard error: a live line for each node on a terminal, and plain lines elsewhere.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use kubestead_engine::progress::Tracker;
use kubestead_engine::{Event, Ui};
use kubestead_plan::{Plan, Step};
use kubestead_spec::BadInput;
use kubestead_spec::Locked;

use crate::output;
use crate::timings::{Part, Timings};

/// The most targets that get a live line, so that the lines fit a screen. Further targets get plain log lines.
const MAX_LIVE_LINES: usize = 40;
/// The shortest time between two plain log lines that say why the same target is waiting.
const QUIET: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Target {
    line: Option<ProgressBar>,
    last_wait: Option<(Instant, String)>,
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner())
}

pub struct Terminal {
    yes: bool,
    started: Instant,
    /// The live lines, or `None` if standard error is not a terminal.
    live: Option<MultiProgress>,
    targets: Mutex<BTreeMap<String, Target>>,
    /// The live line above the others, which has the count of steps and the time so far.
    header: Mutex<Option<ProgressBar>>,
    tracker: Mutex<Tracker>,
    timings: Mutex<Timings>,
}

impl Terminal {
    pub fn new(yes: bool) -> Self {
        let live = Some(MultiProgress::new()).filter(|live| !live.is_hidden());
        Self {
            yes,
            started: Instant::now(),
            live,
            targets: Mutex::default(),
            header: Mutex::default(),
            tracker: Mutex::default(),
            timings: Mutex::default(),
        }
    }

    fn timings(&self) -> std::sync::MutexGuard<'_, Timings> {
        self.timings.locked()
    }

    /// Returns the critical path of the run so far, and resets the recorded timings.
    pub fn critical_path(&self) -> Vec<Part> {
        std::mem::take(&mut *self.timings()).path(self.elapsed())
    }

    fn targets(&self) -> std::sync::MutexGuard<'_, BTreeMap<String, Target>> {
        self.targets.locked()
    }

    pub fn say(&self, text: &str) {
        // A failed write is ignored, because a run should not stop half way just because nobody reads its progress.
        let write = || drop(writeln!(std::io::stderr(), "{}", text.trim_end()));
        self.live.as_ref().map_or_else(write, |live| live.suspend(write));
    }

    /// Takes the live lines off the screen.
    pub fn clear(&self) {
        std::mem::take(&mut *self.targets())
            .into_values()
            .filter_map(|target| target.line)
            .chain(self.header.locked().take())
            .for_each(|line| line.finish_and_clear());
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// Returns the number of finished steps and of all known ones, once a plan has been agreed to.
    fn steps(&self) -> Option<(usize, usize)> {
        let tracker = self.tracker.locked();
        (tracker.total() > 0).then(|| (tracker.done(), tracker.total()))
    }

    fn show_header(&self) {
        let Some((live, (done, total))) = self.live.as_ref().zip(self.steps()) else { return };
        let mut header = self.header.locked();
        let line = header.get_or_insert_with(|| {
            let line = ProgressBar::new_spinner().with_style(style("{msg} in {elapsed_precise}"));
            let line = live.insert(0, line.with_elapsed(self.elapsed()));
            line.enable_steady_tick(Duration::from_millis(500));
            line
        });
        line.set_message(format!("{done} of {} done", output::count(total, "step")));
    }

    fn log(&self, target: &str, state: &str) {
        let steps = self.steps().map(|(done, total)| format!(" {done}/{total}")).unwrap_or_default();
        self.say(&format!("[{:6.1}s{steps}] {target}: {state}", self.elapsed().as_secs_f64()));
    }

    /// Shows a target's state. `mark` replaces the spinner once the target is no longer busy. A target without a live
    /// line gets a plain log line, but only if `logged` is true.
    fn show(&self, target: &str, mark: Option<&str>, state: &str, logged: bool) {
        self.show_header();
        let mut targets = self.targets();
        let room = targets.len() < MAX_LIVE_LINES;
        let entry = targets.entry(target.to_owned()).or_insert_with(|| {
            if room && let Some(live) = &self.live {
                let line = live.add(ProgressBar::new_spinner().with_prefix(target.to_owned()));
                line.enable_steady_tick(Duration::from_millis(120));
                Target { line: Some(line), last_wait: None }
            } else {
                Target::default()
            }
        });
        match &entry.line {
            Some(line) => {
                // A long reason runs on over further rows, because its end is often what matters.
                line.set_style(style(&format!("{} {{prefix:24}} {{msg}}", mark.unwrap_or("{spinner}"))));
                line.set_message(state.trim_end().to_owned());
            }
            None if logged => self.log(target, state),
            None => {}
        }
    }

    fn is_news(&self, target: &str, reason: &str) -> bool {
        let mut targets = self.targets();
        let Some(Target { last_wait, .. }) = targets.get_mut(target) else { return true };
        let news = last_wait.as_ref().is_none_or(|(at, last)| last != reason && at.elapsed() >= QUIET);
        if news {
            *last_wait = Some((Instant::now(), reason.to_owned()));
        }
        news
    }

    pub fn confirm(&self, question: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        if !std::io::stdin().is_terminal() || !std::io::stderr().is_terminal() {
            bail!(BadInput::new(
                "this would change something, and there is no terminal to ask on",
                "pass --yes to go ahead"
            ));
        }
        ensure!(self.ask(question)?, "cancelled");
        Ok(())
    }

    /// Asks a question that `--yes` does not answer: with that option, the answer is no.
    pub fn ask(&self, question: &str) -> Result<bool> {
        if self.yes {
            return Ok(false);
        }
        write!(std::io::stderr(), "{question} [y/N] ")?;
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
    }
}

impl Ui for Terminal {
    fn event(&self, event: Event<'_>) {
        self.timings().note(event, self.elapsed());
        self.tracker.locked().note(event);
        match event {
            Event::Converged => {}
            Event::Notice(text) => self.say(text),
            Event::Warning(text) => self.say(&format!("warning: {text}")),
            Event::Started(step) => {
                self.show(&step.target().to_string(), None, &format!("{} ...", step.action()), true)
            }
            Event::Finished(step, took) => self.show(
                &step.target().to_string(),
                Some("✓"),
                &format!("{} done in {:.1} s", step.action(), took.as_secs_f64()),
                true,
            ),
            Event::Failed(step) => {
                self.show(&step.target().to_string(), Some("×"), &format!("{} failed", step.action()), true)
            }
            Event::Waiting { target, reason } => self.show(target, None, reason, self.is_news(target, reason)),
            Event::Serving(node) => self.show(node, Some("✓"), "ready", true),
        }
    }

    fn consent(&self, plan: &Plan, covered: bool) -> Result<()> {
        self.clear();
        self.say(&output::plan(plan));
        let shown = self.elapsed();
        let answer = if covered { Ok(()) } else { self.confirm("Go ahead?") };
        self.timings().prompt(shown, self.elapsed());
        self.tracker.locked().begin_plan(plan);
        answer
    }

    fn proceed(&self, rest: &[Vec<Step>], _: bool) -> Result<()> {
        self.tracker.locked().begin_stage(rest);
        self.timings().close();
        Ok(())
    }
}
