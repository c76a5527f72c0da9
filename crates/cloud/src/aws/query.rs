//! Requests to EC2 and to Elastic Load Balancing.

use kubestead_spec::cloud_state::Labels;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Api {
    Ec2,
    Elb,
}

/// A request to one of the two APIs. It does not implement `Debug`, since it may hold user data.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Query {
    pub api: Api,
    pub action: &'static str,
    pub fields: Vec<(String, String)>,
}

pub fn ec2(action: &'static str) -> Query {
    Query { api: Api::Ec2, action, fields: Vec::new() }.with("Action", action).with("Version", "2016-11-15")
}

pub fn elb(action: &'static str) -> Query {
    Query { api: Api::Elb, action, fields: Vec::new() }.with("Action", action).with("Version", "2015-12-01")
}

/// Encodes fields as the body of a form or as the query string of a URL.
pub fn encode<'a>(fields: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let pair = |(key, value): (&str, &str)| format!("{key}={}", crate::url::encode(value));
    fields.into_iter().map(pair).collect::<Vec<_>>().join("&")
}

impl Query {
    pub fn with(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.fields.push((key.into(), value.to_string()));
        self
    }

    /// Adds one field for each value. The `#` in `key` is replaced by the value's number, counted from 1.
    pub fn list(self, key: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        (1..).zip(values).fold(self, |query, (n, value)| query.with(key.replace('#', &format!("{n}")), value))
    }

    /// Returns the number of the next entry in a list whose entries each have `field` once.
    fn next(&self, list: &str, field: &str) -> usize {
        1 + self.fields.iter().filter(|(key, _)| key.starts_with(list) && key.ends_with(field)).count()
    }

    /// Adds a filter. `values` must not be empty, because EC2 may then match everything.
    pub fn filter(self, name: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        let n = self.next("Filter.", ".Name");
        self.with(format!("Filter.{n}.Name"), name).list(&format!("Filter.{n}.Value.#"), values)
    }

    pub fn pairs(self, list: &str, pairs: &Labels) -> Self {
        self.list(&format!("{list}.#.Key"), pairs.keys()).list(&format!("{list}.#.Value"), pairs.values())
    }

    /// Adds tags that EC2 applies at the moment when it creates a resource of this kind.
    pub fn tagged(self, kind: &str, tags: &Labels) -> Self {
        let entry = format!("TagSpecification.{}", self.next("TagSpecification.", ".ResourceType"));
        self.with(format!("{entry}.ResourceType"), kind).pairs(&format!("{entry}.Tag"), tags)
    }
}
