//! Reading YAML as kubectl and Helm do. Unlike in a cluster file, `0644` is octal and `y` is true.

use kubestead_spec::yaml::{Kind, Node};
use serde_json::Value;

fn integer(text: &str) -> Option<Value> {
    let (negative, digits) = match text.strip_prefix('-') {
        Some(digits) => (true, digits),
        None => (false, text.strip_prefix('+').unwrap_or(text)),
    };
    let prefixed = [("0x", 16), ("0X", 16), ("0o", 8), ("0b", 2), ("0", 8)].into_iter();
    let (digits, radix) = prefixed
        .filter_map(|(prefix, radix)| Some((digits.strip_prefix(prefix)?, radix)))
        .find(|(rest, _)| !rest.is_empty())
        .unwrap_or((digits, 10));
    if digits.starts_with('+') {
        return None;
    }
    let size = u64::from_str_radix(digits, radix).ok()?;
    if negative { 0_i64.checked_sub_unsigned(size).map(Into::into) } else { Some(size.into()) }
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "");
    let float = || text.parse::<f64>().ok().filter(|number| number.is_finite());
    // The API treats 1.0 and 1e3 as integers.
    integer(&text).or_else(|| {
        float().map(
            |number| if number.fract() == 0.0 && number.abs() < 1e15 { (number as i64).into() } else { number.into() },
        )
    })
}

pub(crate) fn value(node: &Node) -> Value {
    match (&node.kind, node.plain()) {
        (Kind::List(items), _) => items.iter().map(value).collect(),
        (Kind::Map(entries), _) => {
            entries.iter().map(|(key, own)| (key.text().unwrap_or_default(), value(own))).collect()
        }
        _ if node.is_null() => Value::Null,
        (_, Some("y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON")) => true.into(),
        (_, Some("n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF")) => false.into(),
        (Kind::Scalar { text, .. }, plain) => plain.and_then(number).unwrap_or_else(|| text.as_ref().into()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn scalars_are_read_as_kubectl_reads_them() {
        let text = "[0644, '0644', 0x1f, -12, +3, 0, 1_000, 1.5, 1.0, 089, 1.2.3, 100m, y, Off, ~, 2026-01-01, .inf, '-', 10.0.0.1]";
        let read = super::value(&kubestead_spec::yaml::parse(text).unwrap());
        let expected = r#"[420,"0644",31,-12,3,0,1000,1.5,1,89,"1.2.3","100m",true,false,null,"2026-01-01",".inf","-","10.0.0.1"]"#;
        assert_eq!(read.to_string(), expected);
    }
}
