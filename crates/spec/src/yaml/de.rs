//! Deserializes a tree into Rust types. The type decides how a scalar is read, so `1.30` or `no` in a text field stays
//! as typed.

use std::fmt::Display;

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::{Kind, Node};
use crate::{Diagnostic, Problem};

/// A newtype of this name is given either a list or a scalar's text as it was typed.
pub(crate) const TEXT_OR_LIST: &str = "TextOrList";

pub fn typed<T: DeserializeOwned>(node: &Node) -> Result<T, Problem> {
    read(node, std::marker::PhantomData)
}

fn read<'de, S: DeserializeSeed<'de>>(node: &Node, seed: S) -> Result<S::Value, Problem> {
    seed.deserialize(Reader(node)).map_err(|problem| problem.or_at(&node.span))
}

/// Returns the candidate that a mistyped word most likely meant.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // A word this long is no typing mistake, and comparing it would be slow.
    let word = word.to_lowercase();
    if word.len() >= 100 {
        return None;
    }
    let scored = candidates.into_iter().map(|name| (strsim::jaro_winkler(&word, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

fn unknown(what: &str, word: &str, known: &[&str]) -> Problem {
    let cure = match nearest(word, known.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None if known.is_empty() => "remove it: nothing can be set here".to_owned(),
        None => format!("use one of: {}", known.join(", ")),
    };
    Diagnostic::new(format!("unknown {what} `{word}`"), cure).into()
}

impl de::Error for Problem {
    fn custom<T: Display>(message: T) -> Self {
        let message = message.to_string();
        Diagnostic::from_text(&message).unwrap_or_else(|| Diagnostic::new(message, "correct this value")).into()
    }

    fn unknown_field(field: &str, known: &'static [&'static str]) -> Self {
        unknown("key", field, known)
    }

    fn unknown_variant(variant: &str, known: &'static [&'static str]) -> Self {
        unknown("choice", variant, known)
    }

    fn missing_field(field: &'static str) -> Self {
        Diagnostic::new(format!("`{field}` is missing"), format!("add `{field}:` and its value to this block")).into()
    }
}

struct Reader<'a>(&'a Node);

impl Reader<'_> {
    /// Returns the error for a value of the wrong type. The value itself is left out, since it may be a secret.
    fn mismatch(&self, expected: &str, cure: &str) -> Problem {
        let found = match &self.0.kind {
            _ if self.0.is_null() => "nothing",
            Kind::Scalar { .. } => "this value",
            Kind::List(_) => "a list",
            Kind::Map(_) => "a block of keys",
        };
        Diagnostic::new(format!("expected {expected}, not {found}"), cure).into()
    }

    fn entries(&self) -> Result<&[(Node, Node)], Problem> {
        if matches!(self.0.kind, Kind::Map(_)) || self.0.is_null() {
            return Ok(self.0.entries());
        }
        Err(self.mismatch("a block of keys", "write `key: value` pairs here, with a space after each colon"))
    }

    fn unsigned(&self, max: u64) -> Result<u64, Problem> {
        // A leading zero means octal to some readers and not to others.
        let number = self.0.text().and_then(|text| text.parse::<u64>().ok().filter(|n| n.to_string() == text));
        number.filter(|number| *number <= max).ok_or_else(|| {
            let cure = format!("write a number from 0 to {max} in plain digits, with no leading zero");
            self.mismatch("a whole number", &cure)
        })
    }
}

