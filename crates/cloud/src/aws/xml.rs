//! Parses AWS's XML responses into trees. A path is the names of nested elements, with slashes between them.

use anyhow::{Context, Result, bail};
use quick_xml::escape::{escape, unescape};
use quick_xml::events::Event;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Element {
    pub name: String,
    pub text: String,
    pub children: Vec<Element>,
}

impl Element {
    pub fn leaf(name: &str, text: impl ToString) -> Self {
        Self { name: name.into(), text: text.to_string(), children: Vec::new() }
    }

    pub fn branch(name: &str, children: impl IntoIterator<Item = Self>) -> Self {
        Self { name: name.into(), text: String::new(), children: children.into_iter().collect() }
    }

    /// Parses a document and returns its root element. Fails if the document is truncated.
    pub fn parse(document: &str) -> Result<Self> {
        let mut reader = quick_xml::Reader::from_str(document);
        let mut open = Vec::<Self>::new();
        reader.config_mut().expand_empty_elements = true;
        loop {
            match (reader.read_event()?, open.last_mut()) {
                (Event::Start(tag), _) => open.push(Self::leaf(tag.local_name().as_ref(), "")),
                (Event::Text(text), Some(last)) => last.text.push_str(&text),
                (Event::CData(text), Some(last)) => last.text.push_str(&text),
                (Event::GeneralRef(name), Some(last)) => last.text.push_str(&unescape(&format!("&{};", &*name))?),
                (Event::End(_), _) => match (open.pop().context("an end with no start")?, open.last_mut()) {
                    (closed, Some(parent)) => parent.children.push(closed),
                    (root, None) => return Ok(root),
                },
                (Event::Eof, _) => bail!("the document breaks off"),
                _ => {}
            }
        }
    }

    pub fn all(&self, path: &str) -> Vec<&Self> {
        path.split('/').fold(vec![self], |level, name| {
            level.into_iter().flat_map(|parent| &parent.children).filter(|child| child.name == name).collect()
        })
    }

    pub fn texts(&self, path: &str) -> Vec<&str> {
        self.all(path).into_iter().map(|found| found.text.as_str()).collect()
    }

    /// Returns the text of the first element at `path`, or an empty string if there is none.
    pub fn get(&self, path: &str) -> &str {
        self.texts(path).first().copied().unwrap_or_default()
    }

    /// Returns the text of the first element with this name, at any depth.
    pub fn search(&self, name: &str) -> Option<&str> {
        if self.name == name { Some(&self.text) } else { self.children.iter().find_map(|child| child.search(name)) }
    }

    pub fn content(&self) -> String {
        if self.children.is_empty() {
            return escape(&self.text).into();
        }
        self.children.iter().map(|child| format!("<{0}>{1}</{0}>", child.name, child.content())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_survives_both_ways_and_half_a_document_is_refused() {
        let root = Element::parse("<?xml version='1.0'?><a><b><c>&quot;x &amp; y&#34;</c></b><b><c/></b></a>").unwrap();
        assert_eq!(root.texts("b/c"), ["\"x & y\"", ""]);
        assert_eq!(Element::parse(&format!("<a>{}</a>", root.content())).unwrap(), root);
        assert!(Element::parse("<a><b>1</b>").is_err());
    }
}
