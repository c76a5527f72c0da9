//! The cluster file in the making. `cluster::load` judges each setting, so its rules are not repeated here.

use std::collections::BTreeSet;
use std::ops::Range;

use kubestead_spec::{Diagnostic, Name, Problem, Version, VersionRequest, cluster};
use serde_json::{Value, json};

use crate::{Imported, Note, write};

pub struct Draft {
    /// What the file cannot do without.
    pub spec: Value,
    /// Where to point if that does not load.
    pub place: Range<usize>,
    name: String,
    offers: Vec<Offer>,
    notes: Vec<Note>,
}

/// A setting that the file takes only if it still loads.
struct Offer {
    setting: String,
    /// Below `spec`, with dots.
    path: String,
    value: Value,
}

/// The nearest valid name, or `fallback` where nothing of the text is left.
pub fn mend(text: &str, fallback: &str) -> String {
    let mut name = text.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    // Room for the number that tells two apart.
    if name.parse::<Name>().is_err() {
        name.truncate(Name::MAX_LENGTH - 6);
    }
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or(fallback).into()
}

pub fn unique(name: &str, taken: &mut BTreeSet<String>) -> String {
    let numbered = (2..).map(|number| format!("{name:.57}-{number}"));
    let free = std::iter::once(name.to_owned()).chain(numbered).find(|name| !taken.contains(name)).unwrap_or_default();
    taken.insert(free.clone());
    free
}

/// How many of so many machines can be the control plane.
pub fn control_plane_size(machines: usize) -> usize {
    [5, 3, 1].into_iter().find(|size| *size <= machines).unwrap_or(0)
}

/// Names for a sentence: the first few, and how many more.
pub fn few<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let first = names.by_ref().take(5).map(|name| name.as_ref().to_owned()).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

impl Offer {
    fn apply(&self, spec: &mut Value) {
        let place = self.path.split('.').fold(spec, |at, key| match key.parse::<usize>() {
            Ok(index) => &mut at[index],
            Err(_) => &mut at[key],
        });
        match (place, &self.value) {
            (Value::Object(old), Value::Object(more)) => old.extend(more.clone()),
            (Value::Array(old), Value::Array(more)) => old.extend(more.clone()),
            (place, value) => *place = value.clone(),
        }
    }
}

impl Draft {
    pub fn new(name: String, version: Option<VersionRequest>) -> Self {
        let spec = json!({"version": version.unwrap_or(Version::NEWEST_TESTED.into())});
        Self { spec, place: 0..0, name, offers: Vec::new(), notes: Vec::new() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A block or a list adds to the one that is at `path`.
    pub fn offer(&mut self, setting: impl Into<String>, path: impl Into<String>, value: impl Into<Value>) {
        self.offers.push(Offer { setting: setting.into(), path: path.into(), value: value.into() });
    }

    pub fn note(&mut self, setting: impl Into<String>, reason: impl Into<String>) {
        // Names from the file must not steer the terminal.
        let [setting, reason] = [setting.into(), reason.into()].map(|text| text.replace(char::is_control, "?"));
        if !self.notes.iter().any(|note| note.setting == setting && note.reason == reason) {
            self.notes.push(Note { setting, reason });
        }
    }

    fn document(&self, spec: &Value) -> Value {
        json!({"apiVersion": "kubestead.dev/v1", "kind": "Cluster", "metadata": {"name": self.name}, "spec": spec})
    }

    fn load(&self, spec: &Value) -> Result<Vec<String>, Diagnostic> {
        let loaded = cluster::load("", write::document(&self.document(spec)).as_bytes());
        loaded.map(|loaded| loaded.warnings).map_err(|problems| {
            let first = problems.list.into_iter().next().map(|problem| (problem.cause, problem.cure));
            let (cause, cure) = first.unwrap_or_default();
            Diagnostic { cause, cure }
        })
    }

    /// Halves the offers until the refused ones stand alone, which takes few loads however many there are.
    fn take<'a>(&mut self, offers: &[&'a Offer]) -> Vec<(&'a Offer, Diagnostic)> {
        let mut spec = self.spec.clone();
        offers.iter().for_each(|offer| offer.apply(&mut spec));
        match (self.load(&spec), offers) {
            (Ok(_), _) | (_, []) => {
                self.spec = spec;
                Vec::new()
            }
            (Err(invalid), [only]) => vec![(*only, invalid)],
            (Err(_), _) => offers.chunks(offers.len().div_ceil(2)).flat_map(|half| self.take(half)).collect(),
        }
    }

    pub fn finish(mut self) -> Result<Imported, Problem> {
        self.load(&self.spec).map_err(|invalid| invalid.at(self.place.clone()))?;
        let offers = std::mem::take(&mut self.offers);
        // One may have been refused for want of a later one, as a pod range that overlaps our default for Services.
        let again: Vec<_> = self.take(&Vec::from_iter(&offers)).into_iter().map(|(offer, _)| offer).collect();
        for (offer, invalid) in self.take(&again) {
            self.note(&offer.setting, format!("left out, since {}", invalid.cause));
        }
        self.load(&self.spec)?.into_iter().for_each(|warning| self.note("the new file", warning));
        let cluster = self.document(&self.spec);
        Ok(Imported { text: write::document(&cluster), cluster, not_carried: self.notes })
    }
}
