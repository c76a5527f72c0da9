//! What has happened in a simulation, in order. Tests read it to see what a run has written, and to choose the moment
//! for a fault.

use std::sync::Arc;

use tokio::sync::watch;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    /// A step has finished. The text is its action and its target, as in `drain-node demo-web-1`.
    AfterStep(String),
    /// The provider, an agent or the API has carried out a write, and the run has not had the answer yet.
    Write(String),
    /// A run has shown this warning.
    Warning(String),
}

impl Moment {
    /// Returns whether this is the end of a step whose action and target begin with these words.
    pub fn is_after(&self, step: &str) -> bool {
        matches!(self, Self::AfterStep(finished) if finished.starts_with(step))
    }

    pub fn is_write(&self) -> bool {
        matches!(self, Self::Write(_))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<watch::Sender<Vec<Moment>>>);

impl Journal {
    pub fn record(&self, moment: Moment) {
        self.0.send_modify(|moments| moments.push(moment));
    }

    pub fn record_write(&self, what: String) {
        self.record(Moment::Write(what));
    }

    pub fn moments(&self) -> Vec<Moment> {
        self.0.borrow().clone()
    }

    /// Returns once `is_wanted` accepts a moment. It is shown each moment once, from the next one on.
    pub async fn next(&self, mut is_wanted: impl FnMut(&Moment) -> bool) {
        let mut moments = self.0.subscribe();
        let mut shown = moments.borrow().len();
        let has_wanted = |moments: &Vec<Moment>| {
            let new = &moments[shown..];
            shown = moments.len();
            new.iter().any(&mut is_wanted)
        };
        moments.wait_for(has_wanted).await.unwrap();
    }
}
