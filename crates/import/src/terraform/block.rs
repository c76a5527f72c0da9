//! A block of Terraform variables that tracks which of them have been read.

use std::ops::Range;
use std::str::FromStr;

use kubestead_spec::yaml::{Kind, Node};
use kubestead_spec::{Diagnostic, Problem};

use crate::draft::Draft;

pub struct Block<'a> {
    path: String,
    node: &'a Node,
    unread: Vec<&'a str>,
}

impl<'a> Block<'a> {
    pub fn new(path: String, node: &'a Node) -> Result<Self, Problem> {
        if !matches!(node.kind, Kind::Map(_)) {
            let what = if path.is_empty() { "the file" } else { &path };
            return Err(
                Diagnostic::new(format!("{what} is not a block"), "write its fields within { }").at(node.span.clone())
            );
        }
        let unread = node.entries().iter().filter(|(_, value)| !value.is_null()).filter_map(|(key, _)| key.text());
        Ok(Self { path, node, unread: unread.collect() })
    }

    pub fn path(&self, key: &str) -> String {
        [&self.path, key].join(".").trim_matches('.').into()
    }

    pub fn keys(&self) -> Vec<&'a str> {
        self.unread.clone()
    }

    /// Returns the position of a key's value in the file, or the position of the block if it lacks the key.
    pub fn place(&self, key: &str) -> Range<usize> {
        self.node.entry(key).map_or(&self.node.span, |(_, value)| &value.span).clone()
    }

    pub fn wrong(&self, key: &str, cause: &str, cure: &str) -> Problem {
        Diagnostic::new(format!("{} {cause}", self.path(key)), cure).at(self.place(key))
    }

    pub fn missing(&self, key: &str, example: &str) -> Problem {
        self.wrong(key, "is missing", &format!("add it, as in `{key} = {example}`"))
    }

    fn take(&mut self, key: &str) -> Option<&'a Node> {
        self.unread.retain(|unread| *unread != key);
        self.node.entry(key).map(|(_, value)| value).filter(|value| !value.is_null())
    }

    /// Parses a key's value and marks the key as read. As in Terraform, it makes no difference whether the value is
    /// quoted.
    fn parsed<T: FromStr>(&mut self, key: &str, cause: &str, cure: &str) -> Result<Option<T>, Problem> {
        let parse = |node: &Node| node.text()?.trim().parse().ok();
        self.take(key).map(|node| parse(node).ok_or_else(|| self.wrong(key, cause, cure))).transpose()
    }

    pub fn text(&mut self, key: &str) -> Result<Option<String>, Problem> {
        self.parsed(key, "is not text", "write one value in quotes")
    }

    pub fn number(&mut self, key: &str) -> Result<Option<u16>, Problem> {
        let cause = "is not a whole number in range";
        let cure = "write one from 0 to 65535";
        let whole = |number: f64| Some(number as u16).filter(|whole| f64::from(*whole) == number);
        self.parsed(key, cause, cure)?
            .map(|number| whole(number).ok_or_else(|| self.wrong(key, cause, cure)))
            .transpose()
    }

    pub fn flag(&mut self, key: &str) -> Result<Option<bool>, Problem> {
        self.parsed(key, "is neither true nor false", "write one of them")
    }

    fn list(&mut self, key: &str) -> Result<Option<&'a [Node]>, Problem> {
        match self.take(key) {
            Some(node) if !matches!(node.kind, Kind::List(_)) => {
                Err(self.wrong(key, "is not a list", "write it within [ ]"))
            }
            node => Ok(node.map(Node::items)),
        }
    }

    pub fn texts(&mut self, key: &str) -> Result<Option<Vec<&'a str>>, Problem> {
        let texts = self.list(key)?.map(|items| items.iter().map(Node::text).collect::<Option<_>>());
        texts
            .map(|texts| texts.ok_or_else(|| self.wrong(key, "is not a list of text", "write it as [\"a\", \"b\"]")))
            .transpose()
    }

    pub fn block(&mut self, key: &str) -> Result<Option<Self>, Problem> {
        self.take(key).map(|node| Self::new(self.path(key), node)).transpose()
    }

    pub fn blocks(&mut self, key: &str) -> Result<Vec<Self>, Problem> {
        let items = self.list(key)?.unwrap_or_default().iter().enumerate();
        items.map(|(index, node)| Self::new(format!("{}[{index}]", self.path(key)), node)).collect()
    }

    pub fn report_rest(&self, draft: &mut Draft) {
        for key in &self.unread {
            draft.note(self.path(key), "left out: the cluster file has nothing like it");
        }
    }
}
