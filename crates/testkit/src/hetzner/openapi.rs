//! Validates requests and replies against Hetzner's OpenAPI description. Unlike the description, this allows no unknown
//! field.

use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::project::{items, text};
use super::routes::Request;

/// The description's path from the repository's root. The file belongs to Hetzner, so the repository has no copy.
const FILE: &str = "../shared/data/hetzner/hcloud.json";

static DESCRIPTION: LazyLock<Option<Value>> = LazyLock::new(|| {
    let Ok(bytes) = std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(FILE)) else {
        // This avoids `eprintln!`, whose output is hidden when a test passes.
        let words = format!("Skipped validating the Hetzner API's requests and replies, since {FILE} is absent.\n");
        std::io::Write::write_all(&mut std::io::stderr(), words.as_bytes()).unwrap();
        return None;
    };
    let mut description: Value = serde_json::from_slice(&bytes).unwrap();
    description["components"]["schemas"].as_object_mut().unwrap().values_mut().for_each(bring_up_to_date);
    Some(description)
});

/// Updates a schema to the API of 2026, when servers lost `datacenter` and a server type's locations gained
/// `available`.
fn bring_up_to_date(schema: &mut Value) {
    let Some(fields) = schema.get_mut("properties").and_then(Value::as_object_mut) else { return };
    if fields.len() == 3 && ["deprecation", "id", "name"].iter().all(|name| fields.contains_key(*name)) {
        fields.insert("available".into(), json!({"type": "boolean"}));
    }
    fields.remove("datacenter");
    if let Some(required) = schema.get_mut("required").and_then(Value::as_array_mut) {
        required.retain(|name| name != "datacenter");
    }
}

struct Check<'a> {
    description: &'a Value,
    problems: Vec<String>,
}

impl<'a> Check<'a> {
    /// Returns a request's OpenAPI operation and its path template. A literal segment, as in `/servers/actions`, wins
    /// over a parameter.
    fn operation(&self, request: &Request) -> Option<(&'a Value, Vec<&'a str>)> {
        let paths = self.description["paths"].as_object()?.iter();
        let paths = paths.map(|(template, methods)| (methods, template[1..].split('/').collect::<Vec<_>>()));
        let fits = |template: &[&str]| {
            template.len() == request.path.len()
                && template.iter().zip(&request.path).all(|(want, have)| want.starts_with('{') || want == have)
        };
        let (methods, template) = paths
            .filter(|(_, template)| fits(template))
            .min_by_key(|(_, template)| template.iter().filter(|word| word.starts_with('{')).count())?;
        Some((methods.get(request.method.to_lowercase())?, template))
    }

