//! Requests to EC2 and to Elastic Load Balancing.

use kubestead_spec::cloud_state::Labels;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Api {
    Ec2,
    Elb,
}

/// It has no `Debug`, since it may hold user data.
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

/// As a form, or as what follows the question mark of a URL.
pub fn encode<'a>(fields: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let pair = |(key, value): (&str, &str)| format!("{key}={}", crate::url::encode(value));
    fields.into_iter().map(pair).collect::<Vec<_>>().join("&")
}

impl Query {
    pub fn with(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.fields.push((key.into(), value.to_string()));
        self
    }

    /// `#` in the key stands for each value's number.
    pub fn list(self, key: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        (1..).zip(values).fold(self, |query, (n, value)| query.with(key.replace('#', &format!("{n}")), value))
    }

    /// The number of the next entry in a list whose entries each have this field once.
    fn next(&self, list: &str, field: &str) -> usize {
        1 + self.fields.iter().filter(|(key, _)| key.starts_with(list) && key.ends_with(field)).count()
    }

    /// There must be a value: with none, EC2 may match everything.
    pub fn filter(self, name: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        let n = self.next("Filter.", ".Name");
        self.with(format!("Filter.{n}.Name"), name).list(&format!("Filter.{n}.Value.#"), values)
    }

    pub fn pairs(self, list: &str, pairs: &Labels) -> Self {
        self.list(&format!("{list}.#.Key"), pairs.keys()).list(&format!("{list}.#.Value"), pairs.values())
    }

    /// EC2 puts these on in the same moment as it makes a thing of this kind.
    pub fn tagged(self, kind: &str, tags: &Labels) -> Self {
        let entry = format!("TagSpecification.{}", self.next("TagSpecification.", ".ResourceType"));
        self.with(format!("{entry}.ResourceType"), kind).pairs(&format!("{entry}.Tag"), tags)
    }
}
