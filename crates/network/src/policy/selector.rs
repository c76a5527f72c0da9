//! Labels, selectors, and an index that finds what a selector matches without looking at everything.

use std::collections::HashMap;
use std::ops::Range;

use kubestead_k8s::{self as k8s, LabelSelector, ObjectMeta, Operator};

/// An object's labels, sorted by key.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Labels(Vec<(Box<str>, Box<str>)>);

impl Labels {
    pub fn of(metadata: &ObjectMeta) -> Self {
        Self(metadata.labels.iter().map(|(key, value)| (key.as_str().into(), value.as_str().into())).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.binary_search_by(|(own, _)| (**own).cmp(key)).ok().map(|at| &*self.0[at].1)
    }
}

/// Requires that a key has one of `values`, or any value if `values` is `None`. `negated` requires the opposite.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Requirement {
    key: Box<str>,
    values: Option<Vec<Box<str>>>,
    negated: bool,
}

impl Requirement {
    fn equal(key: &str, value: &str) -> Self {
        Self { key: key.into(), values: Some(vec![value.into()]), negated: false }
    }

    fn read(expression: &k8s::Requirement) -> Self {
        let listed = expression.values.iter().map(|value| value.as_str().into()).collect();
        let (values, negated) = match expression.operator {
            Operator::In => (Some(listed), false),
            Operator::NotIn => (Some(listed), true),
            Operator::Exists => (None, false),
            Operator::DoesNotExist => (None, true),
            // An unknown operator matches nothing.
            Operator::Other => (Some(Vec::new()), false),
        };
        Self { key: expression.key.as_str().into(), values, negated }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Selector(Vec<Requirement>);

impl Selector {
    pub fn read(selector: &LabelSelector) -> Self {
        let equal = selector.match_labels.iter().map(|(key, value)| Requirement::equal(key, value));
        Self(equal.chain(selector.match_expressions.iter().map(Requirement::read)).collect())
    }

    fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, values, negated }| {
            let holds = labels
                .get(key)
                .is_some_and(|own| values.as_ref().is_none_or(|values| values.iter().any(|value| **value == *own)));
            holds != *negated
        })
    }
}

/// An index of objects by their labels. It identifies each object by its position in a list.
pub(super) struct Index<'a> {
    labels: Vec<&'a Labels>,
    /// The positions of the objects that have each key, and of those that have each key and value. Each list is in
    /// ascending order.
    places: HashMap<(&'a str, Option<&'a str>), Vec<usize>>,
}

impl<'a> Index<'a> {
    pub fn new(labels: Vec<&'a Labels>) -> Self {
        let mut places = HashMap::<_, Vec<usize>>::new();
        for (place, labels) in labels.iter().enumerate() {
            for (key, value) in &labels.0 {
                for value in [None, Some(&**value)] {
                    places.entry((&**key, value)).or_default().push(place);
                }
            }
        }
        Self { labels, places }
    }

    fn having(&self, key: &'a str, value: Option<&'a str>, within: &Range<usize>) -> &[usize] {
        let all = self.places.get(&(key, value)).map_or(&[][..], Vec::as_slice);
        &all[all.partition_point(|place| *place < within.start)..all.partition_point(|place| *place < within.end)]
    }

    /// Returns the positions in `within` whose labels match the selector, in ascending order.
    pub fn select(&self, selector: &'a Selector, within: Range<usize>) -> Vec<usize> {
        let candidates = |requirement: &'a Requirement| match &requirement.values {
            Some(values) => values.iter().map(|value| self.having(&requirement.key, Some(value), &within)).collect(),
            None => vec![self.having(&requirement.key, None, &within)],
        };
        let lists = selector.0.iter().filter(|requirement| !requirement.negated).map(candidates);
        let fewest = lists.min_by_key(|lists: &Vec<&[usize]>| lists.iter().map(|list| list.len()).sum::<usize>());
        let mut found = fewest.map_or_else(|| within.clone().collect(), |lists| lists.concat());
        found.retain(|place| selector.matches(self.labels[*place]));
        found.sort_unstable();
        found.dedup();
        found
    }
}
