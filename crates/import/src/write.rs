//! Writes YAML as a person would: a short list or mapping of plain values stays on one line.

use kubestead_spec::yaml;
use serde_json::Value;

const WIDTH: usize = 100;

pub fn document(root: &Value) -> String {
    lines(root, 0).into_iter().map(|line| line + "\n").collect()
}

fn text(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./~".contains(c));
    // A version such as `1.34.3` or an IPv4 address needs no quotes, because no YAML parser takes it for a number.
    let is_dotted = || text.starts_with(|c: char| c.is_ascii_digit()) && text.matches('.').count() > 1;
    if is_plain && (is_dotted() || yaml::to_string(&text).trim_end() == text) {
        text.into()
    } else {
        Value::from(text).to_string()
    }
}

fn flow(value: &Value) -> Option<String> {
    let scalar = |value: &Value| match value {
        Value::Array(_) | Value::Object(_) => None,
        Value::String(own) => Some(text(own)),
        other => Some(other.to_string()),
    };
    match value {
        Value::Array(items) => Some(format!("[{}]", items.iter().map(scalar).collect::<Option<Vec<_>>>()?.join(", "))),
        Value::Object(block) => {
            let entries = block.iter().map(|(key, value)| Some(format!("{}: {}", text(key), scalar(value)?)));
            Some(format!("{{{}}}", entries.collect::<Option<Vec<_>>>()?.join(", ")))
        }
        other => scalar(other),
    }
}

fn lines(parent: &Value, depth: usize) -> Vec<String> {
    let entries = parent.as_object().into_iter().flatten().map(|(key, value)| (format!("{}:", text(key)), value));
    let items = parent.as_array().into_iter().flatten().map(|item| ("-".to_owned(), item));
    let mut out = Vec::new();
    for (lead, value) in entries.chain(items) {
        // Mappings at the top two levels are written over several lines, because people add fields there.
        let fits = |line: &String| !(value.is_object() && depth < 2) && 2 * depth + lead.len() + line.len() < WIDTH;
        if let Some(line) = flow(value).filter(|line| value.is_string() || line.len() == 2 || fits(line)) {
            out.push(format!("{lead} {line}"));
            continue;
        }
        let mut below = lines(value, depth + 1).into_iter();
        out.push(if parent.is_array() { format!("- {}", below.next().unwrap_or_default()) } else { lead });
        out.extend(below.map(|line| format!("  {line}")));
    }
    out
}
