//! Selectors of labels and of nodes.

use serde::Deserialize;

use crate::Labels;

/// A selector of objects by their labels. An empty one matches every object.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LabelSelector {
    pub match_labels: Labels,
    pub match_expressions: Vec<Requirement>,
}

impl LabelSelector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.matches_labels(labels) && self.match_expressions.iter().all(|requirement| requirement.holds(labels))
    }

    /// Returns whether `matchLabels` holds, whatever the expressions say.
    pub fn matches_labels(&self, labels: &Labels) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}

/// One expression of a label selector or a node selector.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    pub values: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    /// Any other operator, such as `Gt` and `Lt`, which only node selectors have.
    #[default]
    #[serde(other)]
    Other,
}

impl Requirement {
    /// Returns whether labels meet this requirement. A comparison of numbers is taken to hold if the label exists.
    pub fn holds(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        let is_listed = value.is_some_and(|value| self.values.contains(value));
        match self.operator {
            Operator::In => is_listed,
            Operator::NotIn => !is_listed,
            Operator::Exists | Operator::Other => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}

/// A selector that matches a node if any of its terms does.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    pub node_selector_terms: Vec<NodeSelectorTerm>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelectorTerm {
    pub match_expressions: Vec<Requirement>,
    pub match_fields: Vec<Requirement>,
}
