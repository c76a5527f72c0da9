//! The cluster file while the import builds it. `cluster::load` validates each setting, so its rules are not repeated
//! here.

use std::collections::BTreeSet;
use std::ops::Range;

use kubestead_spec::{Diagnostic, Name, Problem, Version, VersionRequest, cluster};
use serde_json::{Value, json};

use crate::{Imported, Note, write};

pub struct Draft {
    /// The part of the file's `spec` that is required. Optional settings go through `offer`.
    pub spec: Value,
    /// The place in the imported file that the error points to if `spec` does not load.
    pub place: Range<usize>,
    name: String,
    offers: Vec<Offer>,
    notes: Vec<Note>,
}

/// An optional setting. It is added only if the cluster file still loads with it.
struct Offer {
    setting: String,
    /// The setting's path below `spec`, with dots between the keys.
    path: String,
    value: Value,
}

/// Turns text into the nearest valid name. Returns `fallback` if nothing of the text is left.
pub fn mend(text: &str, fallback: &str) -> String {
    let mut name = text.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    // The name is cut six characters below the limit, to leave room for the number that `unique` may append.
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

/// Returns the largest valid size of a control plane (5, 3 or 1) that this many machines allow, or 0 if there are none.
pub fn control_plane_size(machines: usize) -> usize {
    [5, 3, 1].into_iter().find(|size| *size <= machines).unwrap_or(0)
}

/// Joins names for use in a sentence. It lists the first five, and says how many more there are.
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

    /// Proposes an optional setting, which `finish` adds if the file still loads with it. A mapping or a list extends
    /// the one that is already at `path`.
    pub fn offer(&mut self, setting: impl Into<String>, path: impl Into<String>, value: impl Into<Value>) {
        self.offers.push(Offer { setting: setting.into(), path: path.into(), value: value.into() });
    }

    pub fn note(&mut self, setting: impl Into<String>, reason: impl Into<String>) {
        // Control characters are replaced, so that names from the imported file cannot send escape sequences to the
        // terminal.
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

    /// Applies the offers with which the file still loads, and returns the others with their errors. It bisects the
    /// list to find the refused offers, so that even a long list takes few loads.
    fn take<'a>(&mut self, offers: &[&'a Offer]) -> Vec<(&'a Offer, Diagnostic)> {
        let mut spec = self.spec.clone();
        for offer in offers {
            offer.apply(&mut spec);
        }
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
        // Refused offers get a second try, because an offer may depend on a later one. For example, a pod range may
        // overlap our default range for Services until that range is changed too.
        let again: Vec<_> = self.take(&Vec::from_iter(&offers)).into_iter().map(|(offer, _)| offer).collect();
        for (offer, invalid) in self.take(&again) {
            self.note(&offer.setting, format!("left out, since {}", invalid.cause));
        }
        for warning in self.load(&self.spec)? {
            self.note("the new file", warning);
        }
        let cluster = self.document(&self.spec);
        Ok(Imported { text: write::document(&cluster), cluster, not_carried: self.notes })
    }
}