macro_rules! unsigned {
    ($($method:ident $type:ty),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
            visitor.visit_u64(self.unsigned(<$type>::MAX.into())?)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Reader<'_> {
    type Error = Problem;

    /// With no type to go by, a scalar is read as Kubernetes reads it, where `yes` is a boolean.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match (&self.0.kind, self.0.plain()) {
            (Kind::List(_), _) => self.deserialize_seq(visitor),
            (Kind::Map(_), _) => self.deserialize_map(visitor),
            _ if self.0.is_null() => visitor.visit_unit(),
            (_, Some("true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON")) => {
                visitor.visit_bool(true)
            }
            (_, Some("false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF")) => {
                visitor.visit_bool(false)
            }
            (Kind::Scalar { text, plain }, _) => match (text.parse::<i64>(), text.parse::<f64>()) {
                (Ok(number), _) if *plain && number.to_string() == **text => visitor.visit_i64(number),
                (Err(_), Ok(number)) if *plain && number.is_finite() => visitor.visit_f64(number),
                _ => visitor.visit_str(text),
            },
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match self.0.text().map(str::to_ascii_lowercase).as_deref() {
            Some("true" | "yes" | "on") => visitor.visit_bool(true),
            Some("false" | "no" | "off") => visitor.visit_bool(false),
            _ => Err(self.mismatch("true or false", "write `true` or `false`")),
        }
    }

    unsigned!(deserialize_u8 u8, deserialize_u16 u16, deserialize_u32 u32, deserialize_u64 u64);

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        let cure = "write one value here, in quotes if it holds brackets or a colon";
        visitor.visit_str(self.0.text().ok_or_else(|| self.mismatch("text", cure))?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, Problem> {
        match (name, &self.0.kind) {
            (TEXT_OR_LIST, Kind::List(_)) => self.deserialize_seq(visitor),
            (TEXT_OR_LIST, _) => self.deserialize_str(visitor),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if matches!(self.0.kind, Kind::List(_)) || self.0.is_null() {
            return visitor.visit_seq(Items(self.0.items().iter()));
        }
        Err(self.mismatch("a list", "start each item with `- `, or write them in brackets: [a, b]"))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_map(Entries { rest: self.entries()?.iter(), value: None })
    }

    /// A known key with nothing after it counts as left out.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        let known = |key: &Node| key.text().is_some_and(|key| fields.contains(&key));
        let rest = self.entries()?.iter().filter(|(key, value)| value.plain() != Some("") || !known(key));
        visitor.visit_map(Entries { rest, value: None })
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        let cure = format!("give exactly one of: {}", variants.join(", "));
        match (self.0.text(), self.0.entries()) {
            (Some(_), _) => visitor.visit_enum(Choice { name: self.0, settings: None }),
            (_, [(name, settings)]) => visitor.visit_enum(Choice { name, settings: Some(settings) }),
            (_, [_, (second, _), ..]) => Err(Diagnostic::new("this is a second choice", cure).at(second.span.clone())),
            (_, []) => Err(Diagnostic::new("nothing is chosen here", cure).into()),
        }
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct ignored_any
    }
}

struct Items<'a>(std::slice::Iter<'a, Node>);

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Problem;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Problem> {
        self.0.next().map(|item| read(item, seed)).transpose()
    }
}

struct Entries<'a, I> {
    rest: I,
    value: Option<&'a Node>,
}

impl<'de, 'a, I: Iterator<Item = &'a (Node, Node)>> de::MapAccess<'de> for Entries<'a, I> {
    type Error = Problem;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Problem> {
        let Some((key, value)) = self.rest.next() else { return Ok(None) };
        self.value = Some(value);
        read(key, seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Problem> {
        read(self.value.take().expect("serde asks for a key before its value"), seed)
    }
}

struct Choice<'a> {
    name: &'a Node,
    settings: Option<&'a Node>,
}

impl<'a> Choice<'a> {
    fn settings(&self) -> Result<&'a Node, Problem> {
        let name = self.name.text().unwrap_or_default();
        let cure = format!("write `{name}: {{}}` on a line of its own, indented");
        self.settings.ok_or_else(|| Diagnostic::new(format!("`{name}` is a key, not a value"), cure).into())
    }
}

impl<'de> de::EnumAccess<'de> for Choice<'_> {
    type Error = Problem;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Problem> {
        let name = self.name.text().unwrap_or_default().into_deserializer();
        Ok((seed.deserialize(name).map_err(|problem: Problem| problem.or_at(&self.name.span))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Choice<'_> {
    type Error = Problem;

    fn unit_variant(self) -> Result<(), Problem> {
        match self.settings {
            Some(_) => Err(Diagnostic::new("this choice takes no settings", "write its name alone, as a value").into()),
            None => Ok(()),
        }
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Problem> {
        read(self.settings()?, seed)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Problem> {
        de::Deserializer::deserialize_seq(Reader(self.settings()?), visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &'static [&'static str], visitor: V) -> Result<V::Value, Problem> {
        de::Deserializer::deserialize_struct(Reader(self.settings()?), "", fields, visitor)
    }
}
