//! `status --watch`: a live view on the whole screen. The status, the log and the keys each have a loop of their own,
//! so a node that is slow to answer never holds up the screen.

mod draw;
mod panes;
mod screen;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kubestead_commands::viewpoint::{Viewpoint, Watch};
use kubestead_protocol::JournalQuery;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyEventKind};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::sleep;

use self::screen::Screen;

/// The pause between two observations, and between two readings of the log.
const REFRESH: Duration = Duration::from_secs(2);
const KEYS: Duration = Duration::from_millis(40);
const REDRAW: Duration = Duration::from_millis(250);
const LOG_LINES: u32 = 200;

struct Live {
    watch: RefCell<Rc<Watch>>,
    screen: RefCell<Screen>,
    /// Is told when another node or component has been selected.
    selected: Notify,
}

impl Live {
    fn watch(&self) -> Rc<Watch> {
        self.watch.borrow().clone()
    }

    async fn keep_status(&self, open: impl AsyncFn() -> Result<Viewpoint>) -> Result<()> {
        let mut has_failed = false;
        loop {
            sleep(REFRESH).await;
            let refresh = async {
                if has_failed || self.watch().is_stale() {
                    let fresh = Watch::open(open().await?).await?;
                    self.watch.replace(Rc::new(fresh));
                }
                self.watch().status().await
            };
            let outcome = Box::pin(refresh).await;
            has_failed = outcome.is_err();
            match outcome {
                Ok(status) => self.screen.borrow_mut().set_status(status),
                Err(error) => self.screen.borrow_mut().failure = Some(format!("{error:#}")),
            }
        }
    }

    async fn read_log(&self) {
        let Some((node, component)) = self.screen.borrow().selection() else { return };
        let query = JournalQuery { component, lines: Some(LOG_LINES), ..JournalQuery::default() };
        let text = self.watch().journal(&node, query).await;
        let text = text.unwrap_or_else(|error| format!("cannot read the journal: {error:#}"));
        self.screen.borrow_mut().set_log((node, component), text);
    }

    async fn keep_log(&self) -> Result<()> {
        loop {
            let read_and_rest = async {
                self.read_log().await;
                sleep(REFRESH).await;
            };
            tokio::select! {
                () = read_and_rest => {}
                () = self.selected.notified() => {}
            }
        }
    }

    /// Draws the screen and follows the keys, until the user quits.
    async fn interact(&self, terminal: &mut DefaultTerminal) -> Result<()> {
        loop {
            terminal.draw(|frame| draw::draw(frame, &mut self.screen.borrow_mut()))?;
            let drawn = Instant::now();
            while drawn.elapsed() < REDRAW && !event::poll(Duration::ZERO)? {
                sleep(KEYS).await;
            }
            while event::poll(Duration::ZERO)? {
                let Event::Key(key) = event::read()? else { continue };
                let mut screen = self.screen.borrow_mut();
                let before = screen.selection();
                if key.kind == KeyEventKind::Press && screen.press(key).is_break() {
                    return Ok(());
                }
                if screen.selection() != before {
                    self.selected.notify_one();
                }
            }
        }
    }
}

/// Shows the live view until the user quits. `open` is called again from time to time.
pub async fn run(open: impl AsyncFn() -> Result<Viewpoint>) -> Result<()> {
    // The first status is taken before the screen, so that a mistake is reported as by any other command.
    let watch = Watch::open(open().await?).await?;
    let screen = Screen::new(watch.status().await?);
    let live = Live { watch: RefCell::new(Rc::new(watch)), screen: RefCell::new(screen), selected: Notify::new() };

    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminal = ratatui::try_init().context("cannot use the terminal")?;
    let outcome = tokio::select! {
        outcome = live.interact(&mut terminal) => outcome,
        outcome = live.keep_status(open) => outcome,
        outcome = live.keep_log() => outcome,
        _ = terminate.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    // A terminal that has gone cannot be restored, and that is no failure.
    let _ = ratatui::try_restore();
    outcome
}