    fn resolve(&self, schema: &'a Value) -> &'a Value {
        schema["$ref"].as_str().map_or(schema, |to| self.resolve(self.description.pointer(&to[1..]).unwrap()))
    }

    fn value(&mut self, at: &str, value: &Value, schema: &'a Value) {
        let schema = self.resolve(schema);
        if value.is_null() && schema["nullable"] == true {
            return;
        }
        items(&schema["allOf"]).iter().for_each(|part| self.value(at, value, part));
        let fits = |choice: &&'a Value| {
            let mut trial = Check { description: self.description, problems: Vec::new() };
            trial.value(at, value, choice);
            trial.problems.is_empty()
        };
        let is_of_type = match text(&schema["type"]) {
            "string" => value.is_string(),
            "integer" => value.is_i64(),
            "number" => value.is_number(),
            "boolean" => value.is_boolean(),
            "array" => value.is_array(),
            "object" => value.is_object(),
            _ => true,
        };
        let size = match value {
            Value::String(text) => Some(text.chars().count() as f64),
            Value::Array(items) => Some(items.len() as f64),
            _ => value.as_f64(),
        };
        let breaks = |keyword: &str, rule: &'a Value| match keyword {
            "type" => !is_of_type,
            "enum" => !items(rule).contains(value),
            "oneOf" => items(rule).iter().filter(fits).count() != 1,
            "minimum" | "minLength" | "minItems" => size.is_some() && size < rule.as_f64(),
            "maximum" | "maxLength" | "maxItems" => size > rule.as_f64(),
            "pattern" => !regex_lite::Regex::new(text(rule)).unwrap().is_match(text(value)),
            "format" => rule == "date-time" && text(value).parse::<jiff::Timestamp>().is_err(),
            _ => false,
        };
        if let Some((keyword, rule)) = schema.as_object().into_iter().flatten().find(|(key, rule)| breaks(key, rule)) {
            return self.problems.push(format!("{at} is {value}, against {keyword}: {rule}"));
        }
        if schema["items"].is_object() {
            for (index, item) in items(value).iter().enumerate() {
                self.value(&format!("{at}[{index}]"), item, &schema["items"]);
            }
        }
        let missing = items(&schema["required"]).iter().map(text).filter(|name| value.get(name).is_none());
        self.problems.extend(missing.map(|name| format!("{at}.{name} is missing")));
        for (name, field) in value.as_object().into_iter().flatten() {
            let others = Some(&schema["additionalProperties"]).filter(|others| others.is_object());
            match schema["properties"].get(name).or(others) {
                Some(schema) => self.value(&format!("{at}.{name}"), field, schema),
                None if schema["properties"].is_object() => self.problems.push(format!("{at}.{name} is unknown")),
                None => {}
            }
        }
    }

    fn parameter(&mut self, parameter: &'a Value, given: &[&str]) {
        let name = text(&parameter["name"]);
        let mut schema = self.resolve(&parameter["schema"]);
        if given.is_empty() && parameter["required"] == true {
            self.problems.push(format!("the parameter {name} is missing"));
        }
        if schema["type"] == "array" {
            schema = self.resolve(&schema["items"]);
        } else if given.len() > 1 {
            self.problems.push(format!("the parameter {name} is repeated"));
        }
        for word in given {
            let typed = serde_json::from_str(word).ok().filter(|_| schema["type"] != "string");
            self.value(&format!("the parameter {name}"), &typed.unwrap_or(json!(word)), schema);
        }
    }
}

pub fn check_request(request: &Request) -> Vec<String> {
    let Some(description) = &*DESCRIPTION else { return Vec::new() };
    let mut check = Check { description, problems: Vec::new() };
    let Some((operation, template)) = check.operation(request) else { return vec!["no such operation".into()] };
    let parameters = items(&operation["parameters"]);
    for parameter in parameters {
        let name = text(&parameter["name"]);
        match template.iter().position(|word| *word == format!("{{{name}}}")) {
            Some(index) => check.parameter(parameter, &[&request.path[index]]),
            None => check.parameter(parameter, &request.values(name)),
        }
    }
    let is_known = |name: &str| parameters.iter().any(|known| known["in"] == "query" && known["name"] == name);
    let unknown = request.query.iter().filter(|(name, _)| !is_known(name));
    check.problems.extend(unknown.map(|(name, _)| format!("the parameter {name} is unknown")));
    match operation.pointer("/requestBody/content/application~1json/schema") {
        Some(schema) => check.value("body", &request.body, schema),
        None if request.body.is_null() || request.body == json!({}) => {}
        None => check.problems.push("it takes no body".into()),
    }
    check.problems
}

pub fn check_reply(request: &Request, status: u16, reply: &Value) -> Vec<String> {
    let Some(description) = &*DESCRIPTION else { return Vec::new() };
    let mut check = Check { description, problems: Vec::new() };
    let Some((operation, _)) = check.operation(request) else { return Vec::new() };
    let replies = &operation["responses"];
    let described = replies.get(status.to_string()).or(replies.get(format!("{}xx", status / 100)));
    match described.map(|described| described.pointer("/content/application~1json/schema")) {
        Some(Some(schema)) => check.value("reply", reply, schema),
        Some(None) if reply.is_null() => {}
        _ => check.problems.push(format!("no such reply with the status {status} is described")),
    }
    check.problems
}
