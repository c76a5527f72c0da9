//! Builds a tree from the parser's events, within the limits on depth and size.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use granit_parser::{Event, Parser, ScalarStyle, ScanError};

use super::{MAX_DEPTH, MAX_EXPANDED_BYTES};
use crate::{Diagnostic, Problem};

/// A node is a value with its position in the text. Aliases share their target, so cloning is cheap.
#[derive(Debug, Clone)]
pub struct Node {
    pub span: Range<usize>,
    pub kind: Kind,
}

#[derive(Debug, Clone)]
pub enum Kind {
    /// `plain` is false for text that was quoted or tagged as a string.
    Scalar {
        text: Arc<str>,
        plain: bool,
    },
    List(Arc<[Node]>),
    /// Keys are distinct scalars, in the order of the file, with `<<` merged in.
    Map(Arc<[(Node, Node)]>),
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        match &self.kind {
            Kind::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    pub fn plain(&self) -> Option<&str> {
        match &self.kind {
            Kind::Scalar { text, plain: true } => Some(text),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.plain(), Some("" | "~" | "null" | "Null" | "NULL"))
    }

    pub fn entries(&self) -> &[(Node, Node)] {
        match &self.kind {
            Kind::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn items(&self) -> &[Node] {
        match &self.kind {
            Kind::List(items) => items,
            _ => &[],
        }
    }

    pub fn entry(&self, key: &str) -> Option<&(Node, Node)> {
        self.entries().iter().find(|(candidate, _)| candidate.text() == Some(key))
    }

    /// Returns the span that an error should mark for a dotted path such as `spec.pools.0.name`. That is a scalar
    /// itself, the key of a block, or the nearest key above if the file leaves the rest of the path out.
    pub fn locate(&self, path: &str) -> Range<usize> {
        let mut node = self;
        let mut span = self.span.start..self.span.start;
        let mut rest = path;
        while !rest.is_empty() {
            // A key may have dots of its own, as docker.io has.
            let mut ends = std::iter::once(rest.len()).chain(rest.rmatch_indices('.').map(|(end, _)| end));
            let step = |end: usize| {
                let item = || node.items().get(rest[..end].parse::<usize>().ok()?).map(|item| (item, item));
                Some((node.entry(&rest[..end]).map(|(key, value)| (key, value)).or_else(item)?, end))
            };
            let Some(((key, value), end)) = ends.find_map(step) else { return span };
            node = value;
            span = key.span.clone();
            rest = rest.get(end + 1..).unwrap_or_default();
        }
        if node.text().is_some_and(|text| !text.is_empty()) { node.span.clone() } else { span }
    }
}

/// A node with the size and depth that it has once aliases are expanded.
#[derive(Clone)]
struct Measured {
    node: Node,
    size: usize,
    depth: usize,
}

struct Open {
    is_map: bool,
    anchor: usize,
    start: usize,
    children: Vec<Measured>,
}

/// Parses the one document in a text. Empty documents around it are passed over.
pub fn parse(text: &str) -> Result<Node, Problem> {
    let mut documents = parse_all(text)?.into_iter();
    match (documents.next(), documents.next()) {
        (Some(only), None) => Ok(only),
        (_, Some(second)) => {
            let cure = "keep one document in the file, and remove the `---` between its parts";
            Err(Diagnostic::new("a second YAML document starts here", cure).at(second.span))
        }
        _ => Err(Diagnostic::new("the file is empty", "restore it, or write a new one with `kubestead init`").into()),
    }
}

/// Parses every document in a text, and leaves out the empty ones.
pub fn parse_all(text: &str) -> Result<Vec<Node>, Problem> {
    documents(text, false, false)
}

/// Parses every document that a program has written and Kubernetes has accepted. If a key is repeated, the last counts.
pub fn parse_generated(text: &str) -> Result<Vec<Node>, Problem> {
    documents(text, true, false)
}

/// Parses every document of another tool's file. If a key is repeated, the last counts, and tags such as Ansible's
/// `!vault` are ignored.
pub fn parse_foreign(text: &str) -> Result<Vec<Node>, Problem> {
    documents(text, true, true)
}

fn documents(text: &str, may_repeat: bool, any_tag: bool) -> Result<Vec<Node>, Problem> {
    let mut open = Vec::<Open>::new();
    let mut anchors = BTreeMap::<usize, Measured>::new();
    let mut roots = Vec::new();
    let mut total = 0;
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| syntax(text, &error))?;
        let span = span.byte_range().unwrap_or_default();
        if let Some(tag) = event.tag().filter(|tag| !any_tag && !tag.is_yaml_core_schema()) {
            let cause = format!("the tag {} has no meaning here", tag.original());
            return Err(Diagnostic::new(cause, "remove it, or quote the value if the `!` is part of it").at(span));
        }
        let (done, anchor) = match &event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let bare = matches!(style, ScalarStyle::Plain { .. });
                let plain = bare && !tag.as_ref().is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                // The parser spells an omitted value `~`.
                let omitted = matches!(style, ScalarStyle::Plain { implicit: true, .. });
                let text: Arc<str> = if omitted { "".into() } else { value.as_ref().into() };
                let size = text.len() + 16;
                total += size;
                let node = Node { span: span.clone(), kind: Kind::Scalar { text, plain } };
                (Measured { node, size, depth: 0 }, *anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                let circular = || Diagnostic::new("this alias is inside its own anchor", "remove it").at(span.clone());
                let target = anchors.get(anchor_id).ok_or_else(circular)?;
                total += target.size;
                (target.clone(), 0)
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                let is_map = matches!(event, Event::MappingStart { .. });
                open.push(Open { is_map, anchor: *anchor_id, start: span.start, children: Vec::new() });
                total += 16;
                check_limits(open.len(), total, &span)?;
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(block) = open.pop() else { continue };
                let anchor = block.anchor;
                (close(block, span.end, may_repeat)?, anchor)
            }
            _ => continue,
        };
        check_limits(open.len() + done.depth, total, &span)?;
        if anchor != 0 {
            anchors.insert(anchor, done.clone());
        }
        match open.last_mut() {
            Some(parent) => parent.children.push(done),
            None if done.node.is_null() => {}
            None => roots.push(done.node),
        }
    }
    Ok(roots)
}

