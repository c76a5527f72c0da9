//! The critical path of a run. A stage ends with its slowest step, and the next begins only then.

use std::collections::BTreeMap;
use std::time::Duration;

use kubestead_engine::Event;
use serde::Serialize;

use crate::output::count;

/// The shortest part, in seconds, that the text output lists. Shorter parts are added up in one line.
const WORTH_SHOWING: f64 = 0.05;

#[derive(Debug, PartialEq, Serialize)]
pub struct Part {
    /// The start of this part, in seconds since the command began.
    at: f64,
    seconds: f64,
    /// What the time was spent on: a step's action, or `observe`, `prompt` or `await-serving`.
    action: String,
    target: Option<String>,
    /// The number of other steps in the same stage, all of which ended sooner.
    beside: usize,
    waits: Vec<Wait>,
}

#[derive(Debug, PartialEq, Serialize)]
struct Wait {
    seconds: f64,
    reason: String,
}

#[derive(Default)]
pub struct Timings {
    path: Vec<Part>,
    /// The time at which the last part of `path` ends.
    end: f64,
    /// The start time and the number of steps of the current stage. The final wait for the cluster to serve counts as a
    /// stage with no steps.
    begun: Option<(f64, usize)>,
    /// The action that ended most recently, with its target and its end time.
    last: Option<(String, String, f64)>,
    /// Each target's reasons for waiting, with the time at which each reason began.
    reasons: BTreeMap<String, Vec<(f64, String)>>,
}

impl Timings {
    fn push(&mut self, action: &str, until: f64) -> &mut Part {
        let at = std::mem::replace(&mut self.end, until);
        self.path.push_mut(Part {
            at,
            seconds: until - at,
            action: action.into(),
            target: None,
            beside: 0,
            waits: Vec::new(),
        })
    }

    /// Ends the current stage, and adds its slowest step to the path.
    pub fn close(&mut self) {
        let begun = self.begun.take();
        let last = self.last.take();
        let mut reasons = std::mem::take(&mut self.reasons);
        let Some(((begun, steps), (action, target, ended))) = begun.zip(last) else { return };
        self.push("observe", begun);
        // A step may wait for a node other than its own target, so a stage's only step also takes another target's
        // reasons.
        let reasons = match reasons.remove(&target) {
            Some(own) => own,
            None if steps == 1 => reasons.into_values().next().unwrap_or_default(),
            None => Vec::new(),
        };
        let ends = reasons.iter().skip(1).map(|(since, _)| *since).chain([ended]);
        let waits = reasons
            .iter()
            .zip(ends)
            .map(|((since, reason), end)| Wait { seconds: end - since, reason: reason.clone() });
        let part = self.push(&action, ended);
        part.target = Some(target);
        part.beside = steps.saturating_sub(1);
        part.waits = waits.collect();
    }

    pub fn prompt(&mut self, shown: Duration, answered: Duration) {
        self.close();
        self.push("observe", shown.as_secs_f64());
        self.push("prompt", answered.as_secs_f64());
    }

    pub fn note(&mut self, event: Event<'_>, now: Duration) {
        let now = now.as_secs_f64();
        match event {
            Event::Started(_) => self.begun.get_or_insert((now, 0)).1 += 1,
            Event::Finished(step, _) | Event::Failed(step) => {
                self.last = Some((step.action().to_string(), step.target().to_string(), now))
            }
            Event::Converged => {
                self.close();
                self.begun = Some((now, 0));
            }
            Event::Serving(node) => self.last = Some(("await-serving".into(), node.into(), now)),
            Event::Waiting { target, reason } => {
                let known = self.reasons.entry(target.into()).or_default();
                if known.last().is_none_or(|(_, last)| last != reason) {
                    known.push((now, reason.into()));
                }
            }
            Event::Notice(_) | Event::Warning(_) => {}
        }
    }

    /// Returns the parts of the critical path. They follow each other with no gap, from the command's start until
    /// `now`.
    pub fn path(mut self, now: Duration) -> Vec<Part> {
        // The run may go on waiting for the cluster as a whole after its last node serves, so the final wait ends now.
        if let (Some((_, 0)), Some((_, target, ended))) = (self.begun, &mut self.last) {
            let latest = self.reasons.iter().filter_map(|(target, reasons)| Some((target, reasons.last()?.0)));
            let latest = latest.max_by(|one, other| one.1.total_cmp(&other.1));
            *target = latest.map_or(&*target, |(target, _)| target).clone();
            *ended = now.as_secs_f64();
        }
        self.close();
        self.push("observe", now.as_secs_f64());
        self.path.retain(|part| part.seconds > 0.0);
        self.path
    }
}

pub fn text(path: &[Part], requests: u64) -> String {
    let (shown, short): (Vec<&Part>, Vec<&Part>) = path.iter().partition(|part| part.seconds >= WORTH_SHOWING);
    let mut lines = vec!["    AT     TOOK  CRITICAL PATH".to_owned()];
    for Part { at, seconds, action, target, beside, waits } in shown {
        let target = target.as_ref().map(|target| format!(" {target}")).unwrap_or_default();
        let beside = if *beside == 0 { String::new() } else { format!(", the last of {}", beside + 1) };
        lines.push(format!("{at:6.2} {seconds:6.2} s  {action}{target}{beside}"));
        let waits = waits.iter().filter(|wait| wait.seconds >= WORTH_SHOWING);
        lines.extend(waits.map(|wait| {
            format!("{:19}{:5.2} s  {}", "", wait.seconds, wait.reason.lines().next().unwrap_or_default())
        }));
    }
    let rest = short.iter().fold(0.0, |sum, part| sum + part.seconds);
    lines.push(format!("{:6} {rest:6.2} s  {}", "", count(short.len(), "shorter part")));
    lines.push(format!("{} went to the Kubernetes API.", count(requests as usize, "request")));
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use kubestead_plan::{Operation, Step};

    use super::*;

    #[test]
    fn the_path_has_each_stages_slowest_step_and_no_gap() {
        let mut timings = Timings::default();
        let at = Duration::from_secs;
        let [quick, slow] = ["a", "b"].map(|node| Step::new(Operation::CreateMachine(node.parse().unwrap()), ""));
        let waiting = |target, reason| Event::Waiting { target, reason };
        timings.prompt(at(1), at(5));
        let events = [
            (5, Event::Started(&quick)),
            (5, Event::Started(&slow)),
            (6, waiting("a", "of no account")),
            (6, waiting("b", "etcd")),
            (7, waiting("b", "etcd")),
            (7, Event::Finished(&quick, at(2))),
            (8, waiting("b", "the API")),
            (11, Event::Finished(&slow, at(6))),
            (12, Event::Converged),
            (12, Event::Serving("a")),
            (13, Event::Serving("b")),
            (13, waiting("demo", "the namespace")),
        ];
        events.into_iter().for_each(|(second, event)| timings.note(event, at(second)));
        let expected = "    AT     TOOK  CRITICAL PATH
  0.00   1.00 s  observe
  1.00   4.00 s  prompt
  5.00   6.00 s  create-machine b, the last of 2
                    2.00 s  etcd
                    3.00 s  the API
 11.00   1.00 s  observe
 12.00   3.00 s  await-serving demo
                    2.00 s  the namespace
         0.00 s  0 shorter parts
7 requests went to the Kubernetes API.";
        assert_eq!(text(&timings.path(at(15)), 7), expected);
    }
}