fn check_limits(depth: usize, total: usize, span: &Range<usize>) -> Result<(), Problem> {
    let invalid = if depth > MAX_DEPTH {
        Diagnostic::new(format!("values are nested deeper than the limit of {MAX_DEPTH}"), "flatten them")
    } else if total > MAX_EXPANDED_BYTES {
        let cause = format!("with aliases expanded, the file passes the limit of {} MiB", MAX_EXPANDED_BYTES >> 20);
        Diagnostic::new(cause, "use fewer values, or fewer aliases of large ones")
    } else {
        return Ok(());
    };
    Err(invalid.at(span.clone()))
}

fn close(block: Open, end: usize, may_repeat: bool) -> Result<Measured, Problem> {
    let size = 16 + block.children.iter().map(|child| child.size).sum::<usize>();
    let depth = 1 + block.children.iter().map(|child| child.depth).max().unwrap_or(0);
    let children: Vec<Node> = block.children.into_iter().map(|child| child.node).collect();
    let kind =
        if block.is_map { Kind::Map(entries(&children, may_repeat)?.into()) } else { Kind::List(children.into()) };
    Ok(Measured { node: Node { span: block.start..end.max(block.start), kind }, size, depth })
}

fn entries(children: &[Node], may_repeat: bool) -> Result<Vec<(Node, Node)>, Problem> {
    let mut seen = BTreeSet::new();
    let mut entries = Vec::new();
    let mut merged = Vec::new();
    for [key, value] in children.as_chunks::<2>().0 {
        let Some(name) = key.text() else {
            let cure = "write a name before the colon; a value that starts with `{` or `[` needs quotes";
            return Err(Diagnostic::new("this key is not text", cure).at(key.span.clone()));
        };
        if may_repeat && seen.contains(name) {
            entries.retain(|(earlier, _): &(Node, Node)| earlier.text() != Some(name));
        } else if !seen.insert(name) {
            let cause = format!("the key `{name}` is repeated");
            return Err(Diagnostic::new(cause, "keep one of them, and move what it lacks into it").at(key.span.clone()));
        }
        match (key.plain(), &value.kind) {
            (Some("<<"), Kind::List(sources)) => merged.extend(sources.iter()),
            (Some("<<"), _) => merged.push(value),
            _ => entries.push((key.clone(), value.clone())),
        }
    }
    for source in merged {
        let Kind::Map(inherited) = &source.kind else {
            let cure = "give `<<` an alias of a block with keys, or a list of such aliases";
            return Err(Diagnostic::new("this cannot be merged", cure).at(source.span.clone()));
        };
        entries.extend(inherited.iter().filter(|(key, _)| key.text().is_some_and(|name| seen.insert(name))).cloned());
    }
    Ok(entries)
}

fn syntax(text: &str, error: &ScanError) -> Problem {
    let at = text.floor_char_boundary(error.marker().byte_offset().unwrap_or(0));
    let line = text[text[..at].rfind('\n').map_or(0, |newline| newline + 1)..].lines().next().unwrap_or_default();
    let cure = if line.contains('\t') {
        "indent with spaces, not tabs"
    } else if line.contains('\u{a0}') {
        "replace the no-break spaces on this line with plain ones"
    } else {
        "check the indentation, brackets and quotes here and on the line before"
    };
    Diagnostic::new(format!("this is not valid YAML: {}", error.info()), cure).at(at..at)
}
